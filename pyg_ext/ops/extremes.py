"""Maxima and minima over neighbours. Only a CPU has their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Kernels
from pyg_ext.ops.operation import Operation, Tensors
from pyg_ext.ops.structures import Edges


def extremes(edges: Edges, x: Tensor, sign: int) -> Tensor:
    """Each column's maximum (`sign` 1) or minimum (-1) of `x [sources, F]` over a target's edges, or 0 without any.

    Ties share the gradient as they do in PyG.
    """
    edges.check_sources(x)
    return _Extremes(sign)(edges, x)[0]


@dataclass
class _Extremes(Operation):
    sign: int

    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        return (reference.extremes(edges, inputs[0], self.sign),)

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        output, stats = kernels.extremes(graph.by_target, inputs[0], self.sign, for_backward)
        return (output,), (stats,)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        return (kernels.extremes_backward(graph, inputs[0], saved[0], grads[0]),)
