"""Emits the steps of a `Program` as lines of Triton. They hold only numbers, and names that are chosen here."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pyg_ext.kernels.cuda.generated.functions import FUNCTIONS
from pyg_ext.kernels.program import Axes, Place, Step

BLOCK_COUNTS = {
    Axes.HEADS: "tl.cdiv(tile.heads, tile.HEADS)",
    Axes.CHANNELS: "tl.cdiv(tile.chunks, tile.GROUP * tile.CHUNKS)",
}
_LANES = {
    Axes.NONE: "single_lanes(tile, 1, 0)",
    Axes.HEADS: "head_lanes(tile, {0})",
    Axes.CHANNELS: "column_lanes(tile, {1})",
    Axes.BOTH: "grid_lanes(tile, {0}, {1})",
}


class Scope(NamedTuple):
    """A block of code, and the variables that it can see."""

    lines: list[str]
    rows: Mapping[int, str]  # by place: the variables of the row, and of whether there is one
    blocks: Mapping[Axes, str]  # which heads, and which channels
    values: dict[int, str]  # by step
    lanes: dict[Axes, str]

    def inner(self, rows: Mapping[int, str]) -> "Scope":
        return Scope([], {**self.rows, **rows}, self.blocks, dict(self.values), dict(self.lanes))


def literal(number: float) -> str:
    return f"tl.full((), float('{float(number)}'), dtype)"


class Emitter:
    """`repeating` holds the axes that are too long for one tile, and so come in blocks."""

    def __init__(self, steps: Sequence[Step], repeating: Axes) -> None:
        self.steps, self.repeating = steps, repeating
        self._numbers = itertools.count()

    def assign(self, source: str, at: Scope) -> str:
        """No name is used twice: to Triton, a variable that a loop sets again must keep its shape."""
        name = f"v{next(self._numbers)}"
        at.lines.append(f"{name} = {source}")
        return name

    def lanes(self, axes: Axes, at: Scope) -> str:
        if axes not in at.lanes:
            at.lanes[axes] = self.assign(_LANES[axes].format(*(at.blocks.get(axis, 0) for axis in BLOCK_COUNTS)), at)
        return at.lanes[axes]

    def hoist(self, needed: Iterable[int], at: Scope) -> None:
        """Emits what some steps need that no inner loop changes."""
        used, fixed = set(needed), set[int]()
        for number in reversed(range(len(self.steps))):
            used.update(self.steps[number].args if number in used else ())
        for number in sorted(used):
            step = self.steps[number]
            if any(step.axes & self.repeating & axis and axis not in at.blocks for axis in BLOCK_COUNTS):
                continue
            is_read = step.op in ("load", "column", "noise")
            if is_read:
                self.lanes(step.axes, at)
            if (not is_read or step.place == Place.SHARED or step.place in at.rows) and fixed.issuperset(step.args):
                fixed.add(number)
                self.value(number, at)

    def value(self, number: int, at: Scope) -> str:
        if number not in at.values:
            at.values[number] = self.assign(self._source(self.steps[number], at), at)
        return at.values[number]

    def _source(self, step: Step, at: Scope) -> str:
        if step.op == "constant":
            return literal(step.constant)
        if step.op == "number":
            return f"tl.full((), number{step.source}, dtype)"
        if step.op == "noise":
            return f"noise(tensor{step.source}, edge, {self.lanes(step.axes, at)}[1]).to(dtype)"
        if step.op in ("load", "column"):
            column, width = step.column
            lanes = self.lanes(step.axes, at) if step.op == "load" else f"single_lanes(tile, {width}, {column})"
            if step.place == Place.SHARED:
                return f"read_vector(tensor{step.source}, {lanes}, dtype)"
            return f"read(tensor{step.source}, {at.rows[step.place]}, {lanes}, dtype)"
        if step.op == "fold":
            return self._fold(step, at)
        args = [self.value(arg, at) for arg in step.args]
        return args[0] if step.op == "broadcast" else FUNCTIONS[step.op].format(*args)

    def _fold(self, step: Step, at: Scope) -> str:
        axes = self.steps[step.args[0]].axes
        folded = axes & ~step.axes
        total = self.assign(f"zeros_for_lanes(tile, {self.lanes(axes, at)}, dtype)", at)
        for block in self._each_block(folded & self.repeating, at):
            term, lanes = self.value(step.args[0], block), self.lanes(axes, block)
            block.lines.append(f"{total} += tl.where({lanes}[2], {term}, 0.0)")  # past the end, lanes hold anything
        total = f"sum_channels({total}, tile)" if folded & Axes.CHANNELS else total
        return f"sum_heads({total}, tile)" if folded & Axes.HEADS else total

    def _each_block(self, axes: Axes, at: Scope) -> Iterator[Scope]:
        """Yields once: the body of the loops along `axes`."""
        if not axes:
            yield at
            return
        axis, name = Axes.HEADS if axes & Axes.HEADS else Axes.CHANNELS, f"block{next(self._numbers)}"
        values = {number: value for number, value in at.values.items() if not self.steps[number].axes & axis}
        lanes = {along: lanes for along, lanes in at.lanes.items() if not along & axis}
        body = Scope([], at.rows, {**at.blocks, axis: name}, values, lanes)
        yield from self._each_block(axes & ~axis, body)
        at.lines.extend([f"for {name} in range({BLOCK_COUNTS[axis]}):", *(f"    {line}" for line in body.lines)])
