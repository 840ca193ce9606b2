"""Cuts an expression into stages, each one kernel, and lowers those to programs.

A value is *stored* if it is a result or the source of a gather. It is *cut* if it is stored and never computed again:
a reduction, what no kernel computes, what fits no one grid with its neighbours, and a narrow value that took a sum over
a wide one. All else is computed wherever it is used. What comes from products of matrices takes a stage of its own
kind, a *sweep*, whose blocks are planned in turn.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, cast

from pyg_ext.fusion.expression.functions import DERIVATIVES
from pyg_ext.fusion.expression.rewrites import WIDE
from pyg_ext.fusion.expression.values import PRODUCTS, Value, walk
from pyg_ext.fusion.plan.networks import Networks, operands_of
from pyg_ext.kernels.program import REDUCERS, Axes, Output, Place, Program, Step

UNGENERATED = ("join", "take", "put", "known", *PRODUCTS)  # each is one call of torch, or of a hand-written kernel
_FOLDS = ("fold_inner", "fold_outer")


class Density(IntEnum):
    """How an index may be summed by, in a pass that walks the edges in another order."""

    SPARSE = 0  # not at all: each thread's own array would cost more than another pass
    NARROW = 1  # for values that are not wide
    DENSE = 2
    TABLE = 3  # it has so few rows that a walk by them is the last choice


class IndexSlot(NamedTuple):
    """An index, as a plan knows it. There, a length is 1, or stands for one of the call's lengths."""

    number: int
    length: int
    num_rows: int
    density: Density
    skips_edges: bool = False  # whether some edge ids are left out, so that every pass must walk by its rows
    shrinks: bool = True  # whether it has more edges than rows

    def may_scatter(self, value: Value) -> bool:
        return value.op == "sum" and self.density >= (Density.NARROW if value.width < WIDE else Density.DENSE)


class Stage(NamedTuple):
    program: Program | None  # None for a sweep, and for one of `UNGENERATED`
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    length: int
    walk: IndexSlot | None = None
    columns: tuple[IndexSlot, ...] = ()
    is_sweep: bool = False


class _Fit(NamedTuple):
    """The grid that a value needs, and its axes there."""

    heads: int
    channels: int
    axes: Axes


class Layout:
    """Which values under `roots` are stored and cut, and the grids of the others. `in_block`, a product is stored."""

    def __init__(self, roots: Sequence[Value], in_block: bool = False) -> None:
        self.cut: set[Value] = set()
        self.fits: dict[Value, _Fit | None] = {}
        self._folded: set[Value] = set()
        self.swept = {} if in_block else Networks(roots).ends
        values = walk(roots, (), lambda value: self.swept.get(value, operands_of(value)))
        shared = _shared(values, is_final=not any(root.requires_grad for root in roots))
        self.walks = {
            each.length: each for value in values if isinstance(each := value.detail, IndexSlot) and each.skips_edges
        }
        stored = set(roots)
        for value in values:
            if value in self.swept:
                stored.update(self.swept[value])
                self.cut.add(value)
                continue
            if value.op == "gather" or value.op in UNGENERATED:
                stored.update(operands_of(value))
            self.fits[value] = self._fit(value)
            is_shared_fold = value in self._folded and value in shared and value.width < WIDE
            if value.op in ("input", *UNGENERATED) or value.is_reduction or is_shared_fold:
                self.cut.add(value)
        self.stored = [value for value in values if (value in stored or value in self.cut) and value.op != "input"]

    def _fit(self, value: Value) -> _Fit | None:
        op, args = value.op, operands_of(value)
        if not args or op in ("gather", *UNGENERATED):
            return None
        first, count = args[0], max(value.width // args[0].width, args[0].width // value.width)
        if first in self._folded and (op in ("spread", "repeat") or (op in REDUCERS and op != "sum")):
            self.cut.add(first)
        if not value.is_reduction and (
            op in _FOLDS or any(arg in self._folded and arg not in self.cut for arg in args)
        ):
            self._folded.add(value)
        if op == "fold_inner" and value.width == 1:
            return (self.inline_fit(first) or _Fit(1, first.width, Axes.BOTH))._replace(axes=Axes.NONE)
        if op == "spread" and first.width == 1:
            return None
        if op in ("spread", "repeat", *_FOLDS):
            narrow = min(value.width, first.width)
            part = (
                _Fit(narrow, count, Axes.HEADS)
                if op in ("spread", "fold_inner")
                else _Fit(count, narrow, Axes.CHANNELS)
            )
            needed, fit = (part._replace(axes=Axes.BOTH), part)[:: 1 if op in _FOLDS else -1]
        else:
            needed = fit = next(filter(None, map(self.inline_fit, args)), None)  # type: ignore[assignment]
        self.cut.update(arg for arg in args if self.inline_fit(arg) not in (None, needed))
        return fit

    def inline_fit(self, value: Value) -> _Fit | None:
        return None if value in self.cut else self.fits[value]

    def reads(self, value: Value) -> set[Value]:
        """The tensors that computing `value` reads."""
        if value in self.swept:
            return set(self.swept[value])
        found, seen, stack = set[Value](), set[Value](), [value]
        while stack:
            part = stack.pop()
            if part.op == "gather" or part.op in UNGENERATED:
                found.update(operands_of(part))
                continue
            for arg in operands_of(part):
                if arg in self.cut:
                    found.add(arg)
                elif arg not in seen:
                    seen.add(arg)
                    stack.append(arg)
        return found


def _shared(values: Sequence[Value], is_final: bool) -> set[Value]:
    """The values that several passes may use.

    Without a backward to keep them for, those are left out whose users all end in sums that one pass can make.
    """
    uses = Counter(arg for value in values for arg in set(value.args))
    ends: defaultdict[Value, set[Value]] = defaultdict(set)
    for value in reversed(values):
        for arg in value.args:
            ends[arg] |= ends[value] if value.op in DERIVATIVES or value.op == "wins" else {value}

    def take_one_pass(users: set[Value]) -> bool:
        indices = [(cast(IndexSlot, user.detail), user) for user in users if user.op == "sum"]
        return len(indices) == len(users) and len({index for index, user in indices if not index.may_scatter(user)}) < 2

    return {value for value in values if uses[value] > 1 and not (is_final and take_one_pass(ends[value]))}


@dataclass
class _Pass:
    heads: int
    channels: int
    length: int
    walk: IndexSlot | None
    values: dict[Value, Axes] = field(default_factory=dict)
    reads: set[Value] = field(default_factory=set)

    def axes_for(self, width: int, fit: _Fit | None) -> Axes | None:
        if fit is not None:
            return fit.axes if fit[:2] == (self.heads, self.channels) else None
        by_width = {self.channels: Axes.CHANNELS, self.heads: Axes.HEADS, self.heads * self.channels: Axes.BOTH}
        return Axes.NONE if width == 1 else by_width.get(width)


def plan_stages(layout: Layout) -> list[Stage]:
    """A value waits as long as it may, so that more can share its pass. A sweep costs most, so it waits longest."""
    waiting = {value: layout.reads(value) for value in layout.stored}
    stages = []
    while waiting:
        ready = {value: reads for value, reads in waiting.items() if reads.isdisjoint(waiting)}
        urgent = set(ready).intersection(set().union(*waiting.values())) or set(ready)
        swept, others = [value for value in ready if value in layout.swept], ready.keys() - layout.swept.keys()
        calls = [value for value in ready if value in others and value.op in UNGENERATED]
        found = [Stage(None, tuple(operands_of(value)), (value,), value.length) for value in calls]
        passes = _share_passes({value: ready[value] for value in ready if value in others.difference(calls)}, layout)
        found += [_Lowering(each, layout).stage() for each in passes if not urgent.isdisjoint(each.values)]
        stages += (found := found or [_sweep(swept, urgent, layout)])
        for value in (value for stage in found for value in stage.writes):
            del waiting[value]
    return stages


def _sweep(ready: Sequence[Value], urgent: set[Value], layout: Layout) -> Stage:
    lengths = {value: value.args[0].length if value.is_reduction else value.length for value in ready}
    length = next(lengths[value] for value in ready if value in urgent)
    writes = tuple(value for value in ready if lengths[value] == length)
    reads = dict.fromkeys(read for value in writes for read in layout.swept[value])
    return Stage(None, tuple(reads), writes, length, is_sweep=True)


def _share_passes(ready: dict[Value, set[Value]], layout: Layout) -> list[_Pass]:
    def index_of(value: Value) -> IndexSlot | None:
        return cast(IndexSlot, value.detail) if value.op in REDUCERS else None

    def priority(value: Value) -> tuple[int, ...]:
        """Those that set the order of the edges come first, and then those that set the grid."""
        index = index_of(value)
        if index is None:
            return len(Density), 0, 0, layout.fits[value] is None, -value.width
        freedom = index.density if index.may_scatter(value) else Density.SPARSE
        return freedom, -widths[index], index.number, layout.fits[value] is None, -value.width

    widths: Counter[IndexSlot | None] = Counter()
    for value in ready:
        widths[index_of(value)] += value.width
    passes: list[_Pass] = []
    for value in sorted(ready, key=priority):
        index, fit = index_of(value), layout.fits[value]
        length = index.length if index else value.args[0].length if value.op == "total" else value.length
        may_ride = index is None or index.may_scatter(value)
        hosts = [each for each in passes if index and each.walk == index]
        hosts += [each for each in passes if may_ride and each.length == length and each.reads & ready[value]]
        host = next((each for each in hosts if each.axes_for(value.width, fit) is not None), None)
        if host is None:
            host = _Pass(*(fit[:2] if fit else (1, value.width)), length, index or layout.walks.get(length))
            passes.append(host)
        host.values[value] = cast(Axes, host.axes_for(value.width, fit))
        host.reads |= ready[value]
    return passes


class _Lowering:
    def __init__(self, source: _Pass, layout: Layout) -> None:
        self.source, self.layout = source, layout
        self.steps: dict[Step, int] = {}
        self.tensors: dict[Value, int] = {}
        self.columns: dict[IndexSlot, int] = {}
        self.done: dict[tuple[Value, Axes], int] = {}

    def stage(self) -> Stage:
        outputs = tuple(self._output(value, axes) for value, axes in self.source.values.items())
        program = Program(tuple(self.steps), outputs, self.source.heads, self.source.channels)
        length, walk = self.source.length, self.source.walk
        return Stage(program, tuple(self.tensors), tuple(self.source.values), length, walk, tuple(self.columns))

    def _output(self, value: Value, axes: Axes) -> Output:
        if not value.is_reduction:
            return Output(self._compute(value, axes), Place.EDGE)
        step, *empty = (self._use(arg, axes) for arg in value.args)
        if value.op == "total":
            return Output(step, Place.SHARED, "sum")
        return Output(step, self._place(value), value.op, *empty)

    def _place(self, value: Value) -> int:
        index = cast(IndexSlot, value.detail)
        return Place.ROW if index == self.source.walk else self.columns.setdefault(index, len(self.columns))

    def _add(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def _load(self, op: str, tensor: Value, axes: Axes, place: int, column: tuple[int, int] = (0, 1)) -> int:
        return self._add(Step(op, axes, (), self.tensors.setdefault(tensor, len(self.tensors)), place, column=column))

    def _use(self, value: Value, axes: Axes) -> int:
        if value in self.layout.cut:
            return self._load("load", value, axes, Place.SHARED if value.length == 1 else Place.EDGE)
        if (value, axes) not in self.done:
            self.done[value, axes] = self._compute(value, axes)
        return self.done[value, axes]

    def _compute(self, value: Value, axes: Axes) -> int:
        op, args = value.op, value.args
        if op == "input":
            return self._use(value, axes)
        if op == "number":
            return self._add(Step("constant", axes, constant=cast(float, value.detail)))
        if op == "variable":
            return self._add(Step("number", axes, source=cast(int, value.detail)))
        if op == "gather":
            return self._load("load", args[0], axes, self._place(value))
        if op in ("noise", "column"):
            column = (value.columns[0], args[0].width) if op == "column" else (0, 1)
            return self._load(op, args[0], axes, Place.EDGE, column)
        if op in ("copy", "tap"):
            return self._use(args[0], axes)
        if op in ("spread", "repeat"):
            given = Axes.NONE if args[0].width == 1 else Axes.HEADS if op == "spread" else Axes.CHANNELS
            return self._add(Step("broadcast", axes, (self._use(args[0], given),)))
        if op in _FOLDS:
            return self._add(Step("fold", axes, (self._use(args[0], self._folded_axes(value)),)))
        return self._add(Step("eq" if op == "wins" else op, axes, tuple(self._use(arg, axes) for arg in args)))

    def _folded_axes(self, value: Value) -> Axes:
        fit = self.layout.inline_fit(value.args[0])
        return fit.axes if fit else cast(Axes, self.source.axes_for(value.args[0].width, None))
