"""Which task serves which data."""

from typing import Any

import torch
from torch_geometric.data import Data

from pyg_ext.datasets.mapped import MappedGraph
from pyg_ext.datasets.ogb import Molecules
from pyg_ext.training.graph_task import GraphTask
from pyg_ext.training.link_task import LinkTask
from pyg_ext.training.node_task import NodeTask
from pyg_ext.training.recipes import Recipe
from pyg_ext.training.sampled_task import SampledTask
from pyg_ext.training.task import Task


def task_for(data: Any, recipe: Recipe, device: torch.device) -> Task:
    """The task for a `Data` with labelled nodes, or for anything that `datasets.load` or `map_graph` returns."""
    if isinstance(data, Molecules):
        return GraphTask(data, recipe, device)
    if isinstance(data, Data) and "train_pos_edge_index" in data:
        return LinkTask(data, recipe, device)
    if isinstance(data, MappedGraph) or (isinstance(data, Data) and recipe.fanout is not None):
        return SampledTask(data, recipe, device)
    if isinstance(data, Data):
        return NodeTask(data, recipe, device)
    raise ValueError(f"data must be a PyG Data or come from pyg_ext.datasets.load, got a {type(data).__name__}")
