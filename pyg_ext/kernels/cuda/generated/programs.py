"""Runs a `Program`: allocates its results, launches its generated kernels, and merges the rows that were cut."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import triton
from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.kernels.cuda.aggregation import partial_sums
from pyg_ext.kernels.cuda.csr import group
from pyg_ext.kernels.cuda.generated.schedules import Variant, kernel_of
from pyg_ext.kernels.cuda.language.launch import ceil_div, launch
from pyg_ext.kernels.cuda.language.pieces import Plan, plan_of
from pyg_ext.kernels.cuda.language.tiles import Tiling, Tuning, over_grid
from pyg_ext.kernels.program import REDUCERS, Axes, Operands, Output, Place, Program, Step

BODY = Tuning(warps=2, chunks=1, steps=2, row_bytes=1024)
_MAX_SHARES = 4096  # of a sum over all edges, to which each program adds a tile of partial sums


class _Sweep(NamedTuple):
    """One launch, for the outputs that are cut into blocks along the same axes."""

    kernel: triton.JITFunction
    outputs: list[int]
    tiling: Tiling


def scatters(num_edges: int, num_rows: int) -> bool:
    return False  # it would take atomics, whose order changes from run to run


def empty_like(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape)


def finishes(program: Program, rows: Csr) -> bool:
    return False


def accumulate(out: Tensor, ids: Tensor, terms: Tensor, reducer: str, ties: Tensor | None = None) -> None:
    """Blocks are few and large here, so each is sorted, which keeps the order of a sum fixed."""
    rows, (start, combine, _) = group(ids, out.size(0)), REDUCERS[reducer]
    reduced = torch.empty_like(out)
    operands = Operands([terms], (), rows, (), ids.size(0), ())
    _run_into([reduced], _merging(reducer, out.size(1), start), operands, plan_of(rows))
    new = getattr(torch, combine)(out, reduced, out=reduced)
    if ties is not None:
        accumulate(ties.mul_(out == new), ids, (terms == new.index_select(0, ids)).to(terms.dtype), "sum")
    out.copy_(new)


def run_program(program: Program, operands: Operands, like: Tensor) -> list[Tensor]:
    rows, results = operands.rows, []
    for output, length in zip(program.outputs, operands.lengths, strict=True):
        leaves_out = output.place == Place.EDGE and rows is not None and rows.num_entries != length
        results.append((like.new_zeros if leaves_out else like.new_empty)(length, program.width(output.step)))
    _run_into(results, program, operands, None if rows is None else plan_of(rows))
    return results


def _run_into(results: Sequence[Tensor], program: Program, operands: Operands, plan: Plan | None) -> None:
    tensors, numbers, rows, columns, num_edges, _ = operands
    key = results[0].element_size(), plan is not None, len(tensors), len(columns), len(numbers)
    if key not in program.compiled:
        program.compiled[key] = _sweeps(program, *key)
    walk = (num_edges,) if plan is None else (None if rows is None else rows.edge, *plan.arguments())
    for kernel, chosen, tiling in cast(list[_Sweep], program.compiled[key]):
        outputs, finals = [program.outputs[at] for at in chosen], [results[at] for at in chosen]
        shares = tiling.sweeps(num_edges) if plan is None else tiling.tiles(plan.num_pieces)
        if any(output.place == Place.SHARED for output in outputs):
            shares = min(shares, _MAX_SHARES)
        outs, cuts = [], []
        for output, final in zip(outputs, finals, strict=True):
            is_total = output.place == Place.SHARED
            outs.append(final.new_empty(shares * tiling.tile.ROWS.value, final.size(1)) if is_total else final)
            cuts.append(partial_sums(plan, final, final.dtype) if plan and output.place == Place.ROW else None)
        # Nothing is contracted: backward finds a maximum by comparing, so it must recompute the very same bits.
        arguments = *outs, *cuts, *tensors, *columns, *map(float, numbers), *walk, shares, tiling.tile
        launch(kernel, shares * tiling.blocks, tiling.warps, *arguments, contracts=False)
        for output, final, out, cut in zip(outputs, finals, outs, cuts, strict=True):
            if out is not final:
                final.copy_(out.sum(0))
            elif cut is not None and plan is not None and plan.merge is not None:
                slots = Operands([cut], (), None, (), plan.num_slots, ())
                _run_into([final], _merging(output.reducer, final.size(1)), slots, plan.merge)


@functools.lru_cache(maxsize=256)
def _merging(reducer: str | None, width: int, empty: float = 0.0) -> Program:
    steps = Step("load", Axes.BOTH), Step("constant", Axes.BOTH, constant=empty)
    return Program(steps, (Output(0, Place.ROW, reducer, 1 if empty else None),), 1, width)


def _sweeps(
    program: Program, itemsize: int, has_rows: bool, num_tensors: int, num_columns: int, num_numbers: int
) -> list[_Sweep]:
    tiling = over_grid(BODY, program.heads, program.channels, itemsize)
    tile = tiling.tile
    blocks = {
        Axes.HEADS: tiling.blocks,
        Axes.CHANNELS: ceil_div(tile.chunks, tile.GROUP.value * tile.CHUNKS.value),
    }
    repeating = Axes(sum(axis for axis, count in blocks.items() if count > 1))
    blocks |= {Axes.NONE: 1, Axes.BOTH: blocks[Axes.HEADS] * blocks[Axes.CHANNELS]}
    groups: dict[Axes, list[int]] = {}
    for at, output in enumerate(program.outputs):
        groups.setdefault(program.steps[output.step].axes & repeating, []).append(at)
    sweeps = []
    for spread, chosen in groups.items():
        outputs = tuple(program.outputs[at] for at in chosen)
        variant = Variant(program.steps, outputs, repeating, spread, has_rows, num_tensors, num_columns, num_numbers)
        sweeps.append(_Sweep(kernel_of(variant), chosen, tiling._replace(blocks=blocks[spread])))
    return sweeps
