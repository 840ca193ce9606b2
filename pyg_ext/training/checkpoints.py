"""One seed's part of a run folder: what it needs to resume, and what a user takes from it."""

import csv
import time
from dataclasses import astuple, fields
from typing import Any

import torch

from pyg_ext.training.runs import RunFolder
from pyg_ext.training.trainer import Epoch, Trainer

# Saving takes longer than an epoch of a small graph, so it goes by the clock.
SECONDS_BETWEEN_SAVES = 5.0


class Checkpoints:
    """Saves a trainer in the folder `seed-N` of a run. `latest.pt` alone is enough to resume from."""

    def __init__(self, run: RunFolder, seed: int) -> None:
        self.run, self.folder = run, f"seed-{seed}"
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def restore(self, trainer: Trainer) -> dict[str, Any] | None:
        """Continue from the latest checkpoint, if there is one, and return it."""
        path = self.run.path / self.folder / "latest.pt"
        if not path.exists():
            return None
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            trainer.load_state_dict(state)
        except Exception as error:  # A damaged file can raise anything.
            cause = str(error).partition("\n")[0]
            raise ValueError(f"Can't resume from {path} ({cause}): delete it to start that seed again") from error
        return state

    def save_if_due(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._due:
            self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        self._write("latest.pt", trainer.state_dict())
        if trainer.best is not None:
            self._write("best.pt", {name: value.cpu() for name, value in trainer.best_weights.items()})
        with self.run.writing(f"{self.folder}/metrics.csv") as path, path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["epoch", *(field.name for field in fields(Epoch)[1:])])
            writer.writerows(map(astuple, trainer.history))
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with self.run.writing(f"{self.folder}/{name}") as path, path.open("wb") as file:
            torch.save(content, file)
