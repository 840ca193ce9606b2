"""One recipe on one data set over several seeds: a row of a paper's table."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from pyg_ext.training.cookbook import PUBLISHED
from pyg_ext.training.devices import resolve_device
from pyg_ext.training.loop import fit
from pyg_ext.training.recipes import Recipe
from pyg_ext.training.runs import RunFolder
from pyg_ext.training.trainer import Epoch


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
    on_epoch: Callable[[int, Epoch], None] | None = None,
) -> Summary:
    """Train on `data`, which is called `dataset`, once for each seed.

    `on_epoch` receives the seed and the epoch. With `out`, each seed is saved there as it finishes.
    """
    if not seeds:
        raise ValueError("seeds is empty: give at least one")
    device = resolve_device(device)
    settings = {"command": "train", "dataset": dataset, "recipe": asdict(recipe), "seeds": list(seeds)}
    folder = None if out is None else RunFolder.create(out, settings, device)

    best, seconds = [], []
    for seed in seeds:
        result = fit(data, recipe, seed=seed, device=device, run=folder, on_epoch=on_epoch and partial(on_epoch, seed))
        best.append(result.best)
        seconds += [epoch.seconds for epoch in result.history]

    summary = Summary(
        dataset=dataset,
        model=recipe.model,
        metric=result.task.metric,
        seeds=list(seeds),
        valid=[epoch.valid for epoch in best],
        test=[epoch.test for epoch in best],
        best_epoch=[epoch.number for epoch in best],
        seconds_per_epoch=median(seconds),
        published=PUBLISHED.get((dataset, recipe.model)),
    )
    if folder:
        folder.write_json("summary.json", asdict(summary))
    return summary
