"""Published data sets and generated graphs, as PyG objects with their split."""

from typing import TYPE_CHECKING

from pyg_ext.datasets.catalog import NAMES, canonical_name, load, open_source
from pyg_ext.datasets.files import DatasetError
from pyg_ext.lazy import moved, on_first_use

if TYPE_CHECKING:
    from pyg_ext.datasets.mapped import MappedGraph, map_graph
    from pyg_ext.datasets.source import Size, Source
    from pyg_ext.datasets.synthetic import synthetic_graph, synthetic_source

__all__ = [
    "NAMES",
    "DatasetError",
    "MappedGraph",
    "Size",
    "Source",
    "canonical_name",
    "load",
    "map_graph",
    "open_source",
    "synthetic_graph",
    "synthetic_source",
]

__getattr__ = on_first_use(
    __name__,
    MappedGraph="mapped",
    map_graph="mapped",
    Size="source",
    Source="source",
    synthetic_graph="synthetic",
    synthetic_source="synthetic",
)

# A set that version 0.1.0 loaded and pickled names these.
moved(f"{__name__}.ogb_scores", f"{__name__}.ogb", OgbEvaluator="scores")
moved(f"{__name__}.ogb_sets", f"{__name__}.ogb", OgbSet="sets")
