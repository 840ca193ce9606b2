"""The fused sum of the layers whose message is a multiple of `x_j`."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_ext.kernels.interface import Message
from pyg_ext.nn.adjacency import Adjacency
from pyg_ext.nn.layer import Layer, as_dense, cast, cast_for_kernel
from pyg_ext.ops.aggregation import sum_messages
from pyg_ext.ops.normalization import degree_power
from pyg_ext.ops.structures import Edges
from pyg_ext.ops.tiny import is_tiny, tiny_sum


class SummingLayer(Layer):
    def _count_nodes(self, x: Tensor) -> int:
        if x.dim() < 2 and self.node_dim == -2:
            raise ValueError(f"'x' must have shape [nodes, features], but has {list(x.shape)}; pass x.unsqueeze(-1)")
        return x.shape[self.node_dim]

    def _obstacle_to_summing(self, x: Tensor, adjacency: Adjacency) -> str | None:
        if not x.is_floating_point():
            return f"'x' is {x.dtype}"
        if self.node_dim not in (-2, x.dim() - 2) or x.dim() < 2:
            return "the nodes are not in the last dimension but one of 'x'"
        if adjacency.is_matrix and not (self.fuse and self.aggr in (("mean",) if self._averages() else ("sum", "add"))):
            return "with a sparse adjacency, 'fuse' must be on and 'aggr' must be 'sum' or 'mean'"
        return None

    def _sum(self, edges: Edges, message: Message, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """The fused sum or mean of `message.x [..., N, F]`, plus `bias`, as `dtype`."""
        x, weight, source_scale, target_scale, _ = message
        x = as_dense(x)
        if is_tiny(edges, x, is_normalized=target_scale is not None):
            return tiny_sum(edges, Message(x, weight, source_scale, target_scale), self._averages(), bias, dtype)
        x = cast_for_kernel(x, dtype)
        if self._averages():
            share = degree_power(edges, -1, x)
            target_scale = share if target_scale is None else target_scale * share
        if x.dim() == 2:
            return cast(sum_messages(edges, Message(x, weight, source_scale, target_scale), bias), dtype)
        out = by_node(x, lambda rows: sum_messages(edges, Message(rows, weight, source_scale, target_scale)))
        return cast(out if bias is None else out + bias, dtype)


def by_node(x: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `reduce`, which takes one row a node, to `x [..., N, F]`."""
    if x.dim() == 2:
        return reduce(x)
    leading = x.movedim(-2, 0)
    return reduce(leading.flatten(1)).unflatten(1, leading.shape[1:]).movedim(0, -2).contiguous()
