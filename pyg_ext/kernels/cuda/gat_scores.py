"""GAT's node scores: the dot products of each head's features with one or two vectors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_ext.kernels.cuda.language.launch import dense, launch, sum_dtype
from pyg_ext.kernels.cuda.language.tiles import (
    Tile,
    Tuning,
    full_lanes,
    head_lanes,
    over_heads,
    own_row,
    own_steps,
    place,
    read,
    read_vector,
    sum_channels,
    sum_steps,
    take_rows,
    write,
    write_sum_of_rows,
    zeros,
)

SCORES = Tuning(warps=4, chunks=1, steps=4, row_bytes=1024)
SCORES_BACKWARD = Tuning(warps=4, chunks=1, steps=4, row_bytes=1024)
_MAX_PARTIAL_SUMS = 1024


def node_scores(x: Tensor, vectors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    count, heads, channels = x.shape
    scores = tuple([x.new_empty((count, heads), dtype=sum_dtype(x)) for _ in vectors])
    tiling = over_heads(SCORES, heads, channels, x.element_size())
    launch(
        _scores,
        tiling.sweeps(count) * tiling.blocks,
        tiling.warps,
        dense(x),
        count,
        tuple(map(dense, vectors)),
        scores,
        tiling.tile,
    )
    return scores


def node_scores_backward(
    x: Tensor, vectors: tuple[Tensor, ...], grads: tuple[Tensor, ...], into: Tensor | None
) -> tuple[Tensor, ...]:
    count, heads, channels = x.shape
    grad_x = x.new_empty(x.shape) if into is None else into
    tiling = over_heads(SCORES_BACKWARD, heads, channels, x.element_size())
    shares = min(tiling.sweeps(count), _MAX_PARTIAL_SUMS)
    partial = x.new_empty((shares, len(vectors), heads, channels), dtype=sum_dtype(x))
    launch(
        _scores_backward,
        shares * tiling.blocks,
        tiling.warps,
        dense(x),
        count,
        shares,
        tuple(map(dense, vectors)),
        tuple(map(dense, grads)),
        into,
        grad_x,
        partial,
        tiling.tile,
    )
    return grad_x, *torch.unbind(partial.sum(0))


@triton.jit(do_not_specialize=["count"])
def _scores(x: tl.tensor, count: tl.int64, vectors: tl.tuple, scores: tl.tuple, tile: Tile) -> None:
    dtype: tl.constexpr = scores[0].dtype.element_ty
    node, block = take_rows(count, tile)
    lanes = full_lanes(tile, block)
    features = read(x, node, node < count, lanes, dtype)
    for which in tl.static_range(len(vectors)):
        score = sum_channels(features * read_vector(vectors[which], lanes, dtype), tile)
        write(scores[which], node, node < count, head_lanes(tile, block), score)


@triton.jit(do_not_specialize=["count", "shares"])
def _scores_backward(
    x: tl.tensor,
    count: tl.int64,
    shares: tl.int32,
    vectors: tl.tuple,
    grads: tl.tuple,
    into: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    tile: Tile,
) -> None:
    """Each program takes one tile in `shares`, and sums their part of the vectors' gradients."""
    dtype: tl.constexpr = partial.dtype.element_ty
    share, block = place(shares, 1)
    lanes, per_head = full_lanes(tile, block), head_lanes(tile, block)
    first_sums, second_sums = zeros(lanes, dtype), zeros(lanes, dtype)
    for number in range(share, tl.cdiv(count, tile.ROWS * tile.STEPS), shares):
        node = (number * tile.STEPS + own_steps(tile)) * tile.ROWS + own_row(tile)
        live = node < count
        features, grad = read(x, node, live, lanes, dtype), read(grads[0], node, live, per_head, dtype)
        first_sums += sum_steps(grad * features)
        total = grad * read_vector(vectors[0], lanes, dtype)
        if len(vectors) == 2:
            grad = read(grads[1], node, live, per_head, dtype)
            second_sums += sum_steps(grad * features)
            total += grad * read_vector(vectors[1], lanes, dtype)
        if into is not None:
            total += read(into, node, live, lanes, dtype)
        write(grad_x, node, live, lanes, total)
    for which in tl.static_range(len(vectors)):
        sums = first_sums if which == 0 else second_sums
        write_sum_of_rows(partial, share * len(vectors) + which, lanes, sums, tile)
