"""Node classification on sampled neighbourhoods, by one process or by several, with exact evaluation."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data

from pyg_ext.datasets.mapped import MappedGraph
from pyg_ext.datasets.source import MASKS
from pyg_ext.loader.arrays import as_tensor
from pyg_ext.loader.batches import select
from pyg_ext.nn import GAT, GCN
from pyg_ext.training import budget, ranks
from pyg_ext.training.devices import seeded
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.task import build_network
from pyg_ext.training.tasks.blocks import Block, Neighborhoods, OnBlocks
from pyg_ext.training.tasks.few_labels import drop_nodes
from pyg_ext.training.tasks.node_labels import NodeClassification, require_tensors
from pyg_ext.training.tasks.nodes import model_features, model_graph
from pyg_ext.training.tasks.preprocessing import normalized, with_preprocessing

# Evaluation takes as many targets at a time as have this many values in their neighbours' rows.
VALUES_IN_CHUNK = 2**23


class SampledTask(NodeClassification):
    """Each step samples the neighbourhoods of a batch of training nodes. Only the batch goes to the device."""

    def __init__(self, data: Data | MappedGraph, recipe: Recipe, device: torch.device) -> None:
        if recipe.fanout is None:
            raise ValueError("A memory-mapped graph is trained on by sampling: give the recipe a fanout")
        self.fanout, self.device, is_gcn = recipe.fanout, device, recipe.model == "gcn"
        if isinstance(data, MappedGraph):
            if recipe.symmetrize and not data.symmetrized:
                raise ValueError("The recipe asks to symmetrize: call map_graph with symmetrize=True")
            self.x, self.graph = as_tensor(data.x), Neighborhoods((data.ptr, data.neighbor), is_gcn)
            labels = Data(evaluator=data.evaluator, **{key: as_tensor(getattr(data, key)) for key in ("y", *MASKS)})
        else:
            require_tensors(data)
            self.x, labels = model_features(data.x, recipe.normalize_features), data
            self.graph = Neighborhoods.of_edges(len(self.x), is_gcn, *model_graph(data, recipe))
        self._disk = data.folder.parent if isinstance(data, MappedGraph) else None
        super().__init__(labels, len(self.x), recipe, torch.device("cpu"))
        self._batch_size = recipe.batch_size_for(len(self.train.nodes))

    def build_model(self) -> nn.Module:
        return with_preprocessing(build_network(self.recipe, self.x.size(1), self.num_outputs), self.recipe)

    def adopt(self, model: nn.Module) -> None:
        if not isinstance(model, GCN if self.recipe.model == "gcn" else GAT) or len(model.convs) != len(self.fanout):
            needed = f"a pyg_ext.nn.{self.recipe.model.upper()} of {len(self.fanout)} layers"
            raise ValueError(f"Sampled training with this recipe needs {needed}, got {model}")
        with_preprocessing(model, self.recipe)

    def require_room(self, model: nn.Module) -> None:
        def step_bytes(batch_size: int) -> int:
            with seeded(0, self.device):
                seeds = self.train.nodes[torch.randperm(len(self.train.nodes))[:batch_size]]
                return budget.sampled_bytes(
                    model, self.graph.draw(seeds, self.fanout)[1], self.x.is_sparse, self.device
                )

        budget.require_room_for_batch(step_bytes, self._batch_size, "nodes", self.device)

    def losses(self, model: nn.Module) -> Iterator[Tensor]:
        """A step takes one batch for each rank, and its gradient is that of the mean over all their nodes.

        Every rank draws the same batches, and a seed for each. So a batch does not depend on the number of ranks,
        and all ranks end an epoch with the same generator, which one checkpoint holds.
        """
        batches = torch.randperm(len(self.train.nodes)).split(self._batch_size)
        seeds = torch.randint(2**32, (len(batches),)).tolist()
        network: nn.Module = OnBlocks(model)
        if ranks.count() > 1:
            network = DistributedDataParallel(network)
        for first in range(0, len(batches), ranks.count()):
            step, mine = batches[first : first + ranks.count()], first + ranks.rank()
            if mine < len(batches):
                places, share = batches[mine], len(batches[mine]) / sum(map(len, step))
            else:  # A rank with no batch left must still take part in the step.
                places, share, mine = step[0][:1], 0.0, first
            with seeded(seeds[mine], self.device):
                loss = self._loss(network, places)
            yield loss * (share * ranks.count())  # DDP divides by the number of ranks.

    def _loss(self, network: nn.Module, places: Tensor) -> Tensor:
        nodes, blocks = self.graph.draw(self.train.nodes[places], self.fanout)
        x = drop_nodes(self._features(nodes), self.recipe.node_dropout)
        logits = network(x, [block.to(self.device) for block in blocks])
        return self.train.batch(places, self.device).loss(logits)

    @torch.no_grad()
    def logits(self, model: Any) -> Tensor:
        """Exact: one layer at a time for all nodes, over all their edges. The result is on the CPU."""
        network, rows = OnBlocks(model), self._features

        def chunks(depth: int) -> Iterator[Tensor]:
            inputs, outputs = model.widths[depth : depth + 2]
            for nodes, block in self._whole_graph(outputs if self.x.is_sparse and not depth else max(inputs, outputs)):
                yield network.layer(depth, rows(nodes), block.to(self.device)).cpu()

        with seeded(0, self.device):  # The sampler draws a seed even to take all edges, and only one rank evaluates.
            for depth, width in enumerate(model.widths[1:]):
                output = self._joined(chunks(depth), width)
                rows = partial(self._rows, output)
        return output

    def _whole_graph(self, width: int) -> Iterator[tuple[Tensor, Block]]:
        ptr, limit, start = self.graph.ptr, max(VALUES_IN_CHUNK // width, 1), 0
        while start < len(self.x):
            within = int(torch.searchsorted(ptr, ptr[start] + limit, right=True)) - 1
            stop = max(min(within, start + limit), start + 1)
            nodes, (block,) = self.graph.draw(torch.arange(start, stop), (-1,))
            yield nodes, block
            start = stop

    def _joined(self, chunks: Iterator[Tensor], width: int) -> Tensor:
        """In memory; or, for a graph that is not, in a nameless file beside it."""
        if self._disk is None:
            return torch.cat(list(chunks))
        with tempfile.TemporaryFile(dir=self._disk) as file:
            for chunk in chunks:
                file.write(chunk.contiguous().numpy().data)
            file.flush()
            return torch.from_numpy(np.memmap(file, chunk.numpy().dtype, "r+", shape=(len(self.x), width)))

    def _features(self, nodes: Tensor) -> Tensor:
        x = self._rows(self.x, nodes).to(torch.get_default_dtype())
        return normalized(x) if self._disk and self.recipe.normalize_features else x

    def _rows(self, matrix: Tensor, nodes: Tensor) -> Tensor:
        return select("x", matrix, nodes, 0).to(self.device)
