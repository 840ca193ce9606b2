"""Neighbour sampling, for any number of node and edge types.

A *piece* is a set of seeds that share their neighbours: the whole batch, or each seed of a disjoint one. A *part* is a
thread, which takes its pieces through all their hops, in buffers of its own. A *run* is the edges that one relation
gave for the nodes of an earlier run, with the nodes that they found first. At the end, the runs are put in the order
in which one thread would have made them for the whole batch, and copied out.

A kernel never allocates. When a buffer is too small it stops, and goes on from there once `workspace.py` has grown it.
"""

from pyg_ext.kernels.cpu.sampling.workspace import Edges, Sample, Workspace

__all__ = ["Edges", "Sample", "Workspace"]
