"""Validated graph structure, and the cache that lets the layers of a model share it."""

from pyg_ext.graph.cache import derive
from pyg_ext.graph.checks import (
    check_edge_index,
    check_edge_range,
    check_ids,
    check_integers,
    check_node_count,
    check_ptr,
)
from pyg_ext.graph.structure import Csr, EdgeList, Graph

__all__ = [
    "Csr",
    "EdgeList",
    "Graph",
    "check_edge_index",
    "check_edge_range",
    "check_ids",
    "check_integers",
    "check_node_count",
    "check_ptr",
    "derive",
]
