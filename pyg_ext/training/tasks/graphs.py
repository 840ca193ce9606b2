"""Predicting properties of molecules, in batches."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch

from pyg_ext.datasets.ogb.graphs import Molecules
from pyg_ext.datasets.ogb.sets import ATOM_CATEGORIES, BOND_CATEGORIES
from pyg_ext.loader import DataLoader
from pyg_ext.nn.models.memory import LayerShape
from pyg_ext.nn.models.molecules import MoleculeGAT, MoleculeGCN
from pyg_ext.training.budget import message_bytes, require_room_for_rows
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.task import Scores, Task

# Enough molecules to hide the cost of a call. More only fall out of the processor's cache.
_EVALUATION_BATCH = 256


class GraphTask(Task):
    """Regression, or any number of yes-or-no questions, on molecules. Missing labels count for nothing."""

    def __init__(self, molecules: Molecules, recipe: Recipe, device: torch.device) -> None:
        self.molecules, self.recipe, self.device = molecules, recipe, device
        self.split, self.y, self.evaluator = molecules.get_idx_split(), molecules._data.y, molecules.evaluator
        self.metric, self.lower_is_better = self.evaluator.metric, self.evaluator.lower_is_better
        self.batch_size = recipe.batch_size_for(len(self.split["train"]))
        self.loss = F.mse_loss if self.metric == "RMSE" else F.binary_cross_entropy_with_logits

    def build_model(self) -> MoleculeGCN | MoleculeGAT:
        recipe = self.recipe
        shape = ATOM_CATEGORIES, BOND_CATEGORIES, recipe.hidden_channels, recipe.num_layers, self.y.size(1)
        if recipe.model == "gcn":
            return MoleculeGCN(*shape, recipe.dropout)
        return MoleculeGAT(
            *shape,
            recipe.dropout,
            heads=recipe.heads,
            attention_dropout=recipe.attention_dropout,
            value_dropout=recipe.value_dropout,
        )

    def require_room(self, model: nn.Module) -> None:
        flat, width, depth = self.molecules._data, self.recipe.hidden_channels, self.recipe.num_layers
        atoms, bonds = len(flat.x) // len(self.y), len(flat.edge_attr) // len(self.y)
        kept = 4 * atoms * 2 * depth * width  # in bytes: each layer's input and its norm's
        # GCN's messages pass through a ReLU, so backward needs them as it does those of one head.
        layer = LayerShape(width, width, self.recipe.heads if self.recipe.model == "gat" else 1, width)
        kept += message_bytes([layer] * depth, atoms + bonds, self.device)
        require_room_for_rows(model, kept, self.batch_size, "molecules", self.device)

    def losses(self, model: nn.Module) -> Iterator[Tensor]:
        train = self.split["train"]
        for batch in self._batches(train[torch.randperm(len(train))], self.batch_size):
            y = batch.y.view(-1)
            known = y.isfinite().nonzero().view(-1)
            if len(known) and len(batch.x) > 1:  # Batch norm needs two atoms.
                y, known = y[known].to(self.device), known.to(self.device)
                output = self._predict(model, batch).view(-1).index_select(0, known)
                yield self.loss(output, y.to(output.dtype))

    def evaluate(self, model: nn.Module) -> Scores:
        return Scores(self._score(model, self.split["valid"]), self._score(model, self.split["test"]))

    def _score(self, model: nn.Module, ids: Tensor) -> float:
        outputs = [self._predict(model, batch) for batch in self._batches(ids, _EVALUATION_BATCH)]
        return self.evaluator(self.y[ids], torch.cat(outputs))

    def _batches(self, ids: Tensor, size: int) -> DataLoader:
        # A loader draws a seed for its workers. From torch's own generator, that would change a stored run's course.
        return DataLoader(self.molecules, size, sampler=ids.tolist(), generator=torch.Generator())

    def _predict(self, model: nn.Module, batch: Batch) -> Tensor:
        tensors = batch.x, batch.edge_index, batch.edge_attr, batch.batch
        return model(*(tensor.to(self.device) for tensor in tensors), batch.num_graphs)
