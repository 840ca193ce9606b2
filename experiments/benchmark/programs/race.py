"""The method: both sides' losses with dropout off, then a warm-up and turns in rotation with dropout on."""

import math
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from experiments.benchmark.processes import Interpreter, Worker
from experiments.benchmark.report import Record

from .program import Program

LOSS_STEPS = 5
TOLERANCE = 1e-3  # of a loss, relative to stock's at the same step
FLOAT64_TOLERANCE = 1e-6
_TURN_SECONDS, _MAX_TURN = 0.15, 8
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 3, 1.5
_OBSERVER = "-m", f"{__package__}.observer"


class Race(ExitStack):
    def __init__(self, folder: Path, threads: int, rounds: int, timeout: float) -> None:
        super().__init__()
        self.folder, self.rounds, self.timeout = folder, rounds, timeout
        self.logs = Path(self.enter_context(tempfile.TemporaryDirectory()))
        starts = {"stock": _OBSERVER, "ours": ("-m", "pyg_ext", "run", *_OBSERVER)}
        self.interpreters = {
            side: self.enter_context(closing(Interpreter(sys.executable, threads, start=start)))
            for side, start in starts.items()
        }

    def run(self, program: Program) -> Record:
        row = self._run(program, "float32", self.rounds)
        if (row["gap"] or 0) > TOLERANCE:  # Adam magnifies rounding, which float64 tells from a fault
            row["float64_gap"] = self._run(program, "float64", 0)["gap"]
        return row

    def _run(self, program: Program, dtype: str, rounds: int) -> Record:
        with ExitStack() as stack:
            workers, sides = {}, {}
            for side, interpreter in self.interpreters.items():  # in turn, since a first run may process its data
                (log := self.logs / side).write_text("")
                workers[side] = worker = stack.enter_context(closing(Worker(interpreter, self.timeout)))
                losses = worker.ask("run", self.folder, program, LOSS_STEPS, log, dtype) or []
                sides[side] = {"losses": [loss if math.isfinite(loss) else None for loss in losses]}
            for side, turns in self._turns(workers, program.steps, rounds).items():
                if failure := workers[side].failure:
                    print(*(self.logs / side).read_text(errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
                sides[side] |= failure or _timing(turns)
        return sides | {"gap": _gap(sides["ours"]["losses"], sides["stock"]["losses"])}

    def _turns(self, workers: dict[str, Worker], steps: int, rounds: int) -> dict[str, list[float]]:
        """The mean seconds of `steps` steps in each turn. Both sides take the same steps, and so the same batches."""
        if not rounds:
            return {side: [] for side in workers}
        warm_ups = [seconds for worker in workers.values() for seconds in worker.ask("steps", 1) or []]
        step = warm_ups[0] if warm_ups else 1  # stock's if it runs, since ours may compile
        count = min(max(round(_TURN_SECONDS / (step * steps)), 1), _MAX_TURN)
        turns: dict[str, list[float]] = {side: [] for side in workers}
        for done in range(rounds):
            if done >= _FEWEST_ROUNDS and count * sum(map(sum, turns.values())) > _ENOUGH_SECONDS:
                break
            for side, worker in workers.items():
                turns[side].append(sum(worker.ask("steps", count * steps) or []) / count)
        return turns


def _timing(turns: list[float]) -> Record:
    return {"status": "ok"} | ({"seconds": median(turns), "turns": turns} if turns else {})


def _gap(found: list[float | None], expected: list[float | None]) -> float | None:
    """The largest relative difference, capped at 1, which is also what a loss that is not finite gets."""
    if not (found and expected):
        return None
    pairs = zip(found, expected, strict=True)
    return max(1 if a is None or b is None else min(abs(a - b) / max(abs(b), 1e-30), 1) for a, b in pairs)
