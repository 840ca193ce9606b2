"""A plan: the stages of an expression, what they keep for backward, and the plans of its gradients.

Plans hold no tensors, indices or lengths. They are made once for each structure, so a warm call only runs one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from typing_extensions import Self

from pyg_ext.fusion.expression.derivatives import gradients
from pyg_ext.fusion.expression.rewrites import normalize_last, simplify
from pyg_ext.fusion.expression.values import Value, walk
from pyg_ext.fusion.plan.epilogues import with_epilogue
from pyg_ext.fusion.plan.stages import Layout, Stage, plan_stages
from pyg_ext.graph import Csr
from pyg_ext.kernels import eager
from pyg_ext.kernels.interface import Kernels
from pyg_ext.kernels.program import Operands, Program

Runner = Callable[[Program, Operands, Tensor], list[Tensor]]


class Order(Protocol):
    """An index, as a plan runs on it."""

    @property
    def rows(self) -> Csr: ...

    @property
    def kernels(self) -> Kernels: ...

    def in_order_of(self, walk: "Self | None") -> Tensor:
        """Its ids, in the order in which a pass over the rows of `walk` meets the edges."""


class Bindings(NamedTuple):
    """What a plan's symbols stand for in one call. Its gradients' plans share them."""

    lengths: Sequence[int]
    numbers: Sequence[float]
    indices: Sequence[Order]
    like: Tensor  # empty, with the device and the dtype that the work is done in
    generated: bool  # whether its kernels are. Backward can't ask: it runs later, and for a GPU on another thread


class _Launch(NamedTuple):
    stage: Stage
    reads: list[int]
    writes: list[int]
    frees: list[int]
    parts: tuple["_Launch", ...] = ()  # of a stage with an epilogue, for where rows are not finished in one go


def placeholder(position: object, length: int, width: int, trained: bool) -> Value:
    return Value("input", (), length, width, position, trained)


class Plan:
    """Maps tensors for `inputs` to those for `roots`, and then to the values that backward needs besides the inputs.

    Args:
        fresh: Whether each result must be a tensor of its own, as one that a user gets.
        recomputes: Whether backward reads only inputs. Such a plan need not run at all.
    """

    def __init__(self, roots: Sequence[Value], inputs: Sequence[Value], fresh: bool, recomputes: bool = False) -> None:
        self.inputs, self.num_roots = list(inputs), len(roots)
        roots = simplify(normalize_last(simplify(roots, {}, keeps_taps=True)), {}, keeps_taps=True)
        copies = [Value("copy", (root,), root.length, root.width) for root in roots]
        self._gradients: dict[object, Gradient] = {}
        self.saved: list[Value] = []
        if any(root.requires_grad for root in roots):
            stored = [] if recomputes else [value for value in Layout(copies).stored if value not in copies]
            self.saved = Gradient(self, roots, [*inputs, *stored], ()).saved
        self.hidden = [value for value in self.saved if value.op != "input"]
        self.outputs = [*roots, *self.hidden]
        self.saved_at = [
            [*inputs, *roots, *self.hidden].index(value, 0 if value.op == "input" else len(inputs) + len(roots))
            for value in self.saved
        ]

        def is_taken(at: int) -> bool:
            return roots[at] in self.hidden or (fresh and roots[at] in (*inputs, *roots[:at]))

        results = [*(copies[at] if is_taken(at) else root for at, root in enumerate(roots)), *self.hidden]
        stages = [] if recomputes else plan_stages(Layout(results))
        self._slots = {value: at for at, value in enumerate(inputs)}
        self._launches = self._schedule(stages, results)
        read = {*results, *(value for stage in stages for value in stage.reads)}
        self.read = [at for at, value in enumerate(inputs) if value in read]
        self.unread = [at for at, value in enumerate(inputs) if value not in self.saved]  # by backward
        self._results = [] if recomputes else [self._slots[value] for value in results]

    def _schedule(self, stages: Sequence[Stage], results: Sequence[Value]) -> list[_Launch]:
        def launch(stage: Stage, later: Sequence[Stage]) -> _Launch:
            needed = {*results, *(value for each in later for value in each.reads)}
            reads, writes = (
                [slots.setdefault(value, len(slots)) for value in part] for part in (stage.reads, stage.writes)
            )
            return _Launch(stage, reads, writes, [slots[value] for value in set(stage.reads) - needed])

        slots, waiting, launches = self._slots, list(stages), []
        while waiting:
            first = waiting.pop(0)
            needed = {*results, *(value for stage in waiting[1:] for value in stage.reads)}
            if waiting and (both := with_epilogue(first, waiting[0], needed)):
                parts = launch(first, waiting), launch(waiting.pop(0), waiting)
                launches.append(launch(both, waiting)._replace(parts=parts))
            else:
                launches.append(launch(first, waiting))
        return launches

    def run(self, bindings: Bindings, tensors: Sequence[Tensor], runner: Runner) -> list[Tensor]:
        """`tensors` are contiguous, with the inputs' shapes."""
        slots = dict(enumerate(tensors))
        for launch in self._launches:
            _run(launch, slots, bindings, runner)
        return [slots[at] for at in self._results]

    def gradient(self, given: tuple[bool, ...], kept: tuple[int, ...], afresh: bool = False) -> "Gradient":
        """For gradients of the outputs that are `given`. The taps whose inputs are at `kept` take theirs."""
        if (key := (given, kept, afresh)) not in self._gradients:
            outputs = [value for value, is_given in zip(self.outputs, given, strict=True) if is_given]
            self._gradients[key] = Gradient(self, outputs, self.saved, [self.inputs[at] for at in kept], afresh)
        return self._gradients[key]


class Gradient:
    """Maps what it reads of `known` and of the gradients of `outputs`, to the gradients of the inputs at `targets`."""

    def __init__(
        self, plan: Plan, outputs: Sequence[Value], known: Sequence[Value], kept: Sequence[Value], afresh: bool = False
    ) -> None:
        seeds = [placeholder(("gradient", at), value.length, value.width, False) for at, value in enumerate(outputs)]
        found = gradients(list(zip(outputs, seeds, strict=True)), kept, afresh)
        self.targets = [at for at, value in enumerate(plan.inputs) if value in found]
        available = [*known, *seeds]
        inputs = {value: placeholder(at, value.length, value.width, False) for at, value in enumerate(available)}
        self._roots = simplify([found[plan.inputs[at]] for at in self.targets], inputs, keeps_taps=False)
        used = set(walk(self._roots))
        self.reads = [at for at, value in enumerate(available) if inputs[value] in used]
        self.saved = [known[at] for at in self.reads if at < len(known)]
        self._inputs = [inputs[available[at]] for at in self.reads]
        self._plans: dict[tuple[bool, ...], Plan] = {}

    def plan(self, trained: tuple[bool, ...]) -> Plan:
        """`trained` says which of the tensors that it reads need a gradient in turn."""
        if trained not in self._plans:
            pairs = zip(self._inputs, trained, strict=True)
            inputs = {old: placeholder(old.detail, old.length, old.width, flag) for old, flag in pairs}
            self._plans[trained] = Plan(simplify(self._roots, inputs, keeps_taps=False), list(inputs.values()), False)
        return self._plans[trained]


def _run(launch: _Launch, slots: dict[int, Tensor], bindings: Bindings, runner: Runner) -> None:
    (program, _, values, length, order, others), reads, writes, frees, parts = launch
    lengths, numbers, indices, like, _ = bindings
    walk = None if order is None else indices[order.number]
    if parts and program and walk and (runner is eager.run_program or not walk.kernels.finishes(program, walk.rows)):
        for part in parts:
            _run(part, slots, bindings, runner)
        return
    given = [slots[at] for at in reads]
    if program is None:
        results = [_copy(values[0], given)]
    else:
        columns = [indices[other.number].in_order_of(walk) for other in others] if others else ()
        sizes = [lengths[value.length] for value in values]
        rows = None if walk is None else walk.rows
        results = runner(program, Operands(given, numbers, rows, columns, lengths[length], sizes), like)
    for at, result in zip(writes, results, strict=True):
        slots[at] = result
    for at in frees:
        del slots[at]


def _copy(value: Value, given: Sequence[Tensor]) -> Tensor:
    if value.op == "join":
        return torch.cat(list(given), 1)
    x, columns = given[0], value.columns
    first, is_run = columns[0], columns == tuple(range(columns[0], columns[0] + len(columns)))
    if value.op == "take" and is_run:
        return x.narrow(1, first, len(columns)).clone(memory_format=torch.contiguous_format)
    if is_run:
        return torch.nn.functional.pad(x, (first, value.width - first - len(columns)))
    index = _kept_on(x.device, columns) if x.is_cuda else torch.tensor(columns, device=x.device)
    return (
        x.index_select(1, index) if value.op == "take" else x.new_zeros(x.size(0), value.width).index_add(1, index, x)
    )


@functools.cache
def _kept_on(device: torch.device, columns: tuple[int, ...]) -> Tensor:
    """A copy to a GPU makes the host wait, and a CUDA graph may read it at any later time."""
    with torch.inference_mode(False):
        return torch.tensor(columns, device=device)
