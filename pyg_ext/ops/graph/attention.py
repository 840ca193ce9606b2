"""The softmax-and-sum that GAT, GATv2 and pointer attention share. They differ only in the score."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext.fusion.expression.values import Value, apply, detach, fold_inner, gather, reduce, where
from pyg_ext.fusion.plan.formula import Ends, Rows, variable
from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Dropout, Kernels, Score
from pyg_ext.ops.base.arguments import broadcast
from pyg_ext.ops.base.generated import Generated, by_head
from pyg_ext.ops.base.handwritten import HandwrittenNodeScores, ScoreInputs
from pyg_ext.ops.base.operation import Gradients, Needed, Operation, Outputs, Tensors
from pyg_ext.ops.base.structures import Structure
from pyg_ext.ops.dense.dropout import draw_seed

_SLOPE, _THRESHOLD, _SCALE, _FLOOR = map(variable, range(4))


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
    factor, source, target, edge, vector = score
    shape = value.shape[1:]
    if score_from_value:
        source, target = broadcast(source, "att_src", shape), broadcast(target, "att_dst", shape)
    seed = draw_seed(value.device) if dropout > 0 else None
    inputs = _Inputs(value, source, target, edge, broadcast(vector, "att", shape), broadcast(bias, "bias", shape), seed)
    # A generated kernel takes three launches each way. Over short sequences, those are most of the time.
    kind = _Attention if value.dim() == 2 else _ScoredGraphAttention if score_from_value else _GraphAttention
    outputs = kind(float(factor), float(dropout), with_weights)(structure, inputs)
    return outputs[0], outputs[1] if with_weights else None


def node_scores(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """`(x * vector).sum(-1)` for `x [N, H, C]` and each of one or two vectors `[H, C]`, in at least float32."""
    return _NodeScores()(None, ScoreInputs(x, *[broadcast(vector, "att", x.shape[1:]) for vector in vectors]))


class _Inputs(NamedTuple):
    value: Tensor
    source: Tensor | None
    target: Tensor
    edge: Tensor | None
    vector: Tensor | None
    bias: Tensor | None
    seed: Tensor | None


@dataclass
class _Attention(Operation[_Inputs]):
    """On hand-written kernels."""

    inputs = _Inputs
    factor: float
    dropout: float
    with_weights: bool

    def _score(self, inputs: _Inputs) -> Score:
        return Score(self.factor, inputs.source, inputs.target, inputs.edge, inputs.vector)

    def _dropout(self, inputs: _Inputs) -> Dropout | None:
        return None if inputs.seed is None else Dropout(self.dropout, inputs.seed)

    def reference(self, edges: EdgeList, inputs: _Inputs) -> Outputs:
        output, weights = reference.attention(
            edges, self._score(inputs), inputs.value, inputs.bias, self._dropout(inputs)
        )
        # A copy, because users write into outputs and backward needs the weights.
        return (output, edges.by_id(weights.clone())) if self.with_weights else (output,)

    def forward(self, kernels: Kernels, graph: Graph, needed: Needed, inputs: _Inputs) -> tuple[Outputs, Tensors]:
        call = graph, self._score(inputs), inputs.value, inputs.bias, self._dropout(inputs)
        output, unbiased, stats, weights = kernels.attention(
            *call, for_backward=bool(needed), with_weights=self.with_weights
        )
        if weights is None:
            return (output,), (unbiased, stats, None)
        return (output, weights), (unbiased, stats, weights.clone() if needed else None)

    def unread(self, needed: Needed, inputs: _Inputs) -> Collection[str]:
        return ("bias",)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Needed, grads: Tensors, saved: Tensors, inputs: _Inputs
    ) -> Gradients:
        unbiased, stats, weights = cast(Sequence[Tensor], saved)
        grad = unbiased.new_zeros(stats.size(0), *unbiased.shape[1:]) if grads[0] is None else grads[0]
        grad_weights = grads[1] if self.with_weights else None
        weights_term = None
        if grad_weights is not None:
            weights_term = kernels.segment_sums(graph.by_target, weights.to(stats.dtype) * grad_weights)
        call = graph, self._score(inputs), inputs.value, self._dropout(inputs), unbiased, stats
        found = kernels.attention_backward(*call, grad, grad_weights, weights_term, with_edge="edge" in needed)
        return {**found._asdict(), "bias": kernels.column_sums(grad) if "bias" in needed else None}


@dataclass
class _ScoredAttention(_Attention):
    """Node scores and attention in one step."""

    def reference(self, edges: EdgeList, inputs: _Inputs) -> Outputs:
        return super().reference(edges, _with_scores(inputs, reference.node_scores(inputs.value, _vectors(inputs))))

    def forward(self, kernels: Kernels, graph: Graph, needed: Needed, inputs: _Inputs) -> tuple[Outputs, Tensors]:
        scores = kernels.node_scores(inputs.value, _vectors(inputs))
        outputs, saved = super().forward(kernels, graph, needed, _with_scores(inputs, scores))
        return outputs, (*scores, *saved)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Needed, grads: Tensors, saved: Tensors, inputs: _Inputs
    ) -> Gradients:
        found = super().backward(kernels, graph, needed, grads, saved[2:], _with_scores(inputs, saved[:2]))
        of_scores = cast(tuple[Tensor, ...], (found["source"], found["target"]))
        value, source, target = kernels.node_scores_backward(inputs.value, _vectors(inputs), of_scores, found["value"])
        return {**found, "value": value, "source": source, "target": target}


def _vectors(inputs: _Inputs) -> tuple[Tensor, ...]:
    return cast(Tensor, inputs.source), inputs.target


def _with_scores(inputs: _Inputs, scores: Tensors) -> _Inputs:
    return _Inputs(
        inputs.value, scores[0], cast(Tensor, scores[1]), inputs.edge, inputs.vector, inputs.bias, inputs.seed
    )


@dataclass
class _GraphAttention(Generated[_Inputs]):
    inputs = _Inputs
    rows = Rows.SOURCES, Rows.SOURCES, Rows.TARGETS, Rows.EDGES, Rows.SHARED, Rows.SHARED, Rows.SHARED
    factor: float
    dropout: float
    with_weights: bool

    @staticmethod
    def formula(ends: Ends, values: Sequence[Value | None], shape: tuple[int, ...], option: int) -> Sequence[Value]:
        (value, source, target, edge, vector, bias, seed), heads, with_weights = values, shape[0], option
        assert value is not None
        assert target is not None
        if target.length == Rows.SHARED:
            source, target = fold_inner(value * cast(Value, source), heads), fold_inner(value * target, heads)
        sent = gather(value, ends.source)
        joined = (sent if source is None else gather(source, ends.source)) + gather(target, ends.target)
        joined = joined if edge is None else joined + edge
        score = joined * where(joined > 0, 1, _SLOPE)
        score = score if vector is None else fold_inner(score * vector, heads)

        # Scores that are all -inf have nothing to shift by, and their weights are zero.
        greatest = reduce("max", detach(score), ends.target)
        shifted = score - gather(where(apply("eq", greatest, -math.inf), 0, greatest), ends.target)
        power = apply("exp", where(shifted < _FLOOR, -math.inf, shifted))
        total = reduce("sum", power, ends.target)
        is_empty = apply("eq", total, 0)
        inverse = where(is_empty, 0, 1 / where(is_empty, 1, total))
        if seed is not None:
            power = power * ((Value("noise", (seed,), Rows.EDGES, heads) >= _THRESHOLD) * _SCALE)
        output = reduce("sum", power * sent, ends.target) * inverse
        return [output if bias is None else output + bias, power * gather(inverse, ends.target)][: 1 + with_weights]

    @property
    def option(self) -> int:
        return self.with_weights

    def numbers(self, like: Tensor) -> Sequence[float]:
        dropout = Dropout(self.dropout, like)
        # Weights below exp(floor) are 0, well before their products turn subnormal and slow.
        return self.factor, dropout.threshold, dropout.scale, -650 if like.dtype == torch.float64 else -70

    def shaped(self, matrices: Sequence[Tensor], inputs: _Inputs) -> Outputs:
        return by_head(matrices[0], inputs.value), *matrices[1:]

    def handwritten(self) -> Operation[_Inputs]:
        return (_ScoredAttention if self.is_square else _Attention)(self.factor, self.dropout, self.with_weights)

    def unread(self, needed: Needed, inputs: _Inputs) -> Collection[str]:
        return ("bias",)  # a second derivative starts again from all the others


@dataclass
class _ScoredGraphAttention(_GraphAttention):
    rows = Rows.SOURCES, Rows.SHARED, Rows.SHARED, *_GraphAttention.rows[3:]
    is_square = True


@dataclass
class _NodeScores(Generated[ScoreInputs]):
    inputs = ScoreInputs
    rows = Rows.SOURCES, Rows.SHARED, Rows.SHARED

    @staticmethod
    def formula(ends: Ends, values: Sequence[Value | None], shape: tuple[int, ...], option: int) -> Sequence[Value]:
        (x, *vectors), heads = values, shape[0]
        return [fold_inner(cast(Value, x) * vector, heads) for vector in vectors if vector is not None]

    def handwritten(self) -> Operation[ScoreInputs]:
        return HandwrittenNodeScores()

    def narrowed(self, outputs: Outputs, dtype: torch.dtype) -> Outputs:
        return outputs  # scores go into an exponent, where half precision is too coarse
