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
from pyg_ext.kernels.cpu.building import build_graph, fingerprint, group, inverse_counts, unchanged
from pyg_ext.kernels.cpu.comparing import extremes, extremes_backward, segment_argmax
from pyg_ext.kernels.cpu.dropping import dropout
from pyg_ext.kernels.cpu.memory import empty_like
from pyg_ext.kernels.cpu.products import MIN_MATMUL_WORK, column_sums, matmul, segment_dots, segment_dots_backward
from pyg_ext.kernels.cpu.programs import run_program, scatters
from pyg_ext.kernels.cpu.scoring import node_scores, node_scores_backward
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
    "column_sums",
    "dropout",
    "edge_gradients",
    "empty_like",
    "extremes",
    "extremes_backward",
    "fingerprint",
    "group",
    "inverse_counts",
    "matmul",
    "moments",
    "node_scores",
    "node_scores_backward",
    "run_program",
    "scatters",
    "segment_argmax",
    "segment_dots",
    "segment_dots_backward",
    "segment_softmax",
    "segment_softmax_backward",
    "unchanged",
]
