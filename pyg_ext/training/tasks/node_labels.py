"""What full-batch and sampled node classification share: the labels, their splits, the loss and the score."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_ext.datasets.source import MASKS
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.task import Scores, Task


def accuracy(y_true: Tensor, y_pred: Tensor) -> float:
    return int((y_true == y_pred).sum()) / len(y_true)


def balanced_accuracy(y_true: Tensor, y_pred: Tensor) -> float:
    """The mean recall of the classes in `y_true`. A constant answer gets one part in their number."""
    sizes = y_true.bincount()
    found = y_true[y_true == y_pred].bincount(minlength=len(sizes))
    return (found.double() / sizes).nanmean().item()


class Split(NamedTuple):
    nodes: Tensor
    labels: Tensor  # A class for each node, or a row of 0s and 1s for several yes-or-no targets.
    weights: Tensor | None = None  # Each node's weight in the loss. They average 1 over a whole split.

    def balanced(self) -> "Split":
        """With the same total weight for each class."""
        weights = 1 / self.labels.bincount()[self.labels]
        return self._replace(weights=weights / weights.mean())

    def batch(self, places: Tensor, device: torch.device) -> "Split":
        """The nodes at `places`, for logits that start with just these nodes."""
        weights = None if self.weights is None else self.weights[places].to(device)
        return Split(torch.arange(len(places), device=device), self.labels[places].to(device), weights)

    def loss(self, logits: Tensor) -> Tensor:
        logits = logits.index_select(0, self.nodes)
        if self.weights is not None:
            # cross_entropy's own weights are normalised within each batch, so small batches would not be balanced.
            return (F.cross_entropy(logits, self.labels, reduction="none") * self.weights).mean()
        criterion = F.cross_entropy if self.labels.dim() == 1 else F.binary_cross_entropy_with_logits
        return criterion(logits, self.labels)

    def score(self, logits: Tensor, metric: Callable[[Tensor, Tensor], float] = accuracy) -> float:
        predicted = logits.argmax(dim=1) if self.labels.dim() == 1 else logits
        return metric(self.labels, predicted.index_select(0, self.nodes))


class NodeClassification(Task):
    """Labelled nodes, scored by `data.evaluator` or else by accuracy, which the recipe may balance."""

    def __init__(self, data: Data, num_nodes: int, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        evaluator = getattr(data, "evaluator", None)
        self.metric = evaluator.metric if evaluator else "accuracy"
        self._scorer: Callable[[Tensor, Tensor], float] = evaluator or accuracy
        y = _classes(data.y, num_nodes) if self.metric == "accuracy" else data.y.to(torch.get_default_dtype())
        splits = _splits(data, y, device)
        if recipe.balance_classes:
            self.metric, self._scorer, splits = "balanced accuracy", balanced_accuracy, _balanced(splits)
        self.train, self.valid, self.test = splits
        self.num_outputs = y.size(1) if y.dim() == 2 else max(int(split.labels.max()) for split in splits) + 1

    @abstractmethod
    def logits(self, model: nn.Module) -> Tensor:
        """The model's output for every node."""

    def evaluate(self, model: nn.Module) -> Scores:
        return self._scores(self.logits(model), self.valid, self.test)

    def _scores(self, logits: Tensor, valid: Split, test: Split) -> Scores:
        return Scores(valid.score(logits, self._scorer), test.score(logits, self._scorer), valid.loss(logits).item())


def require_tensors(data: Data) -> None:
    for name in ("x", "edge_index", "y", *MASKS):
        if not isinstance(getattr(data, name, None), Tensor):
            raise ValueError(f"data.{name} is missing: training needs x, edge_index, y, {', '.join(MASKS)}")


def _classes(y: Tensor, num_nodes: int) -> Tensor:
    if y.is_floating_point() or y.shape not in [(num_nodes,), (num_nodes, 1)]:
        raise ValueError(f"data.y must hold an integer class for each of {num_nodes} nodes, got {_describe(y)}")
    return y.flatten().long()


def _splits(data: Data, y: Tensor, device: torch.device) -> list[Split]:
    num_nodes = len(y)
    taken = torch.zeros(num_nodes, dtype=torch.bool, device=y.device)
    splits = []
    for name in MASKS:
        mask = data[name]
        if mask.dtype != torch.bool or mask.shape != (num_nodes,):
            raise ValueError(f"data.{name} must hold a bool for each of {num_nodes} nodes, got {_describe(mask)}")
        if not mask.any():
            raise ValueError(f"data.{name} selects no node")
        if (shared := mask & taken).any():
            raise ValueError(f"Node {int(shared.nonzero()[0])} is in data.{name} and in another split")
        taken |= mask
        labels = y[mask]
        if labels.min() < 0:
            raise ValueError(f"data.{name} selects a node of class {int(labels.min())}: classes count from 0")
        splits.append(Split(mask.nonzero().view(-1).to(device), labels.to(device)))
    return splits


def _balanced(splits: list[Split]) -> list[Split]:
    for name, split in zip(("training", "validation", "test"), splits, strict=True):
        if split.labels.is_floating_point():
            raise ValueError("balance_classes needs one class for each node, and these have yes-or-no targets")
        if split.labels.min() == split.labels.max():
            raise ValueError(
                f"The {name} nodes are all of one class, so a constant answer would get full marks. Label three "
                "nodes or more of each class, or turn balance_classes off (--no-balance-classes)"
            )
    return [split.balanced() for split in splits]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
