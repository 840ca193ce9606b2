"""The three ways to score an edge, shared by attention's forward and backward kernels."""

from enum import IntEnum
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pyg_ext.kernels.cuda.language.launch import dense
from pyg_ext.kernels.cuda.language.tiles import (
    Tile,
    Tiling,
    Tuning,
    column_lanes,
    full_lanes,
    head_lanes,
    over_heads,
    read,
    read_vector,
    sum_channels,
    with_channels,
)
from pyg_ext.kernels.interface import Score


class Scoring(IntEnum):
    """The cases of `interface.Score`, which are compiled in."""

    ADDITIVE = 0
    GATV2 = 1
    DOT = 2


def form_of(score: Score) -> Scoring:
    return Scoring.DOT if score.is_dot else Scoring.ADDITIVE if score.vector is None else Scoring.GATV2


ADDITIVE, GATV2, DOT = (tl.constexpr(form.value) for form in (Scoring.ADDITIVE, Scoring.GATV2, Scoring.DOT))


class Operands(NamedTuple):
    """The tensors of an attention call, their gradients, or a program's lanes of each."""

    value: tl.tensor
    source: tl.tensor
    target: tl.tensor
    edge: tl.tensor
    vector: tl.tensor


def operands_of(score: Score, value: Tensor) -> Operands:
    return Operands(dense(value), dense(score.source), dense(score.target), dense(score.edge), dense(score.vector))


def tiles_for(tuning: Tuning, score: Score, value: Tensor) -> tuple[Tiling, Tile, Tile | None]:
    """The tiling, the tile of the values and, for `Scoring.DOT`, that of the keys."""
    heads, channels = score.target.size(1), value.size(-1)
    if form_of(score) != Scoring.DOT:
        tiling = over_heads(tuning, heads, channels, value.element_size())
        return tiling, tiling.tile, None
    key_channels = score.target.size(2)
    tiling = over_heads(tuning, heads, max(channels, key_channels), value.element_size())
    return tiling, with_channels(tiling.tile, channels), with_channels(tiling.tile, key_channels)


@triton.jit
def operand_lanes(tile: Tile, key_tile: Tile, block: tl.tensor, FORM: tl.constexpr) -> Operands:
    per_head, full = head_lanes(tile, block), full_lanes(tile, block)
    if FORM == ADDITIVE:
        lanes = Operands(full, per_head, per_head, per_head, full)
    elif FORM == GATV2:
        lanes = Operands(full, full, full, full, full)
    else:
        lanes = Operands(column_lanes(tile, 0), column_lanes(key_tile, 0), full_lanes(key_tile, block), per_head, full)
    return lanes


@triton.jit
def read_source(
    given: Operands, lanes: Operands, node: tl.tensor, live: tl.tensor, dtype: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """A source's value, and its part of the score."""
    value = read(given.value, node, live, lanes.value, dtype)
    return value, value if FORM == GATV2 else read(given.source, node, live, lanes.source, dtype)


@triton.jit
def score_edge(
    given: Operands,
    lanes: Operands,
    source: tl.tensor,
    target: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    tile: Tile,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The score, which is -inf where there is no edge, and the argument of its `leaky_relu`."""
    joined = sum_channels(source * (factor * target), tile) if FORM == DOT else source + target
    if given.edge is not None:
        joined += read(given.edge, edge, live, lanes.edge, factor.dtype)
    score = joined if FORM == DOT else leaky(joined, joined, factor)
    if FORM == GATV2:
        score = sum_channels(score * read_vector(given.vector, lanes.vector, factor.dtype), tile)
    return tl.where(live, score, float("-inf")), joined


@triton.jit
def leaky(x: tl.tensor, joined: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`x` times the slope of `leaky_relu` at `joined`."""
    return tl.where(joined > 0, x, factor * x)
