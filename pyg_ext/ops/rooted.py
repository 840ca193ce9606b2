"""A whole SAGE, GraphConv or GIN layer that keeps its width, in no more memory than its result.

The projection overwrites the neighbours' sum a block of rows at a time, and backward does the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from pyg_ext.fusion.routing import kernel_obstacle
from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Kernels, Message
from pyg_ext.ops.arguments import broadcast
from pyg_ext.ops.operation import Operation, Tensors
from pyg_ext.ops.structures import Edges

_BLOCK_VALUES = 2**18
_MIN_VALUES = 16 * _BLOCK_VALUES


def is_large(x: Tensor) -> bool:
    """Whether the saving is worth a loop. A GPU, or a compiled program, is better off without one."""
    return x.is_cpu and not torch.compiler.is_compiling() and x.numel() >= _MIN_VALUES and kernel_obstacle(x) is None


def suits_rooted_sum(message: Message, matrix: Tensor, root: Tensor) -> bool:
    x, weight = message.x, message.weight
    return (
        x.dim() == 2
        and x.layout == torch.strided
        and x.dtype == root.dtype
        and x.element_size() >= 4
        and matrix.shape == (x.size(1), x.size(1))
        and root.shape in (matrix.shape, (1,))
        and (weight is None or not weight.requires_grad)
    )


def rooted_sum(edges: Edges, message: Message, matrix: Tensor, bias: Tensor | None, root: Tensor) -> Tensor:
    """With `s` the sum of messages: `linear(s, matrix, bias) + linear(x, root)`; or, if `root` is one factor,
    `linear(s + root * x, matrix, bias)`. The message has no source scale and no edge features."""
    bias = broadcast(bias, "bias", matrix.shape[:1])
    return _RootedSum()(edges, message.x, message.weight, message.row_scale, matrix, bias, root)[0]


@dataclass
class _RootedSum(Operation):
    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        x, weight, scale, matrix, bias, root = inputs
        summed = reference.aggregate(edges, Message(x, weight, None, scale))
        if root.dim() == 1:
            return (linear(summed + root * x, matrix, bias),)
        return (linear(summed, matrix, bias) + linear(x, root),)

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        x, weight, scale, matrix, bias, root = inputs
        out = kernels.aggregate(graph.by_target, Message(x, weight, None, scale))
        if root.dim() == 1:
            out.addcmul_(x, root)
        _project_in_place(kernels, out, matrix.t(), bias, x, root.t())
        return (out,), ()

    def unread(self, needed: Sequence[bool], *inputs: Any) -> tuple[int, ...]:
        return (4,) if needed[3] or needed[5] else (0, 4)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        (x, weight, scale, matrix, _, root), (grad,) = inputs, grads
        assert graph.by_source is not None
        grad_x = kernels.aggregate(graph.by_source, Message(grad, weight, scale))
        grad_root = kernels.matmul(grad.t(), x) if needed[5] else None
        if root.dim() == 1:
            grad_x.addcmul_(grad, root)
            grad_root = None if grad_root is None else (grad_root * matrix).sum().unsqueeze(0)
        grad_matrix = kernels.matmul(grad_x.t(), x) if needed[3] else None
        if needed[0]:
            _project_in_place(kernels, grad_x, matrix, None, grad, root)
        grad_bias = kernels.column_sums(grad) if needed[4] else None
        return grad_x if needed[0] else None, None, None, grad_matrix, grad_bias, grad_root


def _project_in_place(
    kernels: Kernels, rows: Tensor, right: Tensor, bias: Tensor | None, own: Tensor, root: Tensor
) -> None:
    """`rows` becomes `rows @ right + bias`, plus `own @ root` if that is a matrix."""
    right, root, step = right.contiguous(), root.contiguous(), max(_BLOCK_VALUES // rows.size(1), 1)
    for block, own_block in zip(rows.split(step), own.split(step), strict=True):
        block.copy_(kernels.matmul(block, right, bias))
        if root.dim() == 2:
            block.add_(kernels.matmul(own_block, root))
