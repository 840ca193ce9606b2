"""Checked, differentiable operations on the fused kernels."""

from pyg_ext.ops.aggregation import aggregate
from pyg_ext.ops.argmax import segment_argmax
from pyg_ext.ops.attend import attend
from pyg_ext.ops.dropping import dropout
from pyg_ext.ops.gat import graph_attention
from pyg_ext.ops.ragged import ragged_attention
from pyg_ext.ops.softmax import scatter_softmax, segment_log_softmax, segment_softmax

__all__ = [
    "aggregate",
    "attend",
    "dropout",
    "graph_attention",
    "ragged_attention",
    "scatter_softmax",
    "segment_argmax",
    "segment_log_softmax",
    "segment_softmax",
]
