"""Softmax within segments, and the pieces of it that attention shares."""

import math
from typing import Any

from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.kernels.cpu.jit import inline, kernel
from pyg_ext.kernels.cpu.layout import empty, tiling
from pyg_ext.kernels.cpu.rows import Rows, plan_rows
from pyg_ext.kernels.cpu.tiles import prefetch
from pyg_ext.kernels.cpu.vector import exp, log, where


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
                if logarithm:
                    out[at, h] = where(inverse == 0, 0, grad[at, h] - out[at, h] * total)
                else:
                    out[at, h] *= grad[at, h] - total
