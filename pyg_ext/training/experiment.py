"""One recipe on one data set over several seeds: a row of a paper's table."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, cast

import torch

from pyg_ext.training import ranks
from pyg_ext.training.devices import resolve_device
from pyg_ext.training.loop import fit
from pyg_ext.training.recipes.catalog import published_score
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.runs.files import write_json, writing
from pyg_ext.training.runs.folder import RunFolder, run_settings
from pyg_ext.training.tasks.dispatch import task_for
from pyg_ext.training.trainer import Epoch


@dataclass(frozen=True)
class Summary:
    """An experiment's result. Each list has one entry a seed; scores come from the best validation epoch.

    `seconds_per_epoch` is the median over all epochs, evaluation included, and `published` is the test
    score that was published for the recipe, or else for the model.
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
    device = resolve_device(device)
    task = task_for(data, recipe, device)  # It may refuse, so it comes before a folder is taken.
    run = None if out is None or ranks.rank() else RunFolder(Path(out))
    with ExitStack() as stack:
        settings = run_settings(dataset, recipe, seeds, source)
        ranks.from_first(lambda: run and stack.enter_context(run.started(settings, device, resume)))
        best, histories = [], []
        for seed in seeds:
            result = fit(task, recipe, seed=seed, device=device, run=run, on_epoch=on_epoch and partial(on_epoch, seed))
            best.append(result.best)
            histories.append(result.history)
            del result  # Or its model would take room from the next.
        summary = Summary(
            dataset=dataset,
            model=recipe.model,
            metric=task.metric,
            seeds=list(seeds),
            valid=[cast(float, epoch.valid) for epoch in best],
            test=[cast(float, epoch.test) for epoch in best],
            best_epoch=[epoch.number for epoch in best],
            seconds_per_epoch=median(epoch.seconds for history in histories for epoch in history),
            published=None if source else published_score(dataset, recipe),
        )
        if run:
            from pyg_ext.training.runs.curves import curves_figure  # matplotlib is slow to import.

            figure = curves_figure(histories, best, f"{recipe.model.upper()} on {dataset}", task.metric)
            with writing(run.path / "curves.png") as file:
                figure.savefig(file, format="png", dpi=110)
            write_json(run.path / "summary.json", asdict(summary))
    return summary
