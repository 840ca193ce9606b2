"""A large matrix times a few columns, as in a linear classifier. Vectors run along its rows, which are read once."""

from typing import NamedTuple, cast

from numba import types
from torch import Tensor

from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.layout import HAS_AVX512, any_width, pointer, tiling
from pyg_ext.kernels.cpu.language.memory import empty
from pyg_ext.kernels.cpu.language.rows import share
from pyg_ext.kernels.cpu.language.threads import count_parts
from pyg_ext.kernels.cpu.language.tiles import Tiles, prefetch
from pyg_ext.kernels.cpu.language.vector import Vector, head_sums

_MAX_COLUMNS = 8
_MIN_WIDTH = 256
_MIN_VALUES = 1 << 18
_ROWS_PER_SUM = 1 << 13  # which keeps the rounding of a sum over all rows small
_BLOCK = 8  # rows that are added to the sums at once
_Four = tuple[Vector, Vector, Vector, Vector]


class _Factor(NamedTuple):
    tiles: Tiles
    height: int


def thin_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor | None:
    """`left @ right + bias`, if it has few columns; or few rows, as the gradient of such a weight has."""
    if _suits(left, right.size(1)):
        out, parts = empty(left.dtype, left.size(0), right.size(1)), count_parts(left.numel())
        _dots(parts, parts, _factor(left), _factor(right.t()), tiling(left.dtype, 1, 1).full(out))
        return out if bias is None else out.add_(bias.detach())
    if bias is None and _suits(right, left.size(0)):
        parts = count_parts(right.numel())
        sums = empty(left.dtype, max(parts, right.size(0) // _ROWS_PER_SUM), left.size(0), right.size(1)).zero_()
        _weighted_sums(parts, parts, _factor(right), pointer(left.t()), len(sums), _factor(sums[0]))
        return sums.sum(0)
    return None


def _suits(x: Tensor, columns: int) -> bool:
    is_large = 0 < columns <= _MAX_COLUMNS and x.size(1) >= _MIN_WIDTH and x.numel() >= _MIN_VALUES
    return HAS_AVX512 and is_large and x.is_contiguous()  # the sums need that many registers


def _factor(x: Tensor) -> _Factor:
    return _Factor(cast(Tiles, any_width(x.dtype, x.size(1), 64 // x.element_size())(x)), x.size(0))


@inline
def _four(x: _Factor, first: int, c: int) -> _Four:
    """Past the end, the last row stands in."""
    tiles, last = x.tiles, x.height - 1
    return (
        tiles[first, 0, c],
        tiles[min(first + 1, last), 0, c],
        tiles[min(first + 2, last), 0, c],
        tiles[min(first + 3, last), 0, c],
    )


@inline
def _plus(sums: _Four, x: _Four, factor: Vector) -> _Four:
    return sums[0] + x[0] * factor, sums[1] + x[1] * factor, sums[2] + x[2] * factor, sums[3] + x[3] * factor


@kernel
def _dots(part: int, parts: int, x: _Factor, weight: _Factor, out: Tiles) -> None:
    for group in share(part, parts, (x.height + 3) // 4):
        top = 4 * group
        for first in range(0, weight.height, 4):
            zeros = x.tiles.zeros
            t0 = t1 = t2 = t3 = zeros, zeros, zeros, zeros
            for c in x.tiles.channels:
                for row in range(4):
                    prefetch(x.tiles, (top + 4 + row, 0, c))
                rows, w = _four(x, top, c), _four(weight, first, c)
                t0, t1 = _plus(t0, w, rows[0]), _plus(t1, w, rows[1])
                t2, t3 = _plus(t2, w, rows[2]), _plus(t3, w, rows[3])
            for row in range(top, min(top + 4, x.height)):
                for column in range(first, min(first + 4, weight.height)):
                    out[row * weight.height + column, 0, 0] = head_sums(t0[0])
                    t0 = t0[1], t0[2], t0[3], t0[0]
                t0, t1, t2 = t1, t2, t3


@kernel
def _weighted_sums(part: int, parts: int, x: _Factor, weights: types.CPointer, blocks: int, sums: _Factor) -> None:
    """`weights.T @ x` for each block of rows. `sums` has the height of one result, and the others follow it."""
    count = sums.height
    for block in share(part, parts, blocks):
        rows, zeros = share(block, blocks, x.height), x.tiles.zeros
        for top in range(rows.start, rows.stop, _BLOCK):
            for c in x.tiles.channels:
                low = high = zeros, zeros, zeros, zeros
                for row in range(top, min(top + _BLOCK, rows.stop)):
                    prefetch(x.tiles, (row + _BLOCK, 0, c))
                    values = x.tiles[row, 0, c]
                    low = _plus(low, _four_weights(weights, row, 0, count), values)
                    high = _plus(high, _four_weights(weights, row, 4, count), values)
                for column in range(count):
                    sums.tiles[block * count + column, 0, c] += low[0]
                    low, high = (low[1], low[2], low[3], high[0]), (high[1], high[2], high[3], high[0])


@inline
def _four_weights(weights: types.CPointer, row: int, first: int, count: int) -> _Four:
    """Numbers, which act as vectors."""
    at, last = row * count + first, row * count + count - 1
    return weights[min(at, last)], weights[min(at + 1, last)], weights[min(at + 2, last)], weights[min(at + 3, last)]
