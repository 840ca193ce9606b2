"""The steps and the evaluation of sampled training, whatever the graph."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from pyg_ext.training import budget, ranks
from pyg_ext.training.devices import seeded
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.task import Scores
from pyg_ext.training.tasks.node_labels import NodeClassification
from pyg_ext.training.tasks.sampled.blocks import Block, Neighborhoods, OnBlocks, Rows
from pyg_ext.training.tasks.sampled.layerwise import Layerwise
from pyg_ext.training.tasks.sampled.prefetch import choose_map


class _Step(NamedTuple):
    """One rank's part of a step."""

    places: Tensor  # among the training nodes
    seed: int
    weight: float  # of its loss


class _Batch(NamedTuple):
    step: _Step
    x: Rows
    blocks: list[Block]
    generator: torch.Generator  # as the draws have left it


class BlockTask(NodeClassification):
    """Each step samples the neighbourhoods of a batch of training nodes. Only the batch goes to the device.

    The graph's first `num_labelled` nodes are those that `labels` has rows for.
    """

    shares_evaluation = True
    graph: Neighborhoods
    _sparse_features = False
    _disk: Path | None = None
    _mapped_bytes = 0

    def __init__(self, labels: Data, num_labelled: int, recipe: Recipe, device: torch.device) -> None:
        super().__init__(labels, num_labelled, recipe, torch.device("cpu"))
        assert recipe.fanout is not None
        self.fanout, self.device, self._num_labelled = recipe.fanout, device, num_labelled
        self._batch_size = recipe.batch_size_for(len(self.train.nodes))

    @abstractmethod
    def _features(self, nodes: Tensor) -> Rows:
        """The first layer's input, on the CPU. Another thread may call this."""

    @abstractmethod
    def _on_blocks(self, model: nn.Module) -> OnBlocks:
        """The model in the form that takes blocks."""

    def require_room(self, model: nn.Module) -> None:
        def step_bytes(batch_size: int) -> int:
            generator = torch.Generator().manual_seed(0)
            seeds = self.train.nodes[torch.randperm(len(self.train.nodes), generator=generator)[:batch_size]]
            _, blocks = self.graph.draw(seeds, self.fanout, generator)
            return budget.sampled_bytes(model, blocks, self._sparse_features, self.device)

        budget.require_room_for_batch(step_bytes, self._batch_size, "nodes", self.device)

    def losses(self, model: nn.Module) -> Iterator[Tensor]:
        network: nn.Module = self._on_blocks(model)
        if ranks.count() > 1:
            network = DistributedDataParallel(network)
        for batch in choose_map(self.device, self._mapped_bytes)(self._draw, self._steps()):
            loss = self._loss(network, batch)
            del batch  # Or three batches would be alive at once.
            yield loss

    def _steps(self) -> Iterator[_Step]:
        """A step takes one batch for each rank, and its gradient is that of the mean over all their nodes.

        Every rank draws the same batches, and a seed for each. So a batch does not depend on the number of ranks,
        and all ranks end an epoch with the same generator, which one checkpoint holds.
        """
        batches = torch.randperm(len(self.train.nodes)).split(self._batch_size)
        seeds = torch.randint(2**32, (len(batches),)).tolist()
        for first in range(0, len(batches), ranks.count()):
            step, mine = batches[first : first + ranks.count()], first + ranks.rank()
            if mine < len(batches):
                share = len(batches[mine]) / sum(map(len, step))
                yield _Step(batches[mine], seeds[mine], share * ranks.count())  # DDP divides by the number of ranks.
            else:  # A rank with no batch left must still take part in the step.
                yield _Step(step[0][:1], seeds[first], 0.0)

    def _draw(self, step: _Step) -> _Batch:
        generator = torch.Generator().manual_seed(step.seed)
        nodes, blocks = self.graph.draw(self.train.nodes[step.places], self.fanout, generator)
        return _Batch(step, self._features(nodes), blocks, generator)

    def _loss(self, network: nn.Module, batch: _Batch) -> Tensor:
        with seeded(batch.step.seed, self.device):
            torch.set_rng_state(batch.generator.get_state())  # Dropout goes on where the draws have stopped.
            logits = network(batch.x.to(self.device), [block.to(self.device) for block in batch.blocks])
        return self.train.batch(batch.step.places, self.device).loss(logits) * batch.step.weight

    def evaluate(self, model: nn.Module) -> Scores:
        """Computes only what the validation and test nodes depend on. The ranks take turns with the chunks."""
        ranks.copy_from_first(model.buffers())  # Batch norm's statistics have seen each rank's own last batch.
        logits = self._layerwise.output(self._on_blocks(model), self._evaluated, shared=ranks.count() > 1)
        nodes = self._evaluated[-1].nonzero().view(-1)
        valid, test = (part._replace(nodes=torch.searchsorted(nodes, part.nodes)) for part in (self.valid, self.test))
        return ranks.from_first(lambda: self._scores(logits, valid, test))

    def logits(self, model: nn.Module) -> Tensor:
        """Exact, and on the CPU. One rank may ask for them alone."""
        wanted = torch.zeros(self.graph.num_nodes, dtype=torch.bool)
        wanted[: self._num_labelled] = True
        return self._layerwise.output(self._on_blocks(model), self._layerwise.targets(wanted, len(self.fanout)))

    @cached_property
    def _evaluated(self) -> list[Tensor]:
        wanted = index_to_mask(torch.cat([self.valid.nodes, self.test.nodes]), self.graph.num_nodes)
        return self._layerwise.targets(wanted, len(self.fanout))

    @property
    def _layerwise(self) -> Layerwise:
        mapper = choose_map(self.device, self._mapped_bytes)
        return Layerwise(self.graph, self._features, self._sparse_features, self.device, self._disk, mapper)
