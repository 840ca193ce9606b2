"""The softmax-and-sum that GAT, GATv2 and pointer attention share. They differ only in the score."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Dropout, Form, Kernels, Message, Score
from pyg_ext.ops.arguments import broadcast
from pyg_ext.ops.dropping import draw_seed
from pyg_ext.ops.operation import Operation, Tensors
from pyg_ext.ops.structures import Structure


class _Promise(threading.local):
    outputs_stay = False


_promise = _Promise()


@contextmanager
def outputs_stay() -> Iterator[None]:
    """Promises that nobody writes into the outputs of this block's attention. Backward then needs no copy of them."""
    previous, _promise.outputs_stay = _promise.outputs_stay, True
    try:
        yield
    finally:
        _promise.outputs_stay = previous


def softmax_and_sum(
    structure: Structure,
    score: Score,
    value: Tensor,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    with_weights: bool = False,
    score_from_value: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Gives the output `[targets, H, C]` and, if asked, the weights `[edge ids, H]`. Shapes are checked already.

    With `score_from_value`, `score.source` and `score.target` are GAT's two vectors `[H, C]`, and the node scores
    are their dot products with `value`. That saves a tensor and a pass over it in backward.
    """
    kind = _ScoredAttention if score_from_value else _Attention
    keeps_output = not torch.compiler.is_compiling() and _promise.outputs_stay and value.is_cpu and not with_weights
    operation = kind(score.form, float(score.factor), float(dropout), with_weights, keeps_output)
    seed = draw_seed(value.device) if dropout > 0 else None
    _, _, source, target, edge, vector = score
    by_head = value.shape[1:]
    if score_from_value:
        source, target = broadcast(source, "att_src", by_head), broadcast(target, "att_dst", by_head)
    vector, bias = broadcast(vector, "att", by_head), broadcast(bias, "bias", by_head)
    outputs = operation(structure, value, source, target, edge, vector, bias, seed)
    return outputs[0], outputs[1] if with_weights else None


def node_scores(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """`(x * vector).sum(-1)` for `x [N, H, C]` and each of one or two vectors `[H, C]`, in at least float32."""
    return _NodeScores()(None, x, *[broadcast(vector, "att", x.shape[1:]) for vector in vectors])


@dataclass
class _Attention(Operation):
    """Takes the value; the source, target, edge and vector of a `Score`; the bias; the seed of dropout."""

    form: Form
    factor: float
    dropout: float
    with_weights: bool
    keeps_output: bool

    def _unpack(self, inputs: Sequence[Any]) -> tuple[Tensor, Score, Tensor | None, Dropout | None]:
        value, source, target, edge, vector, bias, seed = inputs
        score = Score(self.form, self.factor, source, target, edge, vector)
        return value, score, bias, None if seed is None else Dropout(self.dropout, seed)

    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        value, score, bias, dropout = self._unpack(inputs)
        output, weights = reference.attention(edges, score, value, bias, dropout)
        # A copy, because users write into outputs and backward needs the weights.
        return (output, edges.by_id(weights.clone())) if self.with_weights else (output,)

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        value, score, bias, dropout = self._unpack(inputs)
        copies = for_backward and not self.keeps_output
        output, unbiased, stats, weights = kernels.attention(
            graph, score, value, bias, dropout, for_backward=copies, with_weights=self.with_weights
        )
        if weights is None:
            return (output,), (output if self.keeps_output else unbiased, stats, None)
        return (output, weights), (unbiased, stats, weights.clone() if for_backward else None)

    def unread(self, needed: Sequence[bool], *inputs: Any) -> tuple[int, ...]:
        return () if self.keeps_output else (5,)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        value, score, bias, dropout = self._unpack(inputs)
        unbiased, stats, weights = saved
        grad = torch.zeros_like(unbiased) if grads[0] is None else grads[0]
        grad_weights = grads[1] if self.with_weights else None
        weights_term = None
        if grad_weights is not None:
            products = weights.to(stats.dtype) * grad_weights
            weights_term = kernels.aggregate(graph.by_target.over_edges(), Message(products))
        elif self.keeps_output and bias is not None:  # `unbiased` holds the bias after all: take its part back out
            (weights_term,) = kernels.node_scores(grad, (-bias,))
        gradients = kernels.attention_backward(
            graph,
            score,
            value,
            dropout,
            unbiased,
            stats,
            grad,
            grad_weights,
            weights_term,
            with_edge=needed[3],
        )
        return *gradients, kernels.column_sums(grad) if needed[5] else None, None


@dataclass
class _ScoredAttention(_Attention):
    """Node scores and attention in one step."""

    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        return super().reference(edges, inputs[0], *reference.node_scores(inputs[0], inputs[1:3]), *inputs[3:])

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        scores = kernels.node_scores(inputs[0], inputs[1:3])
        outputs, saved = super().forward(kernels, graph, for_backward, inputs[0], *scores, *inputs[3:])
        return outputs, (*scores, *saved)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        found: Any = super().backward(kernels, graph, needed, grads, saved[2:], inputs[0], *saved[:2], *inputs[3:])
        return *kernels.node_scores_backward(inputs[0], inputs[1:3], found[1:3], into=found[0]), *found[3:]


@dataclass
class _NodeScores(Operation):
    """Takes the features, then the vectors."""

    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        return reference.node_scores(inputs[0], inputs[1:])

    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        return kernels.node_scores(inputs[0], inputs[1:]), ()

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        x = inputs[0]
        grads = tuple(x.new_zeros(x.shape[:2]) if grad is None else grad for grad in grads)
        return kernels.node_scores_backward(x, inputs[1:], grads, into=None)

    def narrowed(self, outputs: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
        return outputs  # scores go into an exponent, where half precision is too coarse
