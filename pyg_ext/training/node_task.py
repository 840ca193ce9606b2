"""Full-batch node classification: the data in the form that trains fastest, its loss and its score."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_ext.training.few_labels import Smoothed, drop_nodes, inconsistency
from pyg_ext.training.recipes import Recipe
from pyg_ext.training.task import Scores, Task, build_network

_MASKS = ("train_mask", "val_mask", "test_mask")
# Features with a smaller share of non-zeros, such as bags of words, are dropped out and projected sparsely.
_SPARSE_BELOW = 0.15


def accuracy(y_true: Tensor, y_pred: Tensor) -> float:
    return int((y_true == y_pred).sum()) / len(y_true)


class _Split(NamedTuple):
    nodes: Tensor
    labels: Tensor  # A class for each node, or a row of 0s and 1s for several yes-or-no targets.

    def loss(self, logits: Tensor) -> Tensor:
        criterion = F.cross_entropy if self.labels.dim() == 1 else F.binary_cross_entropy_with_logits
        return criterion(logits.index_select(0, self.nodes), self.labels)

    def score(self, logits: Tensor, metric: Callable[[Tensor, Tensor], float] = accuracy) -> float:
        logits = logits.index_select(0, self.nodes)
        return metric(self.labels, logits.argmax(dim=1) if self.labels.dim() == 1 else logits)


class NodeTask(Task):
    """A graph with labelled nodes, scored by its `evaluator` or else by accuracy. `data` is not changed."""

    def __init__(self, data: Data, recipe: Recipe, device: torch.device) -> None:
        for name in ("x", "edge_index", "y", *_MASKS):
            if not isinstance(getattr(data, name, None), Tensor):
                raise ValueError(f"data.{name} is missing: training needs x, edge_index, y, {', '.join(_MASKS)}")
        if recipe.batch_size is not None:
            raise ValueError("A node task trains on the whole graph at once: leave batch_size out")
        self.recipe = recipe
        evaluator = getattr(data, "evaluator", None)
        self.metric = evaluator.metric if evaluator else "accuracy"
        self._scorer: Callable[[Tensor, Tensor], float] = evaluator or accuracy
        self.x = _features(data.x, recipe.normalize_features).to(device)
        self.graph = [tensor.to(device) for tensor in _graph(data, recipe)]
        y = _classes(data) if self.metric == "accuracy" else data.y.to(self.x.dtype)
        self.train, self.valid, self.test = splits = _splits(data, y, device)
        self.num_outputs = y.size(1) if y.dim() == 2 else max(int(split.labels.max()) for split in splits) + 1
        if recipe.consistency and y.dim() == 2:
            raise ValueError("consistency needs one class for each node, and these have several targets")

    def build_model(self) -> nn.Module:
        network = build_network(self.recipe, self.x.size(1), self.num_outputs)
        return Smoothed(network, self.recipe.smoothing_hops) if self.recipe.smoothing_hops else network

    def logits(self, model: nn.Module) -> Tensor:
        return model(self.x, *self.graph)

    def losses(self, model: nn.Module) -> Iterator[Tensor]:
        yield self._loss(model)

    def _loss(self, model: nn.Module) -> Tensor:
        recipe = self.recipe
        passes = [model(drop_nodes(self.x, recipe.node_dropout), *self.graph) for _ in range(recipe.passes)]
        loss = torch.stack([self.train.loss(logits) for logits in passes]).mean()
        return loss + recipe.consistency * inconsistency(passes, recipe.temperature) if recipe.consistency else loss

    def evaluate(self, model: nn.Module) -> Scores:
        logits = self.logits(model)
        valid, test = (split.score(logits, self._scorer) for split in (self.valid, self.test))
        return Scores(valid, test, self.valid.loss(logits).item())


def _graph(data: Data, recipe: Recipe) -> list[Tensor]:
    """The model's arguments after `x`."""
    edge_index, weight = data.edge_index, None
    if recipe.model == "gcn" and data.edge_weight is not None:
        weight = data.edge_weight.detach().to(torch.get_default_dtype())
    if recipe.symmetrize:
        edge_index, weight = to_undirected(edge_index, weight, reduce="mean")
    return [edge_index] if weight is None else [edge_index, weight]


def _features(x: Tensor, normalize: bool) -> Tensor:
    if x.dim() != 2:
        raise ValueError(f"data.x must have shape [nodes, features], got {list(x.shape)}")
    x = x.detach().to(torch.get_default_dtype())
    if x.layout != torch.strided or x.count_nonzero() < _SPARSE_BELOW * x.numel():
        x = x.to_sparse_coo().coalesce()
    if not (x.values() if x.is_sparse else x).isfinite().all():
        raise ValueError("data.x holds NaN or infinite values")
    if not normalize:
        return x
    if not x.is_sparse:
        return F.normalize(x, p=1, dim=1)
    x, rows = x.clone(), x.indices()[0]
    totals = torch.zeros(len(x), device=x.device).index_add_(0, rows, x.values().abs())
    x.values().div_(totals.masked_fill_(totals == 0, 1)[rows])
    return x


def _classes(data: Data) -> Tensor:
    num_nodes, y = len(data.x), data.y
    if y.is_floating_point() or y.shape not in [(num_nodes,), (num_nodes, 1)]:
        raise ValueError(f"data.y must hold an integer class for each of {num_nodes} nodes, got {_describe(y)}")
    return y.flatten().long()


def _splits(data: Data, y: Tensor, device: torch.device) -> list[_Split]:
    num_nodes = len(y)
    taken = torch.zeros(num_nodes, dtype=torch.bool, device=y.device)
    splits = []
    for name in _MASKS:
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
        splits.append(_Split(mask.nonzero().view(-1).to(device), labels.to(device)))
    return splits


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
