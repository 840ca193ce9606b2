"""Published data sets and generated graphs, as PyG objects with their split."""

import importlib
from typing import TYPE_CHECKING, Any

from pyg_ext.datasets.catalog import NAMES, canonical_name, load, open_source
from pyg_ext.datasets.files import DatasetError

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

# Loaded on first use, so that the command can refuse a wrong name without waiting for torch.
_MODULES = {
    "MappedGraph": "mapped",
    "Size": "source",
    "Source": "source",
    "map_graph": "mapped",
    "synthetic_graph": "synthetic",
    "synthetic_source": "synthetic",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
