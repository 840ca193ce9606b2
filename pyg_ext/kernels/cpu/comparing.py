"""Maxima and minima over neighbours, and the place of a segment's maximum."""

import math
from typing import Any

import torch
from torch import Tensor

from pyg_ext.graph import Csr, Graph
from pyg_ext.kernels.cpu.jit import kernel
from pyg_ext.kernels.cpu.layout import Layout, pointer, tiling
from pyg_ext.kernels.cpu.memory import empty
from pyg_ext.kernels.cpu.rows import Rows, plan_rows
from pyg_ext.kernels.cpu.tiles import prefetch
from pyg_ext.kernels.cpu.vector import where

_TILE_BYTES = 256  # half the usual, because a column needs two registers


def _columns(x: Tensor) -> Layout:
    return tiling(x.dtype, 1, x.size(1), tile_bytes=_TILE_BYTES).full


def extremes(rows: Csr, x: Tensor, sign: int, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    width, tiles = x.size(1), _columns(x)
    out, walk = empty(x.dtype, rows.num_rows, width), plan_rows(rows, width, may_cut=False).rows
    stats = empty(x.dtype, rows.num_rows, 2, width) if for_backward else None
    _extremes(walk.parts, walk, tiles(x), float(sign), tiles(out), tiles(stats))
    return out, stats


@kernel
def _extremes(part: int, rows: Rows, x: Any, sign: float, out: Any, stats: Any) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        for c in x.channels:
            best, ties = x.zeros - math.inf, x.zeros
            for entry in range(start, stop):
                prefetch(x, (rows.neighbor.at(rows.upcoming(entry)), 0, c))
                value = x[rows.neighbor.at(entry), 0, c] * sign
                ties = where(value > best, 1, where(value == best, ties + 1, ties))
                best = where(value == value, where(value > best, value, best), value)  # NaN wins, and stays
            out[row, 0, c] = found = best * sign if stop > start else x.zeros
            if stats.given:
                # As in torch, the zero that a result starts from takes a share too.
                stats[2 * row, 0, c] = found
                stats[2 * row + 1, 0, c] = where(found == found, where(found == 0, ties + 1, ties), 0)


def extremes_backward(graph: Graph, x: Tensor, stats: Tensor, grad: Tensor) -> Tensor:
    assert graph.by_source is not None
    tiles, plan = _columns(x), plan_rows(graph.by_source, x.size(1))
    shares = torch.div(grad, stats[:, 1], out=empty(x.dtype, *grad.shape))
    out = plan.result(x.dtype, x.size(1))
    _share_out(plan.rows.parts, plan.rows, tiles(x), tiles(stats), tiles(shares), tiles(out))
    return plan.summed(out)


@kernel
def _share_out(part: int, rows: Rows, x: Any, stats: Any, shares: Any, out: Any) -> None:
    for row in rows.of_part(part):
        start, stop, slot = rows.piece(part, row)
        for c in x.channels:
            own, total = x[row, 0, c], x.zeros
            for entry in range(start, stop):
                target, upcoming = rows.neighbor.at(entry), rows.neighbor.at(rows.upcoming(entry))
                prefetch(stats, (2 * upcoming, 0, c))
                prefetch(shares, (upcoming, 0, c))
                total += where(own == stats[2 * target, 0, c], 1, x.zeros) * shares[target, 0, c]
            out[slot, 0, c] = total


def segment_argmax(rows: Csr, src: Tensor) -> Tensor:
    columns = src.size(1)
    out, walk = empty(torch.int64, rows.num_rows, columns), plan_rows(rows, columns, may_cut=False).rows
    _argmax(walk.parts, walk, pointer(src), columns, pointer(out))
    return out


@kernel
def _argmax(part: int, rows: Rows, src: Any, columns: int, out: Any) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        for column in range(columns):
            best, place = -math.inf, -1
            for entry in range(start, stop):
                at = rows.edge.at(entry)
                value = src[at * columns + column]
                wins = (value > best) | ((value != value) & (best == best))
                best, place = value if wins else best, at if wins else place
            out[row * columns + column] = place
