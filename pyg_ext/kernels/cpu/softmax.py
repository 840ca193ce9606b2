"""Softmax within segments, and the pieces of it that attention shares."""

import math
from typing import Any

from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.kernels.cpu.jit import inline, kernel
from pyg_ext.kernels.cpu.layout import empty, flat, pointer, tiling
from pyg_ext.kernels.cpu.rows import Rows, plan_rows, share
from pyg_ext.kernels.cpu.threads import count_parts
from pyg_ext.kernels.cpu.tiles import prefetch, up_to
from pyg_ext.kernels.cpu.vector import exp, head_maxima, head_sums, log, padded, where

_LANES = 16


@inline
def maximum(greatest: Any, score: Any) -> Any:
    return where(score > greatest, score, greatest)


@inline
def shift_of(greatest: Any) -> Any:
    """Scores that are all -inf have nothing to shift by."""
    return where(greatest == -math.inf, 0, greatest)


@inline
def inverse_of(total: Any) -> Any:
    return where(total == 0, 0, 1 / total)


def segment_softmax(rows: Csr, src: Tensor, log: bool) -> tuple[Tensor, Tensor]:
    length, columns = src.shape
    tiles, walk = tiling(src.dtype, columns, 1).per_head, plan_rows(rows, columns, may_cut=False).rows
    out, stats = empty(src.dtype, length, columns), empty(src.dtype, rows.num_rows, 2, columns)
    if columns == 1:
        _column_softmax(walk.parts, walk, _sorted(rows, src), log, flat(out, _LANES), tiles(stats))
        return _unsorted(rows, out), stats
    _softmax(walk.parts, walk, tiles(src), log, tiles(out), tiles(stats))
    return out, stats


@kernel
def _softmax(part: int, rows: Rows, src: Any, logarithm: bool, out: Any, stats: Any) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        for h in src.heads:
            greatest, total = src.zeros - math.inf, src.zeros
            for entry in range(start, stop):
                prefetch(src, (rows.edge.at(rows.upcoming(entry)), h))
                prefetch(out, (rows.edge.at(rows.upcoming(entry)), h))
                greatest = maximum(greatest, src[rows.edge.at(entry), h])
            shift = shift_of(greatest)
            for entry in range(start, stop):
                at = rows.edge.at(entry)
                power = exp(src[at, h] - shift)
                out[at, h] = power
                total += power
            inverse = inverse_of(total)
            stats[2 * row, h], stats[2 * row + 1, h] = shift, inverse
            if logarithm:
                log_inverse = log(inverse)
                for entry in range(start, stop):
                    out[rows.edge.at(entry), h] = src[rows.edge.at(entry), h] - shift + log_inverse
            else:
                for entry in range(start, stop):
                    out[rows.edge.at(entry), h] *= inverse


def segment_softmax_backward(rows: Csr, src: Tensor, stats: Tensor, grad: Tensor, log: bool) -> Tensor:
    length, columns = src.shape
    tiles, walk = tiling(src.dtype, columns, 1).per_head, plan_rows(rows, columns, may_cut=False).rows
    out = empty(src.dtype, length, columns)
    if columns == 1:
        given = _sorted(rows, src), tiles(stats), _sorted(rows, grad)
        _column_softmax_backward(walk.parts, walk, *given, log, flat(out, _LANES))
        return _unsorted(rows, out)
    _softmax_backward(walk.parts, walk, tiles(src), tiles(stats), tiles(grad), log, tiles(out))
    return out


@kernel
def _softmax_backward(part: int, rows: Rows, src: Any, stats: Any, grad: Any, logarithm: bool, out: Any) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        for h in src.heads:
            shift, inverse, total = stats[2 * row, h], stats[2 * row + 1, h], src.zeros
            for entry in range(start, stop):
                at, upcoming = rows.edge.at(entry), rows.edge.at(rows.upcoming(entry))
                prefetch(src, (upcoming, h))
                prefetch(grad, (upcoming, h))
                prefetch(out, (upcoming, h))
                weight = exp(src[at, h] - shift) * inverse
                out[at, h] = weight
                total += grad[at, h] if logarithm else weight * grad[at, h]
            for entry in range(start, stop):
                at = rows.edge.at(entry)
                out[at, h] = _gradient(out[at, h], inverse, grad[at, h], total, logarithm)


@inline
def _gradient(weight: Any, inverse: Any, grad: Any, total: Any, logarithm: bool) -> Any:
    return where(inverse == 0, 0, grad - weight * total) if logarithm else weight * (grad - total)


# One column would fill one lane, so its vectors run along the segment instead, for which it must be in order.


def _sorted(rows: Csr, column: Tensor) -> list[Any]:
    return flat(column if rows.edge is None else _permuted(column, rows.edge), _LANES)


def _unsorted(rows: Csr, column: Tensor) -> Tensor:
    if rows.edge is None:
        return column
    # Threads that scattered would fight over cache lines, so they gather by the inverse.
    if "inverse" not in rows.plans:
        inverse = empty(rows.edge.dtype, rows.num_entries)
        _invert(1, rows.num_entries, pointer(rows.edge), pointer(inverse))
        rows.plans["inverse"] = inverse
    return _permuted(column, rows.plans["inverse"])


def _permuted(column: Tensor, order: Tensor) -> Tensor:
    out, parts = empty(column.dtype, *column.shape), count_parts(column.numel())
    _gather(parts, parts, column.numel(), pointer(column), pointer(order), pointer(out))
    return out


@kernel
def _invert(part: int, length: int, order: Any, inverse: Any) -> None:
    for at in range(length):
        inverse[order[at]] = at


@kernel
def _gather(part: int, parts: int, length: int, values: Any, order: Any, out: Any) -> None:
    for at in share(part, parts, length):
        out[at] = values[order[at]]


@inline
def _scores(src: Any, at: int, stop: int) -> Any:
    return padded(src[0, 0, at], stop - at, -math.inf)


@kernel
def _column_softmax(part: int, rows: Rows, src: Any, logarithm: bool, out: Any, stats: Any) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        greatest, total, result = src.zeros - math.inf, src.zeros, up_to(out, stop)
        for at in range(start, stop, _LANES):
            greatest = maximum(greatest, _scores(src, at, stop))
        shift = shift_of(head_maxima(greatest))
        for at in range(start, stop, _LANES):
            total += exp(_scores(src, at, stop) - shift)
        inverse = inverse_of(head_sums(total))
        stats[2 * row], stats[2 * row + 1] = shift, inverse
        log_inverse = log(inverse) if logarithm else inverse
        for at in range(start, stop, _LANES):
            shifted = _scores(src, at, stop) - shift
            result[0, 0, at] = shifted + log_inverse if logarithm else exp(shifted) * inverse


@kernel
def _column_softmax_backward(part: int, rows: Rows, src: Any, stats: Any, grad: Any, logarithm: bool, out: Any) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        shift, inverse, sums = stats[2 * row], stats[2 * row + 1], src.zeros
        arriving, result = up_to(grad, stop), up_to(out, stop)
        for at in range(start, stop, _LANES):
            weight = exp(_scores(src, at, stop) - shift) * inverse
            sums += arriving[0, 0, at] if logarithm else weight * arriving[0, 0, at]
        total = head_sums(sums)
        for at in range(start, stop, _LANES):
            weight = exp(_scores(src, at, stop) - shift) * inverse
            result[0, 0, at] = _gradient(weight, inverse, arriving[0, 0, at], total, logarithm)
