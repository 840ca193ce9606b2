"""Runs a `Program`: allocates its results, launches its generated kernel, and merges what the threads leave."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.internals import address_of
from pyg_ext.kernels.cpu.generated.schedule import BLOCK, Schedule, Variant, Walk
from pyg_ext.kernels.cpu.language.frame import HEADER_FORMAT
from pyg_ext.kernels.cpu.language.jit import compile_emitted
from pyg_ext.kernels.cpu.language.layout import HAS_AVX512, POINTERS, tiling
from pyg_ext.kernels.cpu.language.memory import empty, zeros
from pyg_ext.kernels.cpu.language.rows import Plan, plan_rows
from pyg_ext.kernels.cpu.language.threads import count_parts, run_parts
from pyg_ext.kernels.program import REDUCERS, Axes, Launch, Operands, Output, Place, Program, Step

_TILE_BYTES = 256 if HAS_AVX512 else 128  # four registers, since a body has several values alive at once
_FEW_STEPS = 10  # a body with no more wide ones takes tiles of twice the size
_CACHED_BYTES = 1 << 20  # up to this size a tensor stays in the cache, where a prefetch only takes a load's place
_EDGES_PER_PRIVATE_ROW = 16
_MAX_PARTIAL_TOTALS = 64  # of each thread; they keep the rounding of a sum over all edges small
_DTYPE = operator.attrgetter("dtype")
_EDGE, _ROW, _SHARED = map(int, (Place.EDGE, Place.ROW, Place.SHARED))


class _Kernel(NamedTuple):
    entry: Callable[[bytes], None]
    pack: Callable[..., bytes]
    outputs: list[tuple[int, int]]  # the place and the width of each
    dtypes: list[torch.dtype]  # of the tensors


def scatters(num_edges: int, num_rows: int) -> bool:
    return torch.get_num_threads() * num_rows * _EDGES_PER_PRIVATE_ROW <= num_edges


def finishes(program: Program, rows: Csr) -> bool:
    return not plan_rows(rows, program.heads * program.channels).cuts


def segment_sums(rows: Csr, x: Tensor) -> Tensor:
    operands = Operands([x.contiguous()], (), rows, (), x.size(0), [rows.num_rows])
    return run_program(_summing(x.size(1)), operands, x)[0]


@functools.lru_cache(maxsize=64)
def _summing(width: int) -> Program:
    return Program((Step("load", Axes.BOTH),), (Output(0, Place.ROW, "sum"),), 1, width)


def run_program(program: Program, operands: Operands, like: Tensor) -> list[Tensor]:
    return bind_program(program, operands, like)(operands.tensors, operands.numbers)


def bind_program(program: Program, operands: Operands, like: Tensor) -> Launch:
    tensors, numbers, rows, columns, num_edges, lengths = operands
    dtype, width = like.dtype, program.heads * program.channels
    if rows is None:
        plan, edge_bits, num_entries = None, None, num_edges
        parts, num_rows, fields = count_parts(num_edges * max(width, 8)), -(-num_edges // BLOCK), [0, 0, 0]
    else:
        plan = plan_rows(rows, width)
        edge_bits, num_entries = plan.edge_bits, rows.num_entries
        parts, num_rows, fields = plan.rows.parts, plan.rows.num_rows, list(plan.addresses)
    key = dtype, edge_bits, tuple([tensor.nbytes > _CACHED_BYTES for tensor in tensors]), len(columns), len(numbers)
    kernel = cast(_Kernel | None, program.compiled.get(key))
    if kernel is None:
        kernel = program.compiled[key] = _compile(program, *key)

    totals = 1 if num_entries <= BLOCK * _MAX_PARTIAL_TOTALS else _MAX_PARTIAL_TOTALS
    fields += parts, num_rows, num_entries, totals, program.heads, program.channels
    (entry, pack, outputs, dtypes), is_whole = kernel, not (plan and plan.cuts)
    shapes: list[tuple[Callable[..., Tensor], tuple[int, ...]]] = []
    for (place, size), length in zip(outputs, lengths, strict=True):
        if place == _EDGE:
            shapes.append((empty if num_entries == length else zeros, (length, size)))
        elif place == _ROW:
            shapes.append((empty, (length if is_whole else length + parts, size)))
        else:
            copies = parts * totals if place == _SHARED else parts
            shapes.append((empty, (length, size) if copies == 1 else (copies, length, size)))

    def launch(tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        addresses = list(map(address_of, tensors))
        if 0 in addresses or list(map(_DTYPE, tensors)) != dtypes:  # this says what is wrong
            addresses = [POINTERS[wanted].address(x) for x, wanted in zip(tensors, dtypes, strict=True)]
        results = [allocate(dtype, *shape) for allocate, shape in shapes]
        arrays = map(Tensor.data_ptr, (*columns, *results))
        run_parts(entry, pack, [*fields, *addresses, *arrays, *lengths, *numbers], parts)
        return results if is_whole and parts * totals == 1 else _merged(program.outputs, results, plan)

    return launch


def _merged(outputs: Sequence[Output], results: list[Tensor], plan: Plan | None) -> list[Tensor]:
    for at, (output, result) in enumerate(zip(outputs, results, strict=True)):
        if result.dim() == 3:
            results[at] = torch.sum(result, 0, out=empty(result.dtype, *result.shape[1:]))
        elif plan and plan.cuts and output.place == _ROW:
            combine = getattr(torch, REDUCERS[str(output.reducer)].combine)
            for row, pieces in plan.cuts.items():
                result[row] = functools.reduce(combine, (result[piece.slot] for piece in pieces))
            results[at] = plan.trimmed(result)
    return results


def _compile(
    program: Program, dtype: torch.dtype, edge_bits: int | None, far: tuple[bool, ...], columns: int, numbers: int
) -> _Kernel:
    steps, outputs = program.steps, program.outputs
    wide = sum(step.axes == Axes.BOTH and step.op not in ("broadcast", "constant", "number") for step in steps)
    size = _TILE_BYTES * (2 if wide <= _FEW_STEPS else 1)
    tile = tiling(dtype, program.heads, program.channels, tile_bytes=size).full.kind
    variant = Variant(steps, outputs, tile, edge_bits, far, columns, numbers)
    integers = len(Walk._fields) + len(far) + columns + 2 * len(outputs)
    entry = compile_emitted(variant, functools.partial(Schedule, variant))
    seeds = {step.source for step in steps if step.op == "noise"}
    return _Kernel(
        entry,
        struct.Struct(f"{HEADER_FORMAT}{integers}q{numbers}d").pack,
        [(int(output.place), program.width(output.step)) for output in outputs],
        [torch.int64 if at in seeds else dtype for at in range(len(far))],
    )
