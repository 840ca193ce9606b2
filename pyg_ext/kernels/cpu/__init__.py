"""The Numba back end. It provides `interface.Kernels`."""

from pyg_ext.kernels.cpu.activating import (
    activate,
    activate_backward,
    activate_backward_in_place,
    activate_sums,
    moments,
)
from pyg_ext.kernels.cpu.aggregation import aggregate, edge_gradients
from pyg_ext.kernels.cpu.attending import attention
from pyg_ext.kernels.cpu.attending_backward import attention_backward
from pyg_ext.kernels.cpu.building import build_graph, fingerprint, group, unchanged
from pyg_ext.kernels.cpu.dense import MIN_MATMUL_WORK, matmul, node_scores, node_scores_backward
from pyg_ext.kernels.cpu.dropping import dropout
from pyg_ext.kernels.cpu.softmax import segment_softmax, segment_softmax_backward

__all__ = [
    "MIN_MATMUL_WORK",
    "activate",
    "activate_backward",
    "activate_backward_in_place",
    "activate_sums",
    "aggregate",
    "attention",
    "attention_backward",
    "build_graph",
    "dropout",
    "edge_gradients",
    "fingerprint",
    "group",
    "matmul",
    "moments",
    "node_scores",
    "node_scores_backward",
    "segment_softmax",
    "segment_softmax_backward",
    "unchanged",
]
