"""Checked, differentiable operations on the fused kernels."""

from pyg_ext.ops.dense.dropout import dropout
from pyg_ext.ops.graph.aggregation import aggregate
from pyg_ext.ops.graph.gat import graph_attention
from pyg_ext.ops.segment.argmax import segment_argmax
from pyg_ext.ops.segment.matmul import segment_matmul
from pyg_ext.ops.segment.padded import attend
from pyg_ext.ops.segment.ragged import ragged_attention
from pyg_ext.ops.segment.softmax import scatter_softmax, segment_log_softmax, segment_softmax

__all__ = [
    "aggregate",
    "attend",
    "dropout",
    "graph_attention",
    "ragged_attention",
    "scatter_softmax",
    "segment_argmax",
    "segment_log_softmax",
    "segment_matmul",
    "segment_softmax",
]
