"""Training on a user's graph, and predicting from the run's folder alone."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pyg_ext.datasets.own_graph import OwnGraph
from pyg_ext.training import ranks
from pyg_ext.training.devices import resolve_device
from pyg_ext.training.experiment import Summary, run_experiment
from pyg_ext.training.node_task import NodeTask
from pyg_ext.training.recipes import ModelName, Recipe
from pyg_ext.training.runs import RunFolder
from pyg_ext.training.sampled_task import SampledTask

_DATASET = "own graph"
_GRAPH_FILE = "graph.pt"
# A signed number is no formula. Text that already has the apostrophe gets another, so that ids stay distinct.
_FORMULA = re.compile(r"(?![+-][0-9]+(\.[0-9]+)?\Z)'*[=+\-@＝＋－＠]")


def default_recipe(graph: OwnGraph, model: ModelName = "gcn") -> Recipe:
    """A recipe that works whether the features, the edges or both tell the classes apart."""
    # A node's embedding gets one part in `train_nodes` of the gradient, which a fixed penalty would drown.
    train_nodes = int(graph.data.train_mask.sum())
    return Recipe(model=model, residual=True, weight_decay=min(5e-4, 1 / train_nodes), epochs=500, patience=50)


def train(
    graph: OwnGraph, recipe: Recipe, seeds: Sequence[int] = (0,), *, out: str | os.PathLike[str], **options: Any
) -> Summary:
    """`run_experiment`, with its `options`, into a folder that then holds all that `predict` needs."""
    state = graph.state()
    source = {"digest of the encoded graph": state["digest"]}
    summary = run_experiment(_DATASET, graph.data, recipe, seeds, out=out, source=source, **options)
    if ranks.rank() == 0:
        run = RunFolder.open(out)
        with run.locked(), run.writing(_GRAPH_FILE) as path, path.open("wb") as file:
            torch.save(state, file)
    return summary


@dataclass(frozen=True)
class Predictions:
    """For each node, in the order of its file: the likeliest class, and the probability that the model gives it."""

    ids: list[str]
    labels: list[str]
    confidences: list[float]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as CSV in a new file. An apostrophe goes before text that a spreadsheet would run."""
        path = unused_file(path)
        ids, labels = ([_as_text(text) for text in texts] for texts in (self.ids, self.labels))
        # Spreadsheets may also start a new cell at these, unless they are quoted.
        splits = re.search("[;\t\r]", "".join([*ids, *set(labels)]))
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", newline="")
        try:
            with file:
                file.write("id,label,confidence\n")
                writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL if splits else csv.QUOTE_MINIMAL)
                writer.writerows(zip(ids, labels, map("{:.4f}".format, self.confidences), strict=True))
        except BaseException:
            path.unlink()
            raise


def unused_file(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists: choose a new file for the predictions")
    return path


def predict(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> Predictions:
    """Classify every node of the graph that `run` was trained on, averaging the probabilities of its seeds."""
    folder = RunFolder.open(run)
    settings = folder.settings
    if settings.get("dataset") != _DATASET:
        raise ValueError(f"{folder.path} is not a run on your own graph: train with --edges, --nodes and --label")
    if not (folder.path / _GRAPH_FILE).exists():
        raise ValueError(f"{folder.path} has not finished: repeat its train command with --resume")
    graph, device = OwnGraph.from_state(_load(folder.path / _GRAPH_FILE)), resolve_device(device)
    recipe = Recipe(**settings["recipe"])
    task = (SampledTask if recipe.fanout else NodeTask)(graph.data, recipe, device)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = task.build_model().to(device).eval()
        total = torch.zeros(len(graph.ids), len(graph.classes), device=device)
        for seed in settings["seeds"]:
            model.load_state_dict(_load(folder.path / f"seed-{seed}" / "best.pt"))
            total += task.logits(model).softmax(dim=1).to(device)
    confidences, classes = total.div_(len(settings["seeds"])).max(dim=1)
    return Predictions(graph.ids, [graph.classes[each] for each in classes.tolist()], confidences.tolist())


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged file can raise anything.
            raise ValueError(f"{path} is damaged, or holds more than tensors and text") from error
