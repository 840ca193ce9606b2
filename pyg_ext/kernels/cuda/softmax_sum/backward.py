"""Attention's gradients: a pass over the targets, then one over the sources."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_ext.graph import Graph
from pyg_ext.kernels.cuda.aggregation import merge_sums, new_by_edge, partial_sums
from pyg_ext.kernels.cuda.csr import row_of_each_id
from pyg_ext.kernels.cuda.dropout_hash import dropout_arguments
from pyg_ext.kernels.cuda.language.launch import dense, launch
from pyg_ext.kernels.cuda.language.pieces import plan_of
from pyg_ext.kernels.cuda.language.tiles import (
    Tuning,
    over_columns,
    over_heads,
)
from pyg_ext.kernels.cuda.softmax_sum import backward_kernels
from pyg_ext.kernels.cuda.softmax_sum.backward_kernels import Known
from pyg_ext.kernels.cuda.softmax_sum.scores import (
    Operands,
    Scoring,
    form_of,
    operands_of,
    tiles_for,
)
from pyg_ext.kernels.interface import AttentionGradients, Dropout, Score

FROM_TANGENTS = Tuning(warps=4, chunks=1, steps=2, row_bytes=1024)
BY_TARGET = {
    Scoring.ADDITIVE: Tuning(warps=2, chunks=1, steps=4, row_bytes=512),
    Scoring.GATV2: Tuning(warps=4, chunks=1, steps=4, row_bytes=512),
    Scoring.DOT: Tuning(warps=2, chunks=1, steps=2, row_bytes=1024),
}
BY_SOURCE = {
    Scoring.ADDITIVE: Tuning(warps=2, chunks=1, steps=4, row_bytes=512),
    Scoring.GATV2: Tuning(warps=2, chunks=1, steps=2, row_bytes=512),
}
BY_ELEMENT = Tuning(warps=4, chunks=1, steps=2, row_bytes=512)


class _Call(NamedTuple):
    """The arguments that both passes take."""

    given: Operands
    known: Known
    factor: float
    seed: Tensor | None
    threshold: int
    scale: float


def attention_backward(
    graph: Graph,
    score: Score,
    value: Tensor,
    dropout: Dropout | None,
    unbiased: Tensor,
    stats: Tensor,
    grad: Tensor,
    grad_weights: Tensor | None,
    weights_term: Tensor | None,
    *,
    with_edge: bool,
) -> AttentionGradients:
    given, form = operands_of(score, value), form_of(score)
    records = None if form == Scoring.DOT else stats.new_empty((stats.size(0), stats.size(2), 4))
    known = Known(dense(unbiased), dense(stats), dense(grad), dense(grad_weights), dense(weights_term), records)
    call = _Call(given, known, score.factor, *dropout_arguments(dropout))
    grad_target, grad_vector = torch.empty_like(given.target), None

    if form == Scoring.DOT:
        weights, grad_scores = (new_by_edge(graph, stats, stats.shape[2:], stats.dtype) for _ in range(2))
        _pass_over_targets(graph, score, call, grad_target, weights, grad_scores)
        grad_value = _mixed_heads(graph, weights, known.grad, 1.0, given.value)
        grad_key = _mixed_heads(graph, grad_scores, given.target, score.factor, given.source)
        return AttentionGradients(grad_value, grad_key, grad_target, grad_scores if with_edge else None, None)

    if form == Scoring.ADDITIVE and grad_weights is None:
        targets, tiling = stats.size(0), over_heads(FROM_TANGENTS, *value.shape[1:], value.element_size())
        launch(
            backward_kernels.from_tangents,
            tiling.sweeps(targets) * tiling.blocks,
            tiling.warps,
            grad_target,
            targets,
            given,
            known,
            tiling.tile,
        )
    else:
        grad_vector = _pass_over_targets(graph, score, call, grad_target, None, None)
    grad_edge = new_by_edge(graph, given.edge, given.edge.shape[1:], given.edge.dtype) if with_edge else None
    grad_value, grad_source = _pass_over_sources(graph, score, call, grad_edge)
    return AttentionGradients(grad_value, grad_source, grad_target, grad_edge, grad_vector)


def _pass_over_targets(
    graph: Graph, score: Score, call: _Call, grad_target: Tensor, weights: Tensor | None, grad_scores: Tensor | None
) -> Tensor | None:
    """Fills its last three arguments, and gives the gradient of GATv2's vector."""
    rows, stats = graph.by_target, call.known.stats
    plan = plan_of(rows)
    tiling, tile, key_tile = tiles_for(BY_TARGET[form_of(score)], score, call.given.value)
    partial = partial_sums(plan, grad_target, stats.dtype)
    shares = tiling.tiles(plan.num_pieces)
    vector_sums = None if score.vector is None else stats.new_empty((shares, *score.vector.shape))
    launch(
        backward_kernels.by_target,
        shares * tiling.blocks,
        tiling.warps,
        *plan.arguments(),
        rows.neighbor,
        rows.edge,
        *call,
        grad_target,
        partial,
        vector_sums,
        weights,
        grad_scores,
        tile,
        key_tile,
        form_of(score).value,
    )
    merge_sums(plan, partial, grad_target)
    return None if vector_sums is None else vector_sums.sum(0)


def _pass_over_sources(
    graph: Graph, score: Score, call: _Call, grad_edge: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    rows, given, dtype = graph.by_source, call.given, call.known.stats.dtype
    assert rows is not None
    plan = plan_of(rows)
    tiling, tile, _ = tiles_for(BY_SOURCE[form_of(score)], score, given.value)
    grad_value = torch.empty_like(given.value)
    grad_source = None if given.source is None else torch.empty_like(given.source)
    partial_value = partial_sums(plan, grad_value, dtype)
    partial_source = None if grad_source is None else partial_sums(plan, grad_source, dtype)
    launch(
        backward_kernels.by_source,
        tiling.tiles(plan.num_pieces) * tiling.blocks,
        tiling.warps,
        *plan.arguments(),
        rows.neighbor,
        rows.edge,
        *call,
        grad_value,
        partial_value,
        grad_source,
        partial_source,
        grad_edge,
        tile,
        form_of(score).value,
    )
    merge_sums(plan, partial_value, grad_value)
    if grad_source is not None and partial_source is not None:
        merge_sums(plan, partial_source, grad_source)
    return grad_value, grad_source


def _mixed_heads(graph: Graph, shares: Tensor, by_segment: Tensor, factor: float, like: Tensor) -> Tensor:
    """`factor * Σ_h shares[t, h] * by_segment[segment of t, h]` for each element `t`."""
    out, (count, heads) = torch.empty_like(like), shares.shape
    tiling = over_columns(BY_ELEMENT, out.size(1), out.element_size())
    arguments = row_of_each_id(graph.by_target, count), count, heads, shares, by_segment, factor, out, tiling.tile
    launch(backward_kernels.mix_heads, tiling.sweeps(count) * tiling.blocks, tiling.warps, *arguments)
    return out
