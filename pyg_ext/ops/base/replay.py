"""Runs a plan again on the same graph. For a small call, finding each launch's arguments is most of the time."""

from collections.abc import Sequence

from torch import Tensor

from pyg_ext.fusion.plan.launches import Bindings
from pyg_ext.fusion.plan.plans import Plan
from pyg_ext.kernels.interface import Kernels
from pyg_ext.kernels.program import Launch, Operands, Program


class Replay:
    """A plan with its bindings. If it `records`, the launches of its second run are kept, and none of its tensors.

    A mini-batch runs only once.
    """

    def __init__(self, plan: Plan, bindings: Bindings, kernels: Kernels, records: bool) -> None:
        self.plan, self.bindings, self.kernels, self.records = plan, bindings, kernels, records
        self._has_run = False
        self._recording: tuple[list[tuple[Launch, list[int]]], list[int]] | None = None

    def __call__(self, tensors: list[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        if self._recording is None:
            bindings = self.bindings._replace(numbers=numbers)
            if self.records and self._has_run:
                return self._record(bindings, tensors)
            self._has_run = True
            return self.plan.run(bindings, tensors, self.kernels.run_program)
        launches, results = self._recording
        for launch, reads in launches:
            tensors += launch([tensors[at] for at in reads], numbers)
        return [tensors[at] for at in results]

    def _record(self, bindings: Bindings, tensors: Sequence[Tensor]) -> list[Tensor]:
        known = [x.detach() for x in tensors]  # one tensor that is given twice may be two the next time
        launches: list[tuple[Launch, list[int]]] = []

        def places(found: Sequence[Tensor]) -> list[int]:
            return [next((at for at, each in enumerate(known) if each is x), -1) for x in found]

        def run(program: Program, operands: Operands, like: Tensor) -> list[Tensor]:
            launch = self.kernels.bind_program(program, operands, like)
            launches.append((launch, places(operands.tensors)))
            known.extend(results := launch(operands.tensors, operands.numbers))
            return results

        results = self.plan.run(bindings, known[:], run)
        if any(-1 in reads for _, reads in launches) or -1 in places(results):  # a stage was no program
            self.records = False
        else:
            self._recording = launches, places(results)
        return results
