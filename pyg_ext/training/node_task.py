"""Full-batch node classification: the data in the form that trains fastest, its loss and its score."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_ext.training.recipes import Recipe
from pyg_ext.training.task import Scores, Task, build_network

_MASKS = ("train_mask", "val_mask", "test_mask")
# Features with a smaller share of non-zeros, such as bags of words, are dropped out and projected sparsely.
_SPARSE_BELOW = 0.15


class _Split(NamedTuple):
    nodes: Tensor
    labels: Tensor

    def loss(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits.index_select(0, self.nodes), self.labels)

    def accuracy(self, logits: Tensor) -> float:
        predicted = logits.index_select(0, self.nodes).argmax(dim=1)
        return int((predicted == self.labels).sum()) / len(self.labels)


class NodeTask(Task):
    """What the loop needs to know of a graph with labelled nodes. `data` is not changed."""

    metric = "accuracy"

    def __init__(self, data: Data, recipe: Recipe, device: torch.device) -> None:
        for name in ("x", "edge_index", "y", *_MASKS):
            if not isinstance(getattr(data, name, None), Tensor):
                raise ValueError(f"data.{name} is missing: training needs x, edge_index, y, {', '.join(_MASKS)}")
        self.recipe = recipe
        self.x = _features(data.x, recipe.normalize_features).to(device)
        self.graph = [data.edge_index.to(device)]
        if recipe.model == "gcn" and data.edge_weight is not None:
            self.graph.append(data.edge_weight.detach().to(device, self.x.dtype))
        self.train, self.valid, self.test = splits = _splits(data, device)
        self.num_outputs = max(int(split.labels.max()) for split in splits) + 1

    def build_model(self) -> nn.Module:
        return build_network(self.recipe, self.x.size(1), self.num_outputs)

    def logits(self, model: nn.Module) -> Tensor:
        return model(self.x, *self.graph)

    def losses(self, model: nn.Module) -> Iterator[Tensor]:
        yield self.train.loss(self.logits(model))

    def evaluate(self, model: nn.Module) -> Scores:
        logits = self.logits(model)
        return Scores(self.valid.accuracy(logits), self.test.accuracy(logits), self.valid.loss(logits).item())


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


def _splits(data: Data, device: torch.device) -> list[_Split]:
    num_nodes, y = len(data.x), data.y
    if y.is_floating_point() or y.shape not in [(num_nodes,), (num_nodes, 1)]:
        raise ValueError(f"data.y must hold an integer class for each of {num_nodes} nodes, got {_describe(y)}")
    taken = torch.zeros_like(y.view(-1), dtype=torch.bool)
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
        labels = y.view(-1)[mask].long()
        if labels.min() < 0:
            raise ValueError(f"data.{name} selects a node of class {int(labels.min())}: classes count from 0")
        splits.append(_Split(mask.nonzero().view(-1).to(device), labels.to(device)))
    return splits


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
