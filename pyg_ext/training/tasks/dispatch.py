"""Which task serves which data."""

from typing import Any

import torch
from torch_geometric.data import Data, HeteroData

from pyg_ext.datasets.mapped import MappedGraph
from pyg_ext.datasets.ogb.graphs import Molecules
from pyg_ext.training import ranks
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.recipes.requirements import require_applicable
from pyg_ext.training.task import Task
from pyg_ext.training.tasks.graphs import GraphTask
from pyg_ext.training.tasks.links import LinkTask
from pyg_ext.training.tasks.nodes import NodeTask
from pyg_ext.training.tasks.sampled.nodes import SampledTask
from pyg_ext.training.tasks.sampled.typed import TypedTask


def task_for(data: Any, recipe: Recipe, device: torch.device) -> Task:
    """The task for anything that `fit` takes, once it is clear that `recipe` suits it and that a step fits."""
    if isinstance(data, Task):
        return data
    ranks.require_sampling(recipe)
    task = _new_task(data, recipe, device)
    with torch.device("meta"):  # The weights alone may be too large.
        model = task.build_model()
    task.require_room(model)
    return task


def _new_task(data: Any, recipe: Recipe, device: torch.device) -> Task:
    if isinstance(data, Molecules):
        require_applicable(recipe, "molecules")
        return GraphTask(data, recipe, device)
    if isinstance(data, HeteroData):
        require_applicable(recipe, "typed graphs")
        return TypedTask(data, recipe, device)
    if isinstance(data, Data) and "train_pos_edge_index" in data:
        require_applicable(recipe, "links")
        return LinkTask(data, recipe, device)
    if isinstance(data, Data | MappedGraph):
        require_applicable(recipe, "nodes")
        return (SampledTask if recipe.fanout or isinstance(data, MappedGraph) else NodeTask)(data, recipe, device)
    raise ValueError(f"data must be a PyG Data or come from pyg_ext.datasets.load, got a {type(data).__name__}")
