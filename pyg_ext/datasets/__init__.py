"""Published data sets and generated graphs, as PyG objects with their split."""

from pyg_ext.datasets.catalog import NAMES, canonical_name, load
from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.synthetic import synthetic_graph

__all__ = ["NAMES", "DatasetError", "canonical_name", "load", "synthetic_graph"]
