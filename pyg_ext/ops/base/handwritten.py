"""The sum and the node scores on a GPU's hand-written kernels, with their derivatives."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor

from pyg_ext.graph import Csr, EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Kernels
from pyg_ext.ops.base.operation import Gradients, Needed, Operation, Outputs, Tensors


class SumInputs(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    source_scale: Tensor | None = None
    target_scale: Tensor | None = None
    edge_attr: Tensor | None = None
    bias: Tensor | None = None


@dataclass
class HandwrittenSum(Operation[SumInputs]):
    inputs = SumInputs

    def reference(self, edges: EdgeList, inputs: SumInputs) -> Outputs:
        return (reference.aggregate(edges, *inputs),)

    def forward(self, kernels: Kernels, graph: Graph, needed: Needed, inputs: SumInputs) -> tuple[Outputs, Tensors]:
        return (kernels.aggregate(graph.by_target, *inputs),), ()

    def unread(self, needed: Needed, inputs: SumInputs) -> Collection[str]:
        return ("bias",) if _reads_x(needed, inputs) else ("x", "bias")

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Needed, grads: Tensors, saved: Tensors, inputs: SumInputs
    ) -> Gradients:
        grad, (_, weight, source_scale, target_scale, _, _) = cast(Tensor, grads[0]), inputs
        by_target, by_source = graph.by_target, cast(Csr, graph.by_source)
        found: dict[str, Tensor | None] = {}
        if _reads_x(needed, inputs):
            dots, found["weight"], found["edge_attr"] = kernels.edge_gradients(graph, grad, *inputs[:-1])
            weighted = dots if weight is None else dots * weight
            if "source_scale" in needed:
                found["source_scale"] = _sum_products(kernels, by_source, weighted, target_scale)
            if "target_scale" in needed:
                found["target_scale"] = _sum_products(kernels, by_target, weighted, source_scale)
        if "x" in needed and (grad_attr := found.get("edge_attr")) is not None:
            found["x"] = kernels.aggregate(by_source.over_edges(), grad_attr)
        elif "x" in needed:
            found["x"] = kernels.aggregate(by_source, grad, weight, target_scale, source_scale)
        if "bias" in needed:
            found["bias"] = kernels.column_sums(grad)
        return found


def _reads_x(needed: Needed, inputs: SumInputs) -> bool:
    return inputs.edge_attr is not None or any(name in needed for name in ("weight", "source_scale", "target_scale"))


def _sum_products(kernels: Kernels, rows: Csr, per_edge: Tensor, per_neighbor: Tensor | None) -> Tensor:
    if per_neighbor is None:
        return kernels.aggregate(rows.over_edges(), per_edge.unsqueeze(1))
    return kernels.aggregate(rows, per_neighbor.unsqueeze(1), per_edge)


class ScoreInputs(NamedTuple):
    x: Tensor
    first: Tensor
    second: Tensor | None = None

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.first,) if self.second is None else (self.first, self.second)


@dataclass
class HandwrittenNodeScores(Operation[ScoreInputs]):
    inputs = ScoreInputs

    def reference(self, edges: EdgeList, inputs: ScoreInputs) -> Outputs:
        return reference.node_scores(inputs.x, inputs.vectors)

    def forward(self, kernels: Kernels, graph: Graph, needed: Needed, inputs: ScoreInputs) -> tuple[Outputs, Tensors]:
        return kernels.node_scores(inputs.x, inputs.vectors), ()

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Needed, grads: Tensors, saved: Tensors, inputs: ScoreInputs
    ) -> Gradients:
        x = inputs.x
        given = tuple(x.new_zeros(x.shape[:2]) if grad is None else grad for grad in grads)
        return dict(zip(self.names, kernels.node_scores_backward(x, inputs.vectors, given, into=None), strict=False))
