"""One recipe on one data set over several seeds: a row of a paper's table."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from typing import Any, cast

import torch

from pyg_ext.training import ranks
from pyg_ext.training.cookbook import PUBLISHED
from pyg_ext.training.devices import resolve_device, seeded
from pyg_ext.training.loop import fit
from pyg_ext.training.recipes import Recipe
from pyg_ext.training.runs import RunFolder
from pyg_ext.training.trainer import Epoch, Trainer


@dataclass(frozen=True)
class Summary:
    """An experiment's result. Each list has one entry a seed; scores come from the best validation epoch.

    `seconds_per_epoch` is the median over all epochs, evaluation included, and `published` is the test
    score in the model's paper.
    """

    dataset: str
    model: str
    metric: str
    seeds: list[int]
    valid: list[float]
    test: list[float]
    best_epoch: list[int]
    seconds_per_epoch: float
    published: float | None


def run_experiment(
    dataset: str,
    data: Any,
    recipe: Recipe,
    seeds: Sequence[int],
    *,
    device: str | torch.device = "cpu",
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    source: Mapping[str, Any] | None = None,
    on_epoch: Callable[[int, Epoch], None] | None = None,
) -> Summary:
    """Train once for each seed, unless a step can't fit in memory: that raises `MemoryError` at the start.

    Args:
        dataset: What `data` is called.
        data: As for `fit`.
        recipe: The model and how to train it.
        seeds: One training each.
        device: As for `fit`.
        out: A new or empty folder to save the run in.
        resume: Go on with the run in `out`, which must have the same settings.
        source: Where a user's own or generated data came from, as JSON. It is one of the settings.
        on_epoch: Called with the seed and the epoch.
    """
    if not seeds:
        raise ValueError("seeds is empty: give at least one")
    if resume and out is None:
        raise ValueError("Resuming needs the run's folder: give it as --out")
    device, run = resolve_device(device), None
    _refuse_untrainable(data, recipe, device)
    if out is not None:
        settings: dict[str, Any] = {"command": "train", "dataset": dataset, "source": source, "seeds": list(seeds)}
        settings |= {"recipe": asdict(recipe), **({"ranks": ranks.count()} if recipe.fanout else {})}
        folder = ranks.from_first(partial(RunFolder.resume if resume else RunFolder.create, out, settings, device))
        run = None if ranks.rank() else folder

    with run.locked() if run else nullcontext():
        best, histories = [], []
        for seed in seeds:
            result = fit(data, recipe, seed=seed, device=device, run=run, on_epoch=on_epoch and partial(on_epoch, seed))
            best.append(result.best)
            histories.append(result.history)
            metric = result.task.metric
            del result  # Its task holds a copy of the data.
        summary = Summary(
            dataset=dataset,
            model=recipe.model,
            metric=metric,
            seeds=list(seeds),
            valid=[cast(float, epoch.valid) for epoch in best],
            test=[cast(float, epoch.test) for epoch in best],
            best_epoch=[epoch.number for epoch in best],
            seconds_per_epoch=median(epoch.seconds for history in histories for epoch in history),
            published=None if source else PUBLISHED.get((dataset, recipe.model)),
        )
        if run:
            from pyg_ext.training.curves import curves_figure  # matplotlib is slow to import.

            with run.writing("curves.png") as path:
                curves_figure(histories, best, f"{recipe.model.upper()} on {dataset}", metric).savefig(path, dpi=110)
            run.write_json("summary.json", asdict(summary))
    return summary


def _refuse_untrainable(data: Any, recipe: Recipe, device: torch.device) -> None:
    """Before a folder is taken."""
    with seeded(0, device):
        trainer = Trainer(data, recipe, device)
        trainer.task.require_room(trainer.model)
