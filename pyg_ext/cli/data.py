"""The options of `train` that size a generated graph, and the data behind a set's name."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pyg_ext.training.recipes import Recipe

SYNTHETIC = "synthetic"
# The width and the classes are ogbn-products'.
_DEFAULTS = {"num_nodes": 10_000, "num_features": 100, "num_classes": 47}
_EDGES_PER_NODE = 50


def _option(text: str) -> Any:
    return Option(metavar="N", help=text, rich_help_panel="The synthetic graph")


NumNodes = Annotated[int | None, _option(f"Default: {_DEFAULTS['num_nodes']}.")]
NumEdges = Annotated[int | None, _option(f"Both directions count, so it is even. Default: {_EDGES_PER_NODE} a node.")]
NumFeatures = Annotated[int | None, _option(f"Default: {_DEFAULTS['num_features']}.")]
NumClasses = Annotated[int | None, _option(f"Default: {_DEFAULTS['num_classes']}.")]


def synthetic_sizes(dataset: str | None, **flags: int | None) -> dict[str, int] | None:
    """The generated graph's sizes, or None for other data."""
    given = {name: value for name, value in flags.items() if value is not None}
    if dataset is not None and dataset.lower() == SYNTHETIC:
        sizes = _DEFAULTS | given
        return {"num_edges": _EDGES_PER_NODE * sizes["num_nodes"], **sizes}
    if given:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} is for `train {SYNTHETIC}`: leave it out")
    return None


def named_data(dataset: str, root: Path | None, sizes: dict[str, int] | None, recipe: Recipe, device: Any) -> Any:
    from pyg_ext import datasets
    from pyg_ext.datasets import ogb_source
    from pyg_ext.training.preparing import prepare

    if sizes is not None:
        size = datasets.Size(*(sizes[f"num_{name}"] for name in ("nodes", "edges", "features", "classes")))
        return prepare(datasets.synthetic_source(size), recipe, device)
    if dataset in ogb_source.NAMES:
        return prepare(datasets.open_source(dataset, root), recipe, device)
    return datasets.load(dataset, root)
