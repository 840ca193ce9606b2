"""Weighted sums over neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_ext.fusion.routing import kernels_for
from pyg_ext.graph import Csr, EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Kernels, Message
from pyg_ext.ops.arguments import broadcast, check_dense, check_tensor
from pyg_ext.ops.facts import remember
from pyg_ext.ops.operation import Operation, Tensors
from pyg_ext.ops.structures import Edges
from pyg_ext.ops.tiny import reads_few_rows, tiny_sum


def aggregate(
    x: Tensor,
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    edge_attr: Tensor | None = None,
    reduce: str = "sum",
    num_targets: int | None = None,
) -> Tensor:
    """Sums or averages `w · x_j`, or `w · relu(x_j + edge_attr)`, over the edges `j → i` of each target `i`.

    Args:
        x: Source features, `[N, F]`.
        edge_index: Sources in row 0 and targets in row 1, `[2, E]`. Duplicates each count, and no loop is added.
        edge_weight: `w`, `[E]` or `[E, 1]`.
        edge_attr: `[E, F]`.
        reduce: `"sum"`, or `"mean"`, which divides by the number of edges, whatever their weights.
        num_targets: The number of targets, if it is not `N`.

    Returns:
        `[num_targets, F]`, with zeros for a target without edges.
    """
    if reduce not in ("sum", "add", "mean"):
        raise ValueError(f"'reduce' must be 'sum' or 'mean', but is {reduce!r}")
    check_tensor(x, "x", x, nodes=None, features=None)
    check_dense(edge_index, "edge_index")
    edges = Edges(edge_index, x.size(0), x.size(0) if num_targets is None else num_targets)
    if edge_weight is not None:
        edge_weight = checked_edge_weight(edge_weight, edge_index)
    if edge_attr is not None:
        check_tensor(edge_attr, "edge_attr", x, edges=edge_index.size(1), features=x.size(1))
    if reads_few_rows(edges, x):
        return tiny_sum(edges, Message(x, edge_weight, edge_attr=edge_attr), reduce == "mean", None, x.dtype)
    target_scale = inverse_counts(edges, x) if reduce == "mean" else None
    return sum_messages(edges, Message(x, edge_weight, None, target_scale, edge_attr))


def checked_edge_weight(edge_weight: Tensor, edge_index: Tensor) -> Tensor:
    """`edge_weight` as a floating-point vector. Counts and masks are weights too."""
    if isinstance(edge_weight, Tensor):
        if edge_weight.dim() == 2:
            edge_weight = edge_weight.squeeze(1)
        if not edge_weight.is_floating_point():
            edge_weight = edge_weight.float()
    check_tensor(edge_weight, "edge_weight", edge_index, edges=edge_index.size(1))
    return edge_weight


def sum_messages(edges: Edges, message: Message, bias: Tensor | None = None) -> Tensor:
    """Each target's sum of messages, plus `bias`. The caller has checked the message's other shapes."""
    edges.check_sources(message.x)
    return _Aggregate()(edges, *message, broadcast(bias, "bias", message.x.shape[1:]))[0]


def inverse_counts(edges: Edges, like: Tensor, root: bool = False) -> Tensor:
    """One over each target's number of edges, or over its square root; 0 if it has none."""

    def work_out() -> Tensor:
        if (kernels := kernels_for(like)) is None:
            return in_degree(edges, like).pow(-0.5 if root else -1).nan_to_num(posinf=0.0)
        dtype = torch.promote_types(like.dtype, torch.float32)
        return kernels.inverse_counts(edges.graph(kernels).by_target, dtype, root)

    return remember(edges, like, ("inverse counts", root), work_out)


def in_degree(edges: Edges, like: Tensor, weight: Tensor | None = None) -> Tensor:
    """Each target's number of edges, or the sum of their weights, in the dtype that sums of `like` are made in."""
    ones = torch.ones(edges.num_sources, 1, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
    return sum_messages(edges, Message(ones, weight)).squeeze(1)


@dataclass
class _Aggregate(Operation):
    """Takes the fields of a `Message`, then the bias."""

    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        return (reference.aggregate(edges, Message(*inputs[:5]), inputs[5]),)

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        return (kernels.aggregate(graph.by_target, Message(*inputs[:5]), inputs[5]),), ()

    def unread(self, needed: Sequence[bool], *inputs: Any) -> tuple[int, ...]:
        linear_in_x = inputs[4] is None and not any(needed[1:4])
        return (0, 5) if linear_in_x else (5,)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        (grad,), message = grads, Message(*inputs[:5])
        _, weight, source_scale, target_scale, edge_attr = message
        by_target, by_source = graph.by_target, graph.by_source
        assert by_source is not None
        grad_x = grad_weight = grad_source_scale = grad_target_scale = grad_attr = None
        if any(needed[1:4]) or edge_attr is not None:
            dots, grad_weight, grad_attr = kernels.edge_gradients(graph, message, grad)
            weighted = dots if weight is None else dots * weight
            if needed[2]:
                grad_source_scale = _sum_products(kernels, by_source, weighted, target_scale)
            if needed[3]:
                grad_target_scale = _sum_products(kernels, by_target, weighted, source_scale)
        if needed[0] and grad_attr is not None:
            grad_x = kernels.aggregate(by_source.over_edges(), Message(grad_attr))
        elif needed[0]:
            grad_x = kernels.aggregate(by_source, Message(grad, weight, target_scale, source_scale))
        grad_bias = kernels.column_sums(grad) if needed[5] else None
        return (
            grad_x,
            grad_weight if needed[1] else None,
            grad_source_scale,
            grad_target_scale,
            grad_attr,
            grad_bias,
        )


def _sum_products(kernels: Kernels, rows: Csr, per_edge: Tensor, per_neighbor: Tensor | None) -> Tensor:
    if per_neighbor is None:
        return kernels.aggregate(rows.over_edges(), Message(per_edge.unsqueeze(1))).squeeze(1)
    return kernels.aggregate(rows, Message(per_neighbor.unsqueeze(1), per_edge)).squeeze(1)
