"""The sets of the Open Graph Benchmark (Hu et al. 2020), in their publisher's layout."""

from pyg_ext.lazy import on_first_use

__getattr__ = on_first_use(__name__, Molecules="graphs")
