"""The Triton back end: `interface.Kernels`, less what only a CPU has.

Rows are cut into pieces of bounded length (`pieces`). A program takes a tile of pieces × heads × channels (`tiles`)
and walks their edges in step, so a sum over edges never leaves its thread and always has the same order. A row of
several pieces leaves partial results, which another launch merges.
"""

from pyg_ext.kernels.cuda.aggregation import aggregate, edge_gradients, segment_sums
from pyg_ext.kernels.cuda.checksum import fingerprint, unchanged
from pyg_ext.kernels.cuda.csr import build_graph, group, inverse_counts
from pyg_ext.kernels.cuda.dropout_hash import dropout
from pyg_ext.kernels.cuda.gat_scores import node_scores, node_scores_backward
from pyg_ext.kernels.cuda.generated.programs import accumulate, empty_like, finishes, run_program, scatters
from pyg_ext.kernels.cuda.products import column_sums, segment_dots, segment_dots_backward
from pyg_ext.kernels.cuda.segment_products import outer_sums, segment_matmul
from pyg_ext.kernels.cuda.softmax import segment_softmax, segment_softmax_backward
from pyg_ext.kernels.cuda.softmax_sum.backward import attention_backward
from pyg_ext.kernels.cuda.softmax_sum.forward import attention

HAS_OWN_BODIES = True

__all__ = [
    "HAS_OWN_BODIES",
    "accumulate",
    "aggregate",
    "attention",
    "attention_backward",
    "build_graph",
    "column_sums",
    "dropout",
    "edge_gradients",
    "empty_like",
    "fingerprint",
    "finishes",
    "group",
    "inverse_counts",
    "node_scores",
    "node_scores_backward",
    "outer_sums",
    "run_program",
    "scatters",
    "segment_dots",
    "segment_dots_backward",
    "segment_matmul",
    "segment_softmax",
    "segment_softmax_backward",
    "segment_sums",
    "unchanged",
]
