"""Matrix products with a dense factor that holds mostly zeros, such as bags of words.

Each call finds the zeros anew, in the one pass that a dense product would also make. Nothing is kept to go stale.
"""

import math
from typing import NamedTuple, cast

import torch
from numba import types
from torch import Tensor

from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.layout import any_width, pointer, tiling
from pyg_ext.kernels.cpu.language.memory import empty
from pyg_ext.kernels.cpu.language.rows import share
from pyg_ext.kernels.cpu.language.threads import count_parts
from pyg_ext.kernels.cpu.language.tiles import Tiles, prefetch
from pyg_ext.kernels.cpu.language.vector import count_ones, lowest_one, nonzero_lanes

_MIN_VALUES = 1 << 19
_MIN_COLUMNS = 128
_SAMPLES = 512
_LANES = 64  # as many as an integer has bits
_UNCONDITIONAL = 2  # positions that are written for each tile, since a branch would be mispredicted
_SCRATCH_GAP = 32  # room for those, and a cache line between threads
_ROWS_PER_SUM = 1 << 14  # which keeps the rounding of a sum over all rows small


class _Sparse(NamedTuple):
    tiles: Tiles
    values: types.CPointer  # the same memory
    height: int
    width: int
    columns: types.CPointer  # room for those of one row, for each part


def sparse_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor | None:
    """`left @ right + bias`, if skipping the zeros of one factor is quicker and gives the same."""
    if _is_sparse(left, right.size(1)) and _is_finite(right):
        tiles, parts = tiling(left.dtype, 1, right.size(1)).full, count_parts(left.numel())
        out = empty(left.dtype, left.size(0), right.size(1))
        _sparse_times(parts, parts, _described(left, parts), tiles(right), tiles(bias), tiles(out))
        return out
    if bias is None and left.stride(0) == 1 and _is_sparse(right, left.size(0)) and _is_finite(left):
        tiles, parts = tiling(left.dtype, 1, left.size(0)).full, count_parts(right.numel())
        sums = empty(left.dtype, max(parts, right.size(0) // _ROWS_PER_SUM), right.size(1), left.size(0))
        _times_sparse(parts, parts, _described(right, parts), tiles(left.t()), len(sums), tiles(sums))
        return sums.sum(0).t().contiguous()
    return None


def _is_sparse(x: Tensor, work: int) -> bool:
    """Judged by a sample, so an error costs only time. Each value meets `work` others: the more, the sooner it pays."""
    count, width = x.numel(), x.size(1)
    if count < _MIN_VALUES or width < _MIN_COLUMNS or x.size(0) < work or not x.is_contiguous():
        return False
    step = count // _SAMPLES
    while math.gcd(step, width) > 1:  # or the sample would miss most columns
        step -= 1
    return int(x.as_strided((_SAMPLES,), (step,)).count_nonzero()) < _SAMPLES * min(max(work, 16), 48) // 256


def _is_finite(x: Tensor) -> bool:
    """Zero times anything else is NaN."""
    return math.isfinite(x.detach().sum())


def _described(x: Tensor, parts: int) -> _Sparse:
    height, width = x.shape
    columns = empty(torch.int64, parts, width + _SCRATCH_GAP)
    return _Sparse(cast(Tiles, any_width(x.dtype, width, _LANES)(x)), pointer(x), height, width, pointer(columns))


@inline
def _find_columns(x: _Sparse, row: int, part: int) -> range:
    """Where in `x.columns` those of the row's nonzero values are."""
    start = stop = part * (x.width + _SCRATCH_GAP)
    for c in x.tiles.channels:
        prefetch(x.tiles, (row + 1, 0, c))
        lanes, at = nonzero_lanes(x.tiles[row, 0, c]), stop
        stop += count_ones(lanes)
        for _ in range(_UNCONDITIONAL):
            x.columns[at], lanes, at = c + lowest_one(lanes), lanes & (lanes - 1), at + 1
        while lanes:
            x.columns[at], lanes, at = c + lowest_one(lanes), lanes & (lanes - 1), at + 1
    return range(start, stop)


@kernel
def _sparse_times(part: int, parts: int, x: _Sparse, right: Tiles, bias: Tiles, out: Tiles) -> None:
    for row in share(part, parts, x.height):
        found = _find_columns(x, row, part)
        for c in out.channels:
            total = out.zeros
            for at in found:
                total += x.values[row * x.width + x.columns[at]] * right[x.columns[at], 0, c]
            out[row, 0, c] = total + bias[0, 0, c] if bias.given else total


@kernel
def _times_sparse(part: int, parts: int, x: _Sparse, other: Tiles, blocks: int, sums: Tiles) -> None:
    """`x.T @ other`, for each block of rows."""
    for block in share(part, parts, blocks):
        first = block * x.width
        for column in range(x.width):
            for c in sums.channels:
                sums[first + column, 0, c] = sums.zeros
        for row in share(block, blocks, x.height):
            found = _find_columns(x, row, part)
            for c in sums.channels:
                factor = other[row, 0, c]
                for at in found:
                    sums[first + x.columns[at], 0, c] += x.values[row * x.width + x.columns[at]] * factor
