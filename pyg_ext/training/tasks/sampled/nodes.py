"""Sampled training of GCN and GAT, on a graph in memory or in memory maps."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_ext.datasets.mapped import MappedGraph
from pyg_ext.datasets.source import MASKS
from pyg_ext.loader.arrays import as_tensor
from pyg_ext.loader.batches import select
from pyg_ext.nn import GAT, GCN
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.task import build_network
from pyg_ext.training.tasks.node_labels import require_tensors
from pyg_ext.training.tasks.nodes import model_features, model_graph
from pyg_ext.training.tasks.preprocessing import normalized, with_preprocessing
from pyg_ext.training.tasks.sampled.base import BlockTask
from pyg_ext.training.tasks.sampled.blocks import Neighborhoods, OnBlocks


class SampledTask(BlockTask):
    """Node classification on a graph with one type of node."""

    def __init__(self, data: Data | MappedGraph, recipe: Recipe, device: torch.device) -> None:
        if recipe.fanout is None:
            raise ValueError("A memory-mapped graph is trained on by sampling: give the recipe a fanout")
        is_gcn = recipe.model == "gcn"
        if isinstance(data, MappedGraph):
            if recipe.symmetrize and not data.symmetrized:
                raise ValueError("The recipe asks to symmetrize: call map_graph with symmetrize=True")
            self.x, self.graph = as_tensor(data.x), Neighborhoods((data.ptr, data.neighbor), is_gcn)
            labels = Data(evaluator=data.evaluator, **{key: as_tensor(getattr(data, key)) for key in ("y", *MASKS)})
            self._disk, self._mapped_bytes = data.folder.parent, data.x.nbytes + data.neighbor.nbytes
        else:
            require_tensors(data)
            self.x, labels = model_features(data.x, recipe.normalize_features), data
            self.graph = Neighborhoods.of_edges(len(self.x), is_gcn, *model_graph(data, recipe))
        self._sparse_features = self.x.is_sparse
        super().__init__(labels, len(self.x), recipe, device)

    def build_model(self) -> nn.Module:
        return with_preprocessing(build_network(self.recipe, self.x.size(1), self.num_outputs), self.recipe)

    def adopt(self, model: nn.Module) -> None:
        if not isinstance(model, GCN if self.recipe.model == "gcn" else GAT) or len(model.convs) != len(self.fanout):
            needed = f"a pyg_ext.nn.{self.recipe.model.upper()} of {len(self.fanout)} layers"
            raise ValueError(f"Sampled training with this recipe needs {needed}, got {model}")
        with_preprocessing(model, self.recipe)

    def _on_blocks(self, model: nn.Module) -> OnBlocks:
        return OnBlocks(model, self.recipe.node_dropout)

    def _features(self, nodes: Tensor) -> Tensor:
        x = select("x", self.x, nodes, 0).to(torch.get_default_dtype())
        return normalized(x) if self._disk and self.recipe.normalize_features else x
