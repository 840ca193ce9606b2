"""The dense half of a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_ext.fusion.routing import kernel_obstacle, load_kernels, reason_for_stock
from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels.interface import Kernels, Message
from pyg_ext.ops.aggregation import sum_messages
from pyg_ext.ops.arguments import broadcast
from pyg_ext.ops.operation import Operation, Tensors
from pyg_ext.ops.sparse import entries
from pyg_ext.ops.structures import Edges

_MIN_ROWS = 256


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, faster for many rows on a CPU, and for sparse `x`. Widths are checked already."""
    if x.layout != torch.strided:
        if x.dim() != 2 or x.dense_dim():  # its entries are not single values with a row and a column
            return linear(x.to_dense(), weight, bias)
        if reason_for_stock(x):
            return torch.nn.functional.linear(x, weight, bias)
        index, values = entries(x)
        edges = Edges(index, x.size(1), x.size(0), source_row=1)
        return sum_messages(edges, Message(weight.t(), values), bias)
    if (
        x.is_cpu
        and x.dim() == 2
        and (torch.compiler.is_compiling() or _is_large(x, weight))  # a compiled call must not depend on its size
        and kernel_obstacle(x) is None
        and x.dtype == weight.dtype
        and x.element_size() >= 4
        and not torch.is_autocast_enabled("cpu")
    ):
        return _Linear()(None, x, weight, broadcast(bias, "bias", weight.shape[:1]))[0]
    return torch.nn.functional.linear(x, weight, bias)


def _is_large(x: Tensor, weight: Tensor) -> bool:
    return x.size(0) >= _MIN_ROWS and x.size(0) * weight.numel() >= load_kernels("cpu").MIN_MATMUL_WORK


@dataclass
class _Linear(Operation):
    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        return (torch.nn.functional.linear(*inputs),)

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        x, weight, bias = inputs
        return (kernels.matmul(x, weight.t(), bias),), ()

    def unread(self, needed: Sequence[bool], *inputs: Any) -> tuple[int, ...]:
        return *(at for at in (0, 1) if not needed[1 - at]), 2  # each factor serves only the other's gradient

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        (x, weight, _), (grad,) = inputs, grads
        return (
            kernels.matmul(grad, weight) if needed[0] else None,
            kernels.matmul(grad.t(), x) if needed[1] else None,
            kernels.column_sums(grad) if needed[2] else None,
        )
