"""The part of an array that each thread holds, and how it is read, summed and written.

Every tensor in a kernel has the axes `[thread, step, chunk, channel]`, some of size 1. Threads are numbered by row,
then head, then place in the group that shares a head's channels. Each holds `CHUNKS` chunks of `ALIGN` adjacent
channels, for `STEPS` edges at once. Left to choose for itself, Triton would lay out indices, scores and features
differently, and move them through shared memory at every edge.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from pyg_ext.kernels.cuda.language.launch import ceil_div

MAX_CHANNELS = 2**16  # of one attention head, which a program must hold whole
_WARP, _MAX_THREADS = 32, 512
_LOAD_BYTES = 16
_MAX_PER_THREAD, _MAX_IN_FLIGHT = 16, 64  # elements, for one edge and for all steps: registers are scarce


class Tuning(NamedTuple):
    warps: int
    chunks: int  # of one edge, for each thread
    steps: int
    row_bytes: int  # wider rows are cut into blocks, which go to different programs


class Tile(NamedTuple):
    """Capitals are powers of two that are compiled in, so all shapes share a bounded set of kernels."""

    heads: int
    chunks: int  # of a head; counting in chunks tells the compiler how wide its loads may be
    ROWS: tl.constexpr
    HEADS: tl.constexpr
    GROUP: tl.constexpr
    STEPS: tl.constexpr
    CHUNKS: tl.constexpr
    ALIGN: tl.constexpr


class Tiling(NamedTuple):
    tile: Tile
    warps: int
    blocks: int  # programs side by side

    def tiles(self, num_pieces: int) -> int:
        return ceil_div(num_pieces, self.tile.ROWS.value)

    def sweeps(self, num_rows: int) -> int:
        """The tiles that cover rows without edges, where each step is a row of its own."""
        return ceil_div(num_rows, self.tile.ROWS.value * self.tile.STEPS.value)


@functools.lru_cache(maxsize=1024)
def over_columns(tuning: Tuning, width: int, itemsize: int) -> Tiling:
    """Tiles `[rows, width]`, as one head whose channels may be cut anywhere."""
    block = min(_padded(width), tuning.row_bytes // itemsize)
    return _tiling(tuning, 1, width, block, itemsize)._replace(blocks=ceil_div(width, block))


@functools.lru_cache(maxsize=1024)
def over_heads(tuning: Tuning, heads: int, channels: int, itemsize: int) -> Tiling:
    """Tiles `[rows, heads, channels]`, cutting only between heads."""
    if channels > MAX_CHANNELS:
        raise ValueError(
            f"The CUDA kernels take at most {MAX_CHANNELS} channels a head, but got {channels}; "
            "use more heads, or pyg_ext.backend('reference')"
        )
    return _tiling(tuning, heads, channels, _padded(channels), itemsize)


def over_grid(tuning: Tuning, heads: int, channels: int, itemsize: int) -> Tiling:
    """Tiles `[rows, heads, channels]`, cutting a head that is too wide too. `blocks` counts only those of heads."""
    return _tiling(tuning, heads, channels, min(_padded(channels), tuning.row_bytes // itemsize), itemsize)


def with_channels(tile: Tile, channels: int) -> Tile:
    """The same threads, for an array of another width."""
    align = _alignment(channels, tile.ALIGN.value)
    chunks = max(_padded(channels) // (align * tile.GROUP.value), 1)
    return tile._replace(chunks=channels // align, CHUNKS=tl.constexpr(chunks), ALIGN=tl.constexpr(align))


def _tiling(tuning: Tuning, heads: int, channels: int, block: int, itemsize: int) -> Tiling:
    align = _alignment(channels, _LOAD_BYTES // itemsize)
    # Narrow chunks come in greater numbers, as long as neighbouring threads still read a run of eight channels.
    group = block // (tuning.chunks * max(align, 4))
    group = max(group, min(block, 8) // align if align < 4 else 1)
    if group > _WARP:  # sums over channels are cheap only inside one warp
        group = min(max(block // _MAX_PER_THREAD, _WARP), _MAX_THREADS)
    threads = max(tuning.warps * _WARP, group)
    head_block = min(_padded(heads), threads // group, max(tuning.row_bytes // (block * itemsize), 1))
    steps = max(min(tuning.steps, _MAX_IN_FLIGHT * group // block), 1)
    constants = threads // (head_block * group), head_block, group, steps, block // (group * align), align
    tile = Tile(heads, channels // align, *map(tl.constexpr, constants))
    return Tiling(tile, threads // _WARP, ceil_div(heads, head_block))


def _padded(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _alignment(channels: int, limit: int) -> int:
    return min(channels & -channels, limit) or 1


@triton.jit
def place(count: tl.tensor, per_tile: tl.constexpr) -> tl.tuple:
    """This program's tile among `count` rows, and its block. One block runs after another, to share the cache."""
    tiles = tl.cdiv(count, per_tile).to(tl.int32)
    return (tl.program_id(0) % tiles).to(tl.int64), tl.program_id(0) // tiles


@triton.jit
def own_row(tile: Tile) -> tl.tensor:
    return _thread(tile) // (tile.HEADS * tile.GROUP)


@triton.jit
def own_steps(tile: Tile) -> tl.tensor:
    return tl.arange(0, tile.STEPS)[None, :, None, None]


@triton.jit
def take_rows(count: tl.tensor, tile: Tile) -> tl.tuple:
    """This program's rows and block, in a launch of `Tiling.sweeps`."""
    number, block = place(count, tile.ROWS * tile.STEPS)
    return (number * tile.STEPS + own_steps(tile)) * tile.ROWS + own_row(tile), block


@triton.jit
def _thread(tile: Tile) -> tl.tensor:
    return tl.arange(0, tile.ROWS * tile.HEADS * tile.GROUP)[:, None, None, None]


# Lanes are a thread's part of each row of an array: the row's length, offsets into it, and which of them exist.


@triton.jit
def column_lanes(tile: Tile, block: tl.tensor) -> tl.tuple:
    """Of `[rows, channels]`."""
    turn = block * tile.CHUNKS + tl.arange(0, tile.CHUNKS)[None, None, :, None]
    chunk = turn * tile.GROUP + _thread(tile) % tile.GROUP
    column = chunk * tile.ALIGN + tl.arange(0, tile.ALIGN)[None, None, None, :]
    return tile.chunks * tile.ALIGN, column, chunk < tile.chunks


@triton.jit
def head_lanes(tile: Tile, block: tl.tensor) -> tl.tuple:
    """Of `[rows, heads]`. A group's threads all read, and write, the same."""
    head = block * tile.HEADS + _thread(tile) // tile.GROUP % tile.HEADS
    return tile.heads, head, head < tile.heads


@triton.jit
def full_lanes(tile: Tile, block: tl.tensor) -> tl.tuple:
    """Of `[rows, heads, channels]`, with whole heads."""
    return grid_lanes(tile, block, 0)


@triton.jit
def grid_lanes(tile: Tile, head_block: tl.tensor, channel_block: tl.tensor) -> tl.tuple:
    heads, head, is_head = head_lanes(tile, head_block)
    channels, channel, is_channel = column_lanes(tile, channel_block)
    return heads * channels, head * channels + channel, is_head & is_channel


@triton.jit
def single_lanes(tile: Tile, width: tl.constexpr, column: tl.constexpr) -> tl.tuple:
    """Of one column of `[rows, width]`. A row's threads all read, and write, the same."""
    offset = tl.full(_thread(tile).shape, column, tl.int32)
    return tl.full((), width, tl.int32), offset, offset < width


@triton.jit
def zeros(lanes: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return tl.zeros(lanes[1].shape, dtype)


@triton.jit
def zeros_by_step(tile: Tile, dtype: tl.constexpr) -> tl.tensor:
    return tl.zeros((tile.ROWS * tile.HEADS * tile.GROUP, tile.STEPS, tile.CHUNKS, tile.ALIGN), dtype)


@triton.jit
def zeros_for_lanes(tile: Tile, lanes: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """For each step."""
    return zeros(lanes, dtype) + tl.zeros((1, tile.STEPS, 1, 1), dtype)


@triton.jit
def read(array: tl.tensor, row: tl.tensor, live: tl.tensor, lanes: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Zero wherever there is nothing to read."""
    return tl.load(_address(array, row, lanes), live & lanes[2], 0.0).to(dtype)


@triton.jit
def read_vector(array: tl.tensor, lanes: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """The one row of an array that all rows share."""
    return tl.load(array + lanes[1], lanes[2], 0.0).to(dtype)


@triton.jit
def write(array: tl.tensor, row: tl.tensor, live: tl.tensor, lanes: tl.tuple, values: tl.tensor) -> None:
    tl.store(_address(array, row, lanes), values, live & lanes[2])


@triton.jit
def _address(array: tl.tensor, row: tl.tensor, lanes: tl.tuple) -> tl.tensor:
    return array + lanes[1] + _widened(row) * _widened(lanes[0])


@triton.jit
def _widened(count: tl.tensor) -> tl.tensor:
    """As int64, by way of uint32 where it can: the product of two of those is one instruction."""
    wide = count + tl.zeros((), tl.int32)
    return wide if wide.dtype == tl.int64 else wide.to(tl.uint32).to(tl.int64)


@triton.jit
def sum_steps(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def sum_channels(x: tl.tensor, tile: Tile) -> tl.tensor:
    """Every thread of a group gets its head's sum."""
    own = tl.sum(tl.sum(x, 3), 2)
    grouped = tl.reshape(own, (tile.ROWS * tile.HEADS, tile.GROUP, x.shape[1]))
    total = tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape)
    return tl.reshape(total, own.shape)[:, :, None, None]


@triton.jit
def sum_heads(x: tl.tensor, tile: Tile) -> tl.tensor:
    """The threads of every head get the sum."""
    by_head = tl.reshape(x, (tile.ROWS, tile.HEADS, tile.GROUP, x.shape[1], x.shape[2], x.shape[3]))
    return tl.reshape(tl.broadcast_to(tl.sum(by_head, 1, keep_dims=True), by_head.shape), x.shape)


@triton.jit
def write_sum_of_rows(array: tl.tensor, row: tl.tensor, lanes: tl.tuple, x: tl.tensor, tile: Tile) -> None:
    by_row = tl.reshape(x, (tile.ROWS, tile.HEADS * tile.GROUP, 1, tile.CHUNKS, tile.ALIGN))
    total = tl.broadcast_to(tl.sum(by_row, 0, keep_dims=True), by_row.shape)
    write(array, row, own_row(tile) == 0, lanes, tl.reshape(total, x.shape))
