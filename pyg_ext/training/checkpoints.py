"""One seed's part of a run folder: what it needs to resume, and what a user takes from it."""

import csv
import io
import time
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, BinaryIO

import torch

from pyg_ext.training.files import reading, writing
from pyg_ext.training.runs import RunFolder
from pyg_ext.training.trainer import Epoch, Trainer

# Saving takes longer than an epoch of a small graph, so it goes by the clock.
SECONDS_BETWEEN_SAVES = 5.0


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    with writing(path) as file:
        torch.save(content, file)


def load_tensors(file: BinaryIO) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", weights_only=True)


class Checkpoints:
    """Saves a trainer in the folder `seed-N` of a run. `latest.pt` alone is enough to resume from."""

    def __init__(self, run: RunFolder, seed: int) -> None:
        folder = run.path / f"seed-{seed}"
        self.latest, self.best, self.metrics = folder / "latest.pt", folder / "best.pt", folder / "metrics.csv"
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def restore(self, trainer: Trainer) -> dict[str, Any] | None:
        """Continue from the latest checkpoint, if there is one, and return it."""
        if not self.latest.exists():
            return None
        with reading(self.latest, ": delete it to start that seed again") as file:
            trainer.load_state_dict(state := load_tensors(file))
        return state

    def save_if_due(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._due:
            self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        save_tensors(self.latest, trainer.state_dict())
        if trainer.best is not None:
            save_tensors(self.best, {name: value.cpu() for name, value in trainer.best_weights.items()})
        header, table = ["epoch", *(field.name for field in fields(Epoch)[1:])], io.StringIO()
        csv.writer(table).writerows([header, *map(astuple, trainer.history)])
        with writing(self.metrics) as file:
            file.write(table.getvalue().encode())
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES
