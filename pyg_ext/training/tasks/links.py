"""Predicting the missing links of one undirected graph."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from pyg_ext.nn.models.links import LinkPredictor
from pyg_ext.training.budget import message_bytes, require_room_for_rows
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.task import Scores, Task, build_network

_PAIRS = [f"{part}_edge_index" for part in ("train_pos", "val_pos", "val_neg", "test_pos", "test_neg")]
_EVALUATION_BATCH = 2**14


class NonEdges:
    """Draws pairs of different nodes that no edge joins, uniformly, on the edges' device and without retries."""

    def __init__(self, edge_index: Tensor, num_nodes: int) -> None:
        source, target = edge_index.long()
        loops = torch.arange(num_nodes, device=edge_index.device) * (num_nodes + 1)
        taken = torch.cat([source * num_nodes + target, loops]).unique()
        self.num_nodes, self.count = num_nodes, num_nodes**2 - len(taken)
        if not self.count:
            raise ValueError("Every pair of nodes is linked, so there is no false link to learn from")
        self.free_before = taken - torch.arange(len(taken), device=taken.device)

    def sample(self, size: int) -> Tensor:
        """`[2, size]`, with replacement."""
        rank = torch.randint(self.count, (size,), device=self.free_before.device)
        # The free cell of that rank lies behind every taken cell that has at most `rank` free ones before it.
        cell = rank + torch.searchsorted(self.free_before, rank, right=True)
        return torch.stack([cell // self.num_nodes, cell % self.num_nodes])


class LinkTask(Task):
    """Each step tells a batch of training links from as many random non-edges. Only `edge_index` carries messages."""

    def __init__(self, data: Data, recipe: Recipe, device: torch.device) -> None:
        for name in ("edge_index", *_PAIRS, "evaluator"):
            if name not in data:
                raise ValueError(f"data.{name} is missing: links need edge_index, {', '.join(_PAIRS)} and evaluator")
        self.recipe, self.num_nodes, self.evaluator = recipe, data.num_nodes, data.evaluator
        self.metric = self.evaluator.metric
        self.edge_index = data.edge_index.to(device)
        self.train, *self.held_out = (data[name].to(device) for name in _PAIRS)
        self.batch_size = recipe.batch_size_for(self.train.size(1))
        self.non_edges = NonEdges(self.edge_index, self.num_nodes)

    def build_model(self) -> LinkPredictor:
        width = self.recipe.hidden_channels
        return LinkPredictor(self.num_nodes, width, build_network(self.recipe, width, width), self.recipe.dropout)

    def require_room(self, model: Any) -> None:
        kept = 4 * 2 * self.recipe.hidden_channels  # in bytes: the inputs of the MLP's two layers
        messages = message_bytes(model.network.layer_shapes(), self.edge_index.size(1), device := self.train.device)
        require_room_for_rows(model, 2 * kept, self.batch_size, "links", device, messages)  # and as many false links

    def losses(self, model: Any) -> Iterator[Tensor]:
        for ids in torch.randperm(self.train.size(1), device=self.train.device).split(self.batch_size):
            pairs = torch.cat([self.train[:, ids], self.non_edges.sample(len(ids))], dim=1)
            true, false = model(self.edge_index, pairs).chunk(2)
            yield F.softplus(-true).mean() + F.softplus(false).mean()

    def evaluate(self, model: Any) -> Scores:
        nodes = model.encode(self.edge_index)
        logits = [
            torch.cat([model.score(nodes, some) for some in pairs.split(_EVALUATION_BATCH, dim=1)])
            for pairs in self.held_out
        ]
        return Scores(self.evaluator.links(*logits[:2]), self.evaluator.links(*logits[2:]))

    def clipped_together(self, model: Any) -> Iterable[Iterable[Tensor]]:
        return [part.parameters() for part in (model.embedding, model.network, model.mlp)]
