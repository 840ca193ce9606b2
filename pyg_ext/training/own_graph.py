"""Training on a user's graph, and predicting from the run's folder alone."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pyg_ext.atomic import staged
from pyg_ext.datasets.own_graph import OwnGraph
from pyg_ext.training import ranks
from pyg_ext.training.devices import resolve_device
from pyg_ext.training.experiment import Summary, run_experiment
from pyg_ext.training.recipes.recipe import ModelName, Recipe
from pyg_ext.training.runs.checkpoints import Checkpoints, load_tensors, save_tensors
from pyg_ext.training.runs.files import naming_failures, reading, require_new_file
from pyg_ext.training.runs.folder import OWN_GRAPH, RunFolder
from pyg_ext.training.tasks.nodes import NodeTask
from pyg_ext.training.tasks.sampled.nodes import SampledTask

_GRAPH_FILE = "graph.pt"
_REVISION = "revision of the rules for tables"
# A signed number is no formula. Text that already has the apostrophe gets another, so that ids stay distinct.
_FORMULA = re.compile(r"(?![+-][0-9]+(\.[0-9]+)?\Z)'*[=+\-@＝＋－＠]")


def default_recipe(graph: OwnGraph, model: ModelName = "gcn") -> Recipe:
    """A recipe that works whether the features, the edges or both tell the classes apart, rare ones included."""
    # A node's embedding gets one part in `train_nodes` of the gradient, which a fixed penalty would drown.
    train_nodes = int(graph.data.train_mask.sum())
    decay = min(5e-4, 1 / train_nodes)
    return Recipe(model=model, residual=True, weight_decay=decay, epochs=500, patience=50, balance_classes=True)


def train(
    graph: OwnGraph, recipe: Recipe, seeds: Sequence[int] = (0,), *, out: str | os.PathLike[str], **options: Any
) -> Summary:
    """`run_experiment`, with its `options`, into a folder that then holds all that `predict` needs."""
    run, state = RunFolder(Path(out)), graph.state()
    source = {"digest of the encoded graph": state["digest"]}
    if stored := options.get("resume") and ranks.from_first(lambda: run.recipe() and run.settings()["recipe"]):
        # `default_recipe` may set a field that is newer than the run, which must end as it began.
        recipe = Recipe(**{name: getattr(recipe, name) for name in stored})
    else:
        source[_REVISION] = graph.revision
    summary = run_experiment(OWN_GRAPH, graph.data, recipe, seeds, out=out, source=source, **options)
    if ranks.rank() == 0:
        with run.locked():
            save_tensors(run.path / _GRAPH_FILE, state)
    return summary


def stored_revision(run: RunFolder) -> int:
    """The `revision` with which `read_graph` gives the graph that `run` was started on."""
    settings = run.settings()
    with reading(run.settings_file):
        return settings["source"].get(_REVISION, 1)


@dataclass(frozen=True)
class Predictions:
    """For each node, in the order of its file: the likeliest class, and the probability that the model gives it."""

    ids: list[str]
    labels: list[str]
    confidences: list[float]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as CSV in a new file. An apostrophe goes before text that a spreadsheet would run."""
        require_new_file(path := Path(path).expanduser())
        ids, labels = ([_as_text(text) for text in texts] for texts in (self.ids, self.labels))
        # Spreadsheets may also start a new cell at these, unless they are quoted.
        splits = re.search("[;\t\r]", "".join([*ids, *set(labels)]))
        with naming_failures(path), staged(path) as aside, aside.open("w", encoding="utf-8", newline="") as file:
            file.write("id,label,confidence\n")
            writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL if splits else csv.QUOTE_MINIMAL)
            writer.writerows(zip(ids, labels, map("{:.4f}".format, self.confidences), strict=True))
            require_new_file(path)  # One may have appeared meanwhile.


def predict(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> Predictions:
    """Classify every node of the graph that `run` was trained on, averaging the probabilities of its seeds."""
    device, folder = resolve_device(device), RunFolder(Path(run))
    settings = folder.settings()
    if settings.get("dataset") != OWN_GRAPH:
        raise ValueError(f"{folder.path} is not a run on your own graph: train with --edges, --nodes and --label")
    if not (folder.path / _GRAPH_FILE).exists():
        raise ValueError(f"{folder.path} has not finished: repeat its train command with --resume")
    with reading(folder.settings_file):
        recipe, (first, *others) = Recipe(**settings["recipe"]), settings["seeds"]
    with reading(folder.path / _GRAPH_FILE) as file:
        graph = OwnGraph.from_state(load_tensors(file))
    task = (SampledTask if recipe.fanout else NodeTask)(graph.data, recipe, device)

    def probabilities(seed: int) -> torch.Tensor:
        model = task.build_model()
        with reading(Checkpoints(folder, seed).best) as file:
            model.load_state_dict(load_tensors(file))
        return task.logits(model.to(device).eval()).softmax(dim=1)

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        total = sum(map(probabilities, others), start=probabilities(first))
    confidences, classes = total.div_(1 + len(others)).max(dim=1)
    return Predictions(graph.ids, [graph.classes[each] for each in classes.tolist()], confidences.tolist())


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text
