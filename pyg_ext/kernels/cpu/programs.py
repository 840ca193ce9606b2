"""Runs a `Program`: allocates its results, launches its generated kernel, and merges what the threads leave."""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext.internals import address_of
from pyg_ext.kernels.cpu.frame import HEADER_FORMAT
from pyg_ext.kernels.cpu.jit import compile_emitted
from pyg_ext.kernels.cpu.layout import HAS_AVX512, tiling
from pyg_ext.kernels.cpu.memory import empty, zeros
from pyg_ext.kernels.cpu.rows import Plan, plan_rows
from pyg_ext.kernels.cpu.schedule import BLOCK, Schedule, Variant, Walk
from pyg_ext.kernels.cpu.threads import count_parts, run_parts
from pyg_ext.kernels.program import REDUCERS, Operands, Output, Place, Program

_TILE_BYTES = 256 if HAS_AVX512 else 128  # four registers, since a body has several values alive at once
_CACHED_BYTES = 1 << 20  # up to this size a tensor stays in the cache, where a prefetch only takes a load's place
_EDGES_PER_PRIVATE_ROW = 8


class _Kernel(NamedTuple):
    entry: Callable[[bytes], None]
    pack: Callable[..., bytes]
    widths: list[int]  # of the outputs


def scatters(num_edges: int, num_rows: int) -> bool:
    return torch.get_num_threads() * num_rows * _EDGES_PER_PRIVATE_ROW <= num_edges


def run_program(program: Program, operands: Operands, like: Tensor) -> list[Tensor]:
    tensors, numbers, rows, columns, num_edges, lengths = operands
    dtype, width, plan = like.dtype, program.heads * program.channels, None
    if rows is None:
        parts, num_rows = count_parts(num_edges * max(width, 8)), -(-num_edges // BLOCK)
        walk, edge_bits = [0, 0, 0, parts, num_rows, num_edges], 0
    else:
        plan = plan_rows(rows, width)
        parts, num_rows, edge, bounds = plan.rows.parts, rows.num_rows, rows.edge, plan.rows.bounds[1]
        addresses = [0 if array is None else array.data_ptr() for array in (rows.ptr, edge, bounds)]
        walk, edge_bits = [*addresses, parts, num_rows, rows.num_entries], 0 if edge is None else 8 * edge.itemsize
    key = dtype, rows is not None, edge_bits, any(tensor.nbytes > _CACHED_BYTES for tensor in tensors), len(numbers)
    kernel = cast(_Kernel | None, program.compiled.get(key))
    if kernel is None:
        kernel = program.compiled[key] = _compile(program, len(tensors), len(columns), *key)

    results = []
    for output, length, size in zip(program.outputs, lengths, kernel.widths, strict=True):
        if output.place == Place.EDGE:
            results.append((empty if rows is None or rows.num_entries == length else zeros)(dtype, length, size))
        elif output.place == Place.SHARED:
            results.append(zeros(dtype, num_rows // BLOCK + parts, 1, size))
        else:
            results.append(plan.result(dtype, size) if plan and output.place < 0 else zeros(dtype, parts, length, size))
    arrays = [*map(address_of, tensors), *[array.data_ptr() for array in (*columns, *results)]]
    run_parts(kernel.entry, kernel.pack, [*walk, program.heads, program.channels, *arrays, *lengths, *numbers], parts)
    return [_merged(output, result, plan) for output, result in zip(program.outputs, results, strict=True)]


def _merged(output: Output, result: Tensor, plan: Plan | None) -> Tensor:
    if result.dim() == 3:
        return torch.sum(result, 0, out=empty(result.dtype, *result.shape[1:]))
    if plan is None or output.reducer is None:
        return result
    for row, pieces in plan.cuts.items():
        combine = getattr(torch, REDUCERS[output.reducer].combine)
        result[row] = functools.reduce(combine, (result[piece.slot] for piece in pieces))
    return plan.trimmed(result)


def _compile(
    program: Program,
    num_tensors: int,
    num_columns: int,
    dtype: torch.dtype,
    has_rows: bool,
    edge_bits: int,
    prefetches: bool,
    num_numbers: int,
) -> _Kernel:
    steps, outputs = program.steps, program.outputs
    tile = tiling(dtype, program.heads, program.channels, tile_bytes=_TILE_BYTES).full.kind
    variant = Variant(steps, outputs, tile, has_rows, edge_bits, prefetches, num_tensors, num_columns, num_numbers)
    integers = len(Walk._fields) + num_tensors + num_columns + 2 * len(outputs)
    frame = struct.Struct(f"{HEADER_FORMAT}{integers}q{num_numbers}d")
    entry = compile_emitted(variant, functools.partial(Schedule, variant))
    return _Kernel(entry, frame.pack, [program.width(output.step) for output in outputs])
