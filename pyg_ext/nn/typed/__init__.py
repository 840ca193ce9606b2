"""Layers for typed nodes and edges, which `accelerate` puts in place of PyG's."""
