"""Draws edges from some rows of a CSR.

The CSR may be a file larger than memory, so it is never scanned: each offset is checked when it is read, and the caller
checks the neighbours that come back. A row's draws are a hash of the seed and its position, whichever thread has it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.layout import pointer
from pyg_ext.kernels.cpu.language.memory import empty
from pyg_ext.kernels.cpu.language.rows import Implicit, Indexed, share
from pyg_ext.kernels.cpu.language.threads import count_parts

ALL = -1
_EDGE_COST = 16  # in floats
_FREE = -1
# SplitMix64's constants.
_STEP, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Drawn(NamedTuple):
    """Edges, in the order of their rows."""

    position: Tensor  # of each edge's row, among the rows that were asked for
    neighbor: Tensor
    edge: Tensor


class _Spans(NamedTuple):
    """For each row that is asked for, where its entries are and where its draws go."""

    start: Any
    degree: Any
    offset: Any  # one longer than the others
    length: int


class _Draw(NamedTuple):
    seed: int
    replace: bool
    picked: Any  # gets the entries
    scratch: Any
    slots: int  # of scratch, for each part: a power of two, at least twice the fan-out


def draw_edges(
    csr: Csr, rows: Tensor, fanout: int = ALL, replace: bool = False, weight: Tensor | None = None, seed: int = 0
) -> Drawn:
    """`fanout` edges of each of `rows`, which must be in range. `weight` has one number for each entry of `csr`."""
    assert csr.neighbor is not None
    start, degree, offset = (empty(torch.int64, len(rows) + extra) for extra in (0, 0, 1))
    spans, summary = _Spans(pointer(start), pointer(degree), pointer(offset), len(rows)), empty(torch.int64, 3)
    fanout = fanout if replace else min(fanout, csr.num_entries)
    _measure(1, pointer(csr.ptr), csr.num_entries, pointer(rows), fanout, replace, spans, pointer(summary))
    total, widest, broken = summary.tolist()
    if broken >= 0:
        first, stop = csr.ptr[broken : broken + 2].tolist()
        raise ValueError(
            f"'ptr' gives node {broken} the entries from {first} to {stop}, but there are {csr.num_entries} edges: "
            "it must never fall, and stay between 0 and that number"
        )

    drawn = Drawn(*(empty(torch.int64, total) for _ in Drawn._fields))
    parts, replace = count_parts(_EDGE_COST * total), replace and fanout != ALL
    slots = 1 << (2 * fanout).bit_length() if not replace and 0 < fanout < widest else 1
    scratch = empty(torch.int64 if weight is None else torch.float64, parts * slots)
    draw = _Draw(seed, replace, pointer(drawn.edge), pointer(scratch), slots)
    if weight is None:
        _draw_uniform(parts, parts, spans, draw, pointer(drawn.position))
    else:
        _draw_weighted(parts, parts, spans, draw, pointer(drawn.position), pointer(weight))
    edge = Implicit() if csr.edge is None else Indexed(pointer(csr.edge))
    _look_up(parts, parts, pointer(csr.neighbor), edge, total, pointer(drawn.neighbor), pointer(drawn.edge))
    return drawn


@kernel
def _measure(
    part: int, ptr: Any, num_entries: int, rows: Any, fanout: int, replace: bool, spans: _Spans, summary: Any
) -> None:
    total, widest, broken = 0, 0, -1
    spans.offset[0] = 0
    for position in range(spans.length):
        start, stop = ptr[rows[position]], ptr[rows[position] + 1]
        if not 0 <= start <= stop <= num_entries:
            broken = rows[position]
        degree = stop - start
        total += degree if fanout == ALL else fanout * (degree > 0) if replace else min(degree, fanout)
        widest = max(widest, degree)
        spans.start[position], spans.degree[position], spans.offset[position + 1] = start, degree, total
    summary[0], summary[1], summary[2] = total, widest, broken


@kernel
def _look_up(part: int, parts: int, neighbor: Any, edge: Any, total: int, neighbors: Any, entries: Any) -> None:
    """A loop of its own, so that its cache misses overlap. Each entry makes way for its edge's id."""
    for at in share(part, parts, total):
        neighbors[at] = neighbor[entries[at]]
        entries[at] = edge.at(entries[at])


@kernel
def _draw_uniform(part: int, parts: int, spans: _Spans, draw: _Draw, positions: Any) -> None:
    for position in share(part, parts, spans.length):
        start, degree, first, count = _take_leading(spans, draw, positions, position)
        stream = _bits(draw.seed, position)
        if draw.replace:
            for turn in range(count):
                draw.picked[first + turn] = start + int(_uniform(stream, turn) * degree)
        elif 0 < count < degree:
            _draw_distinct(draw, part * draw.slots, stream, start, degree, first, count)


@kernel
def _draw_weighted(part: int, parts: int, spans: _Spans, draw: _Draw, positions: Any, weight: Any) -> None:
    for position in share(part, parts, spans.length):
        start, degree, first, count = _take_leading(spans, draw, positions, position)
        stream = _bits(draw.seed, position)
        if draw.replace:
            _walk_weights(draw, weight, stream, start, degree, first, count)
        elif 0 < count < degree:
            _race_weights(draw, part * draw.slots, weight, stream, start, degree, first, count)


@inline
def _take_leading(spans: _Spans, draw: _Draw, positions: Any, position: int) -> tuple[int, int, int, int]:
    """Picks a row's leading entries, which is the answer where all are wanted."""
    start, first = spans.start[position], spans.offset[position]
    count = spans.offset[position + 1] - first
    for turn in range(count):
        draw.picked[first + turn], positions[first + turn] = start + turn, position
    return start, spans.degree[position], first, count


@inline
def _draw_distinct(draw: _Draw, base: int, stream: Any, start: int, degree: int, first: int, count: int) -> None:
    """Floyd's algorithm, with the picks so far in a hash set: its cost does not depend on the degree."""
    for slot in range(draw.slots):
        draw.scratch[base + slot] = _FREE
    for turn in range(count):
        last = degree - count + turn
        pick = int(_uniform(stream, turn) * (last + 1))
        pick = last if draw.scratch[_slot_of(draw, base, pick)] == pick else pick
        draw.scratch[_slot_of(draw, base, pick)] = pick
        draw.picked[first + turn] = start + pick


@inline
def _slot_of(draw: _Draw, base: int, pick: int) -> int:
    slot = pick & (draw.slots - 1)
    while (draw.scratch[base + slot] != _FREE) & (draw.scratch[base + slot] != pick):
        slot = (slot + 1) & (draw.slots - 1)
    return base + slot


@inline
def _walk_weights(draw: _Draw, weight: Any, stream: Any, start: int, degree: int, first: int, count: int) -> None:
    """With replacement: points come in rising order, so one walk along the running sum places them all."""
    total, last = 0.0, start + degree - 1
    for entry in range(start, start + degree):
        total += weight[entry]
        last = entry if weight[entry] > 0 else last
    entry, passed, above = start, 0.0, 1.0
    for turn in range(count):
        above *= _uniform(stream, turn) ** (1 / (count - turn))
        while entry < last and passed + weight[entry] <= (1 - above) * total:
            entry, passed = entry + 1, passed + weight[entry]
        draw.picked[first + turn] = entry if total > 0 else start + min(int(above * degree), degree - 1)


@inline
def _race_weights(
    draw: _Draw, base: int, weight: Any, stream: Any, start: int, degree: int, first: int, count: int
) -> None:
    """Without replacement: the entries with the greatest weight over an exponential draw, kept in a heap."""
    keys = draw.scratch
    for slot in range(count):
        keys[base + slot] = -math.inf
    for entry in range(start, start + degree):
        wait = -math.log(1 - _uniform(stream, entry))
        key = weight[entry] / wait if weight[entry] > 0 else -wait  # weightless edges come last, in any order
        if key > keys[base]:
            slot, child = 0, 1
            while child < count:
                child += child + 1 < count and keys[base + child + 1] < keys[base + child]
                if key <= keys[base + child]:
                    break
                keys[base + slot], draw.picked[first + slot] = keys[base + child], draw.picked[first + child]
                slot, child = child, 2 * child + 1
            keys[base + slot], draw.picked[first + slot] = key, entry


@inline
def _bits(stream: Any, counter: int) -> Any:
    bits = np.uint64(stream) + np.uint64(counter) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inline
def _uniform(stream: Any, counter: int) -> float:
    """At least 0, and so far below 1 that its product with a count rounds to less than that count."""
    return float(np.int64(_bits(stream, counter) >> np.uint64(11))) * 2.0**-53
