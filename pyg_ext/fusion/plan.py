"""A plan: the stages of an expression, what they keep for backward, and the plans of its gradients.

Plans hold no tensors, indices or lengths. They are made once for each structure, so a warm call only runs one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_ext.fusion.derivatives import gradients
from pyg_ext.fusion.expression import Value, walk
from pyg_ext.fusion.index import Index
from pyg_ext.fusion.rewrites import normalize_last, simplify
from pyg_ext.fusion.stages import Layout, Stage, plan_stages
from pyg_ext.kernels.program import Operands, Program

Runner = Callable[[Program, Operands, Tensor], list[Tensor]]


class Bindings(NamedTuple):
    """What a plan's symbols stand for in one call. Its gradients' plans share them."""

    lengths: Sequence[int]
    numbers: Sequence[float]
    indices: Sequence[Index]
    like: Tensor  # empty, with the device and the dtype that the work is done in
    generated: bool  # whether its kernels are. Backward can't ask: it runs later, and for a GPU on another thread


class _Launch(NamedTuple):
    stage: Stage
    reads: list[int]
    writes: list[int]
    frees: list[int]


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
        slots = {
            value: at for at, value in enumerate([*inputs, *(value for stage in stages for value in stage.writes)])
        }
        last_reads = {value: stage for stage in stages for value in stage.reads if value not in results}
        self._launches = [
            _Launch(
                stage,
                [slots[value] for value in stage.reads],
                [slots[value] for value in stage.writes],
                [slots[value] for value in stage.reads if last_reads.get(value) is stage],
            )
            for stage in stages
        ]
        self.read = [at for at, value in enumerate(inputs) if value in last_reads or value in results]
        self._results = [] if recomputes else [slots[value] for value in results]

    def run(self, bindings: Bindings, tensors: Sequence[Tensor], runner: Runner) -> list[Tensor]:
        """`tensors` are contiguous, with the inputs' shapes."""
        lengths, numbers, indices, like, _ = bindings
        slots = dict(enumerate(tensors))
        for stage, reads, writes, frees in self._launches:
            given = [slots[at] for at in reads]
            if stage.program is None:
                results = [_copy(stage.writes[0], given)]
            else:
                walk = None if stage.walk is None else indices[stage.walk.number]
                columns = [indices[column.number].in_order_of(walk) for column in stage.columns]
                sizes = [lengths[value.length] for value in stage.writes]
                operands = Operands(given, numbers, walk and walk.rows, columns, lengths[stage.length], sizes)
                results = runner(stage.program, operands, like)
            slots.update(zip(writes, results, strict=True))
            for at in frees:
                slots.pop(at, None)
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


def _copy(value: Value, given: Sequence[Tensor]) -> Tensor:
    if value.op == "join":
        return torch.cat(list(given), 1)
    x, columns = given[0], value.columns
    first, is_run = columns[0], columns == tuple(range(columns[0], columns[0] + len(columns)))
    if value.op == "take" and is_run:
        return x.narrow(1, first, len(columns)).clone(memory_format=torch.contiguous_format)
    if is_run:
        return torch.nn.functional.pad(x, (first, value.width - first - len(columns)))
    index = torch.tensor(columns, device=x.device)
    return (
        x.index_select(1, index) if value.op == "take" else x.new_zeros(x.size(0), value.width).index_add(1, index, x)
    )
