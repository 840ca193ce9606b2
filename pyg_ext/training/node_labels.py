"""What full-batch and sampled node classification share: the labels, their splits, the loss and the score."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_ext.datasets.source import MASKS
from pyg_ext.training.recipes import Recipe
from pyg_ext.training.task import Scores, Task


def accuracy(y_true: Tensor, y_pred: Tensor) -> float:
    return int((y_true == y_pred).sum()) / len(y_true)


class Split(NamedTuple):
    nodes: Tensor
    labels: Tensor  # A class for each node, or a row of 0s and 1s for several yes-or-no targets.

    def loss(self, logits: Tensor) -> Tensor:
        criterion = F.cross_entropy if self.labels.dim() == 1 else F.binary_cross_entropy_with_logits
        return criterion(logits.index_select(0, self.nodes), self.labels)

    def score(self, logits: Tensor, metric: Callable[[Tensor, Tensor], float] = accuracy) -> float:
        predicted = logits.argmax(dim=1) if self.labels.dim() == 1 else logits
        return metric(self.labels, predicted.index_select(0, self.nodes))


class NodeClassification(Task):
    """Labelled nodes, scored by `data.evaluator` or else by accuracy."""

    def __init__(self, data: Data, num_nodes: int, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        evaluator = getattr(data, "evaluator", None)
        self.metric = evaluator.metric if evaluator else "accuracy"
        self._scorer: Callable[[Tensor, Tensor], float] = evaluator or accuracy
        y = _classes(data.y, num_nodes) if self.metric == "accuracy" else data.y.to(torch.get_default_dtype())
        self.train, self.valid, self.test = splits = _splits(data, y, device)
        self.num_outputs = y.size(1) if y.dim() == 2 else max(int(split.labels.max()) for split in splits) + 1

    @abstractmethod
    def logits(self, model: nn.Module) -> Tensor:
        """The model's output for every node."""

    def evaluate(self, model: nn.Module) -> Scores:
        logits = self.logits(model)
        valid, test = (split.score(logits, self._scorer) for split in (self.valid, self.test))
        return Scores(valid, test, self.valid.loss(logits).item())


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


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
