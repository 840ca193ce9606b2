"""Dot-product attention with so many queries a sequence that matrix products beat the one-pass kernel.

The scores of a bounded number of queries exist at a time, and backward computes them again.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyg_ext.graph import Csr, Graph
from pyg_ext.kernels.cpu.products import outer_sums, segment_dots, segment_dots_backward, times_own_matrix
from pyg_ext.kernels.cpu.segment.softmax import segment_softmax, segment_softmax_backward
from pyg_ext.kernels.interface import Attended, AttentionGradients, Score

MIN_WORK = 1 << 20  # in multiplications; below it, the extra calls cost more than they save
_MIN_QUERIES, _MAX_QUERIES = 4, 128
_SMALL_SCORES = 1 << 21
_MIN_LENGTH = 6  # of the mean sequence: a product takes six rows at a time


def serves(graph: Graph, score: Score, value: Tensor) -> bool:
    (segments, queries, width), length = score.target.shape, graph.by_target.num_entries
    is_large = length >= _MIN_LENGTH * segments and length * queries * width >= MIN_WORK
    return is_large and min(queries, _queries_at_once(score, value)) >= _MIN_QUERIES


def _queries_at_once(score: Score, value: Tensor) -> int:
    """Backward holds four arrays of their scores, which stay small, or no larger than the keys and values."""
    length, widths = max(value.size(0), 1), value.size(1) + score.target.size(2)
    return min(max(_SMALL_SCORES // length, widths // 4), _MAX_QUERIES)


def attention(graph: Graph, score: Score, value: Tensor, for_backward: bool, with_weights: bool) -> Attended:
    rows, outputs, all_stats, all_weights = graph.by_target, [], [], []
    for _, _, _, weights, stats in _softmaxes(rows, score, value):
        outputs.append(outer_sums(rows, weights, value))
        all_stats.append(stats)
        all_weights += [weights] * with_weights
    output = _joined(outputs)
    kept = _cleared(rows, _joined(all_weights)) if with_weights else None
    return Attended(output, output.clone() if for_backward else None, _joined(all_stats, 2), kept)


def attention_backward(
    graph: Graph, score: Score, value: Tensor, grad: Tensor, grad_weights: Tensor | None, with_edge: bool
) -> AttentionGradients:
    assert score.source is not None
    rows, grad_queries, grad_edges = graph.by_target, [], []
    sums: list[Tensor] = []
    for some, query, scores, weights, stats in _softmaxes(rows, score, value):
        arriving = segment_dots(rows, grad[:, some], value)
        if grad_weights is not None:
            arriving += grad_weights[:, some]
        grad_scores = segment_softmax_backward(rows, scores, stats, arriving, False)
        grad_query, grad_key = segment_dots_backward(rows, query, score.source, grad_scores)
        shared = [times_own_matrix(rows, weights, grad[:, some]), grad_key]
        sums = [total.add_(more) for total, more in zip(sums, shared, strict=True)] if sums else shared
        grad_queries.append(grad_query.mul_(score.factor))
        grad_edges += [grad_scores] * with_edge
    grad_edge = _cleared(rows, _joined(grad_edges)) if with_edge else None
    return AttentionGradients(_cleared(rows, sums[0]), _cleared(rows, sums[1]), _joined(grad_queries), grad_edge, None)


def _softmaxes(rows: Csr, score: Score, value: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each share of the queries: which they are, their scaled values, scores, weights and statistics."""
    assert score.source is not None
    queries = score.target.size(1)
    shares = -(-queries // _queries_at_once(score, value))
    for share in range(shares):
        some = slice(queries * share // shares, queries * (share + 1) // shares)
        query = score.target[:, some] * score.factor
        scores = segment_dots(rows, query, score.source)
        if score.edge is not None:
            scores += score.edge[:, some]
        yield some, query, scores, *segment_softmax(rows, scores, False)


def _cleared(rows: Csr, per_element: Tensor) -> Tensor:
    """With zeros for the elements that are in no segment, which the kernels have skipped."""
    if rows.edge is None or rows.num_entries == per_element.size(0):
        return per_element
    if "skipped" not in rows.plans:
        is_skipped = rows.edge.new_ones(per_element.size(0), dtype=torch.bool).index_fill_(0, rows.edge, False)
        rows.plans["skipped"] = is_skipped.nonzero().squeeze(1)
    return per_element.index_fill_(0, rows.plans["skipped"], 0)


def _joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
