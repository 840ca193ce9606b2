"""The softmax-and-sum skeleton, backward.

Each weight is recomputed from its target's statistics. The gradient of a score is `α (g·v - g·out)`, where the last
term is known for each target beforehand, so one pass over the transpose serves the values and the scores.
"""

from typing import Any, NamedTuple

from torch import Tensor

from pyg_ext.graph import Graph
from pyg_ext.kernels.cpu import many_queries
from pyg_ext.kernels.cpu.aggregation import aggregate
from pyg_ext.kernels.cpu.attending import row_buffer, weighted_sum
from pyg_ext.kernels.cpu.dropping import Hash, hash_of
from pyg_ext.kernels.cpu.jit import inline, kernel, record
from pyg_ext.kernels.cpu.layout import Tiling, tiling
from pyg_ext.kernels.cpu.memory import empty, per_edge, zeros
from pyg_ext.kernels.cpu.rows import PREFETCH_ROWS, Rows, plan_rows, prefetch_ahead, share
from pyg_ext.kernels.cpu.scores import Dot, Gatv2, bend, described, fetch_row, head_dots
from pyg_ext.kernels.cpu.threads import count_parts
from pyg_ext.kernels.cpu.tiles import prefetch
from pyg_ext.kernels.cpu.vector import dropped, exp
from pyg_ext.kernels.interface import AttentionGradients, Dropout, Form, Message, Score


@record
class _Softmax(NamedTuple):
    """What forward left, and the gradients that arrive."""

    value: Any
    dropout: Hash
    unbiased: Any
    stats: Any
    grad: Any
    grad_weights: Any
    weights_term: Any

    def of_target(self, i: int, h: int) -> tuple[Any, Any, Any]:
        """The shift, the inverse sum, and the weighted mean of the gradients of the weights."""
        mean = head_dots(self.grad, i, self.unbiased, i, h)
        if self.weights_term.given:
            mean += self.weights_term[i, h]
        return self.stats[2 * i, h], self.stats[2 * i + 1, h], mean

    def of_edge(self, score: Any, target: tuple[Any, Any, Any], j: int, i: int, e: int, h: int) -> tuple[Any, Any]:
        """The weight after dropout, and the gradient of the score."""
        shift, inverse, mean = target
        weight = exp(score - shift) * inverse
        kept = dropped(weight, self.dropout, e, h) if self.dropout.threshold else weight
        grad_weight = head_dots(self.grad, i, self.value, j, h)
        if self.grad_weights.given:
            grad_weight += self.grad_weights[e, h]
        return kept, kept * grad_weight - weight * mean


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
    if many_queries.serves(graph, score, value):
        return many_queries.attention_backward(graph, score, value, grad, grad_weights, with_edge)
    scorer, tiles = described(score, value)
    full, per_head = tiles.full, tiles.per_head
    values = (tiles.shared if score.form == Form.DOT else full)(value)
    arriving = full(grad), per_head(grad_weights), per_head(weights_term)
    softmax = _Softmax(values, hash_of(dropout), full(unbiased), per_head(stats), *arriving)
    if score.form == Form.DOT:
        return _over_segments(graph, score, scorer, softmax, tiles, with_edge)
    return _over_graph(graph, score, scorer, softmax, tiles, with_edge)


def _over_graph(
    graph: Graph, score: Score, scorer: Any, softmax: _Softmax, tiles: Tiling, with_edge: bool
) -> AttentionGradients:
    assert graph.by_source is not None
    dtype, (heads, channels), per_head = score.target.dtype, tiles.full.sizes, tiles.per_head
    num_targets, additive = graph.by_target.num_rows, score.form == Form.ADDITIVE
    targets, parts = per_head(empty(dtype, num_targets, 3, heads)), count_parts(num_targets * heads * channels)
    _gather_targets(parts, parts, softmax, num_targets, targets)

    plan = plan_rows(graph.by_source, heads * channels)
    rows = plan.rows
    grad_value = plan.result(dtype, heads, channels)
    by_source = plan.result(dtype, heads) if additive else None
    # Each thread sums for the targets on its own, unless that takes more memory than one number an edge.
    private = additive and not with_edge and rows.parts * num_targets <= max(rows.num_entries, num_targets)
    by_part = zeros(dtype, rows.parts, num_targets, heads) if private else None
    by_edge = None if private else per_edge(graph.by_target, dtype, graph.num_edge_ids, heads)
    results = tiles.full(grad_value), per_head(by_source), per_head(by_part), per_head(by_edge)
    _sweep_sources(rows.parts, rows, scorer, softmax, targets, num_targets, row_buffer(plan, tiles, dtype), *results)

    if by_source is None:
        assert by_edge is not None
        return _through_gatv2(graph, scorer, tiles, by_edge, grad_value, with_edge)
    if by_part is not None:
        by_target = by_part.sum(0) if rows.parts > 1 else by_part[0]
    elif by_edge is not None:
        by_target = aggregate(graph.by_target.over_edges(), Message(by_edge))
    return AttentionGradients(
        plan.summed(grad_value), plan.summed(by_source), by_target, by_edge if with_edge else None, None
    )


@kernel
def _gather_targets(part: int, parts: int, softmax: _Softmax, num_targets: int, targets: Any) -> None:
    """Puts a target's three numbers side by side, where one fetch finds them."""
    for i in share(part, parts, num_targets):
        for h in targets.heads:
            fetch_row(softmax.grad, i + PREFETCH_ROWS, h)
            fetch_row(softmax.unbiased, i + PREFETCH_ROWS, h)
            targets[3 * i, h], targets[3 * i + 1, h], targets[3 * i + 2, h] = softmax.of_target(i, h)


@kernel
def _sweep_sources(
    part: int,
    rows: Rows,
    score: Any,
    softmax: _Softmax,
    targets: Any,
    num_targets: int,
    buffer: Any,
    grad_value: Any,
    by_source: Any,
    by_part: Any,
    by_edge: Any,
) -> None:
    for j in rows.of_part(part):
        start, stop, slot = rows.piece(part, j)
        base = rows.buffer_start(part) - start
        for h in grad_value.heads:
            total = buffer.zeros
            for entry in range(start, stop):
                upcoming = rows.neighbor.at(rows.upcoming(entry))
                fetch_row(softmax.grad, upcoming, h)
                fetch_row(score.target, upcoming, h)
                prefetch(targets, (3 * upcoming, h))
                prefetch(targets, (3 * upcoming + 2, h))
                i, e = rows.neighbor.at(entry), rows.edge.at(entry)
                target = targets[3 * i, h], targets[3 * i + 1, h], targets[3 * i + 2, h]
                buffer[base + entry], grad_score = softmax.of_edge(score.of(j, i, e, h), target, j, i, e, h)
                pulled = score.pull(grad_score, j, i, e, h)
                total += pulled
                if by_part.given:
                    prefetch(by_part, (part * num_targets + upcoming, h))
                    by_part[part * num_targets + i, h] += pulled
                else:
                    upcoming_edge = rows.edge.at(rows.upcoming(entry))
                    prefetch(by_edge, (upcoming_edge, h))
                    if score.edge.given:
                        fetch_row(score.edge, upcoming_edge, h)
                    by_edge[e, h] = pulled
            if by_source.given:
                by_source[slot, h] = total
            for c in grad_value.channels:
                prefetch_ahead(grad_value, j, c, h)
                grad_value[slot, h, c] = weighted_sum(rows, start, stop, buffer, base, softmax.grad, h, c)


def _through_gatv2(
    graph: Graph, score: Gatv2, tiles: Tiling, grad_scores: Tensor, grad_value: Tensor, with_edge: bool
) -> AttentionGradients:
    """The score is symmetric in its two ends, so one kernel serves both."""
    assert graph.by_source is not None
    dtype, (heads, channels), full = grad_value.dtype, tiles.full.sizes, tiles.full
    sources, targets = (plan_rows(csr, heads * channels) for csr in (graph.by_source, graph.by_target))
    grad_target = targets.result(dtype, heads, channels).zero_()
    grad_edge = per_edge(graph.by_target, dtype, graph.num_edge_ids, heads, channels) if with_edge else None
    grad_vector = zeros(dtype, max(sources.rows.parts, targets.rows.parts), heads, channels)
    swapped = score._replace(source=score.target, target=score.source)
    shared = tiles.per_head(grad_scores), full(grad_vector)
    _sweep_gatv2(sources.rows.parts, sources.rows, swapped, *shared, full(grad_value), False, full(None))
    _sweep_gatv2(targets.rows.parts, targets.rows, score, *shared, full(grad_target), True, full(grad_edge))
    return AttentionGradients(
        sources.summed(grad_value), None, targets.summed(grad_target), grad_edge, grad_vector.sum(0)
    )


@kernel
def _sweep_gatv2(
    part: int, rows: Rows, score: Gatv2, grad_scores: Any, grad_vector: Any, grad_row: Any, edges: bool, grad_edge: Any
) -> None:
    """Adds the gradients that belong to each row's own end, and with `edges` those of the edge terms.

    `leaky_relu(z)` is `z` times its slope, so each term of `z` brings its own part of the vector's gradient.
    """
    for row in rows.of_part(part):
        start, stop, slot = rows.piece(part, row)
        for h in grad_row.heads:
            for c in grad_row.channels:
                prefetch_ahead(grad_row, row, c, h)
                prefetch_ahead(score.target, row, c, h)
                vector, total, from_edges = score.vector[0, h, c], grad_row.zeros, grad_row.zeros
                for entry in range(start, stop):
                    upcoming, e = rows.upcoming(entry), rows.edge.at(entry)
                    prefetch(score.source, (rows.neighbor.at(upcoming), h, c))
                    prefetch(grad_scores, (rows.edge.at(upcoming), h))
                    bent = bend(score.joined(rows.neighbor.at(entry), row, e, h, c), grad_scores[e, h], score.slope)
                    total += bent
                    if edges and score.edge.given:
                        from_edges += bent * score.edge[e, h, c]
                        if grad_edge.given:
                            grad_edge[e, h, c] = bent * vector
                grad_row[slot, h, c] += total * vector
                grad_vector[part, h, c] += total * score.target[row, h, c] + from_edges


def _over_segments(
    graph: Graph, score: Score, scorer: Dot, softmax: _Softmax, tiles: Tiling, with_edge: bool
) -> AttentionGradients:
    dtype, (heads, channels), width = score.target.dtype, tiles.full.sizes, score.target.size(2)
    keys, plan = tiling(dtype, heads, width, channels), plan_rows(graph.by_target, heads * channels)
    grad_value, grad_key = (per_edge(graph.by_target, dtype, graph.num_edge_ids, size) for size in (channels, width))
    grad_query = plan.result(dtype, heads, width)
    grad_edge = per_edge(graph.by_target, dtype, graph.num_edge_ids, heads) if with_edge else None
    results = tiles.shared(grad_value), keys.shared(grad_key), keys.full(grad_query), tiles.per_head(grad_edge)
    _sweep_segments(plan.rows.parts, plan.rows, scorer, softmax, row_buffer(plan, tiles, dtype), *results)
    return AttentionGradients(grad_value, grad_key, plan.summed(grad_query), grad_edge, None)


@kernel
def _sweep_segments(
    part: int,
    rows: Rows,
    score: Dot,
    softmax: _Softmax,
    buffer: Any,
    grad_value: Any,
    grad_key: Any,
    grad_query: Any,
    grad_edge: Any,
) -> None:
    """An element has one segment, so its gradients need no transpose."""
    for i in rows.of_part(part):
        start, stop, slot = rows.piece(part, i)
        base = rows.buffer_start(part) - start
        for h in grad_query.heads:
            target = softmax.of_target(i, h)
            for entry in range(start, stop):
                j, upcoming = rows.neighbor.at(entry), rows.neighbor.at(rows.upcoming(entry))
                fetch_row(score.source, upcoming, h)
                fetch_row(softmax.value, upcoming, h)
                weight, grad_score = softmax.of_edge(score.of(j, i, j, h), target, j, i, j, h)
                if grad_edge.given:
                    grad_edge[j, h] = grad_score
                grad_dot = grad_score * score.scale
                buffer[base + entry] = grad_dot
                _spread(grad_value, j, weight, softmax.grad, i, h)
                _spread(grad_key, j, grad_dot, score.target, i, h)
            for c in grad_query.channels:
                grad_query[slot, h, c] = weighted_sum(rows, start, stop, buffer, base, score.source, h, c)


@inline
def _spread(shared: Any, j: int, factor: Any, per_query: Any, i: int, h: int) -> None:
    """`shared[j]` gathers `factor * per_query[i]` over all heads, of which these start at `h`."""
    for c in shared.channels:
        product = factor * per_query[i, h, c]
        # A load repeats the earlier sum for each head of the tile, and the store adds those up again.
        shared[j, h, c] = product + shared[j, h, c] / shared.heads.step if h else product
