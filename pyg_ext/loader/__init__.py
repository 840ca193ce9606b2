"""PyG's neighbour sampling for homogeneous graphs, without pyg-lib or torch-sparse."""

from pyg_ext.loader.loaders import LinkNeighborLoader, NeighborLoader
from pyg_ext.loader.sampler import NeighborSampler

__all__ = ["LinkNeighborLoader", "NeighborLoader", "NeighborSampler"]
