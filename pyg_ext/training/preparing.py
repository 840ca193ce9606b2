"""Brings a large node set into the form that a recipe trains on."""

import torch
from torch_geometric.data import Data

from pyg_ext.datasets import MappedGraph, Source, map_graph
from pyg_ext.training.budget import require_room_for_graph
from pyg_ext.training.recipes import Recipe, refuse_whole_graph_fields


def prepare(source: Source, recipe: Recipe, device: torch.device) -> Data | MappedGraph:
    """Memory maps for a recipe that samples. Otherwise the whole graph, unless training on it could not fit."""
    if recipe.fanout is not None:
        refuse_whole_graph_fields(recipe)
        return map_graph(source, recipe.symmetrize)
    if source.load is None:
        raise ValueError(f"{source.name} can't be loaded whole: give the recipe a fanout")
    require_room_for_graph(recipe, source.size, device, loaded=False)
    return source.load()
