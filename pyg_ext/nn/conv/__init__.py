"""PyG's graph layers, on our operations."""
