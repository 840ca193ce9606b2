"""Reductions and gathers that take the elements in their own order, so the index is neither sorted nor remembered.

The data is `[planes, length, width]`, and `ids` is `[length]`, or that for each plane. Unlike the other kernels, these
check each id as they meet it. Where threads share a plane, each has a table of its own, and those merge in order.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_ext.kernels.cpu.language.jit import inline, kernel, record
from pyg_ext.kernels.cpu.language.layout import Layout, flat, pointer, tiling
from pyg_ext.kernels.cpu.language.memory import empty
from pyg_ext.kernels.cpu.language.rows import share
from pyg_ext.kernels.cpu.language.threads import count_parts
from pyg_ext.kernels.cpu.language.tiles import prefetch

_LINE = 16  # floats in a cache line
_LEAD = 24  # how many elements ahead a row is fetched
_ELEMENTS_PER_TABLE_ROW = 2  # with fewer, filling and merging a table costs more than its thread saves


class Sizes(NamedTuple):
    planes: int
    length: int
    rows: int  # that the ids name
    width: int


@record
class _Job(NamedTuple):
    ids: Any
    failed: Any
    stride: int  # from one plane's ids to the next
    parts: int
    chunks: int  # of each plane
    planes: int
    length: int
    rows: int
    width: int

    def units(self, part: int) -> range:
        return share(part, self.parts, self.chunks * self.planes)

    def span(self, unit: int) -> tuple[int, int, range]:
        """Where the unit's ids and values begin, and which elements it takes."""
        plane = unit % self.planes
        return plane * self.stride, plane * self.length, share(unit // self.planes, self.chunks, self.length)

    def refuses(self, row: int) -> bool:
        if np.uint64(row) < np.uint64(self.rows):
            return False
        self.failed[0] = 1
        return True

    def upcoming(self, first: int, at: int) -> int:
        return self.ids[first + min(at + _LEAD, self.length - 1)]


@record
class _Add(NamedTuple):
    start: float = 0.0

    def combine(self, a: Any, b: Any) -> Any:
        return a + b


@record
class _Multiply(NamedTuple):
    start: float = 1.0

    def combine(self, a: Any, b: Any) -> Any:
        return a * b


def _job(ids: Tensor, sizes: Sizes, has_tables: bool) -> _Job:
    planes, length, rows, width = sizes
    if ids.numel() not in (length, planes * length):
        raise RuntimeError(f"An index of {ids.numel()} values was given for {planes} × {length} elements")
    parts = count_parts(planes * length * width)
    chunks = -(-parts // planes)
    if has_tables:
        chunks = max(min(chunks, length // max(rows * _ELEMENTS_PER_TABLE_ROW, 1)), 1)
    stride, failed = 0 if ids.numel() == length else length, torch.zeros(1, dtype=torch.uint8, device="cpu")
    return _Job(pointer(ids), pointer(failed), stride, min(parts, chunks * planes), chunks, *sizes)


def _check(job: _Job) -> None:
    if job.failed[1].item():
        raise IndexError(f"An index names a row that is not among {job.rows}")


@functools.lru_cache(maxsize=256)
def _rows(dtype: torch.dtype, width: int) -> Layout:
    """Two variants serve every width."""
    if width == 1:
        return tiling(dtype, 1, 1).full
    return Layout(flat(torch.empty(0, dtype=dtype, device="cpu"), _LINE)[0].kind, (1, width))


def reduce_rows(x: Tensor, ids: Tensor, sizes: Sizes, shape: tuple[int, ...], multiplies: bool = False) -> Tensor:
    """The sums or products, in a tensor of `shape`."""
    job, rows = _job(ids, sizes, has_tables=True), _rows(x.dtype, sizes.width)
    tables = empty(x.dtype, *shape) if job.chunks == 1 else empty(x.dtype, job.chunks, *shape)
    _reduce(job.parts, job, _Multiply() if multiplies else _Add(), rows(x), rows(tables))
    _check(job)
    return tables if job.chunks == 1 else tables.prod(0) if multiplies else tables.sum(0)


def gather_rows(x: Tensor, ids: Tensor, sizes: Sizes, shape: tuple[int, ...]) -> Tensor:
    job, rows, out = _job(ids, sizes, has_tables=False), _rows(x.dtype, sizes.width), empty(x.dtype, *shape)
    _gather(job.parts, job, rows(x), rows(out))
    _check(job)
    return out


def first_extremes(
    x: Tensor, ids: Tensor, sizes: Sizes, shape: tuple[int, ...], sign: int, bound: float, fill: float
) -> tuple[Tensor, Tensor]:
    """The maxima (`sign` 1) or minima (-1) beyond `bound`, and their first positions; else `fill` and `length`."""
    job, count = _job(ids, sizes, has_tables=True), sizes.planes * sizes.rows * sizes.width
    values, positions = empty(x.dtype, *shape), empty(torch.int64, *shape)
    tables = values if job.chunks == 1 else empty(x.dtype, job.chunks * count)
    places = empty(torch.int32 if sizes.length < 2**31 else torch.int64, job.chunks * count)
    _compete(job.parts, job, pointer(x), sign, float(sign * bound), pointer(tables), pointer(places))
    _check(job)
    parts, arrays = count_parts(job.chunks * count), map(pointer, (tables, places, values, positions))
    _decide(parts, parts, job.chunks, count, sizes.length, sign, float(fill), *arrays)
    return values, positions


@kernel
def _reduce(part: int, job: _Job, reducer: Any, x: Any, tables: Any) -> None:
    """A run of one id stays in a register, where no value waits for the one before it to be stored."""
    for unit in job.units(part):
        (first, base, elements), table = job.span(unit), unit * job.rows
        for row in range(job.rows):
            for c in x.channels:
                tables[table + row, 0, c] = x.zeros + reducer.start
        at = elements.start
        while at < elements.stop:
            row, upcoming, end = job.ids[first + at], job.upcoming(first, at), at + 1
            if job.refuses(row):
                return
            for c in x.channels:
                prefetch(tables, (table + upcoming, 0, c))
                total, end = x[base + at, 0, c], at + 1
                while end < elements.stop and job.ids[first + end] == row:
                    total, end = reducer.combine(total, x[base + end, 0, c]), end + 1
                tables[table + row, 0, c] = reducer.combine(tables[table + row, 0, c], total)
            at = end


@kernel
def _gather(part: int, job: _Job, x: Any, out: Any) -> None:
    for unit in job.units(part):
        (first, base, elements), table = job.span(unit), unit % job.planes * job.rows
        for at in elements:
            row = job.ids[first + at]
            if job.refuses(row):
                return
            for c in x.channels:
                out[base + at, 0, c] = x[table + row, 0, c]


@inline
def _better(best: Any, place: int, value: Any, at: int) -> tuple[Any, int]:
    """Who wins can't be predicted, so nothing branches on it."""
    return value if value > best else best, place + (value > best) * (at - place)


@inline
def _challenge(tables: Any, places: Any, slot: int, value: Any, at: int) -> None:
    tables[slot], places[slot] = _better(tables[slot], places[slot], value, at)


@kernel
def _compete(part: int, job: _Job, x: Any, sign: int, start: float, tables: Any, places: Any) -> None:
    width, factor = job.width, np.float32(sign)
    for unit in job.units(part):
        (first, base, elements), table = job.span(unit), unit * job.rows * width
        for slot in range(table, table + job.rows * width):
            tables[slot], places[slot] = start, job.length
        at = elements.start
        while at < elements.stop:
            row, upcoming = job.ids[first + at], table + job.upcoming(first, at) * width
            if job.refuses(row):
                return
            if width == 1:
                prefetch(tables, upcoming)
                prefetch(places, upcoming)
                best, place = _better(tables[table + row], places[table + row], factor * x[base + at], at)
                at += 1
                while at < elements.stop and job.ids[first + at] == row:
                    best, place = _better(best, place, factor * x[base + at], at)
                    at += 1
                tables[table + row], places[table + row] = best, place
                continue
            for column in range(0, width, _LINE):
                prefetch(tables, upcoming + column)
                prefetch(places, upcoming + column)
            for column in range(width):
                _challenge(tables, places, table + row * width + column, factor * x[(base + at) * width + column], at)
            at += 1


@kernel
def _decide(
    part: int,
    parts: int,
    chunks: int,
    count: int,
    length: int,
    sign: int,
    fill: float,
    tables: Any,
    places: Any,
    values: Any,
    positions: Any,
) -> None:
    for chunk in range(1, chunks):
        for slot in share(part, parts, count):
            _challenge(tables, places, slot, tables[chunk * count + slot], places[chunk * count + slot])
    for slot in share(part, parts, count):
        place = positions[slot] = places[slot]
        values[slot] = sign * tables[slot] if place < length else fill
