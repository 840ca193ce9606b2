"""What a recipe does to a graph before the model sees it. A task does it once, and the model for any other caller."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import scatter

from pyg_ext.fusion.routing import kernels_for
from pyg_ext.graph import check_edge_index, derive
from pyg_ext.training.recipes.recipe import Recipe


class _Caller(threading.local):
    def __init__(self) -> None:
        self.has_preprocessed = False


_caller = _Caller()


def normalized(x: Tensor) -> Tensor:
    """Each row scaled so that its magnitudes sum to one. A sparse `x` stays sparse."""
    if x.layout == torch.strided:
        return F.normalize(x, p=1, dim=1)
    x = x.to_sparse_coo().coalesce()
    index, values = x.indices(), x.values()
    totals = values.new_zeros(len(x)).index_add(0, index[0], values.abs())
    values = values / totals.masked_fill(totals == 0, 1)[index[0]]
    return torch.sparse_coo_tensor(index, values, x.shape, is_coalesced=True, check_invariants=False)


def symmetrized(edge_index: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each edge once in each direction, in sorted order, with the mean of its weights."""
    edges, places = _merged(edge_index)
    return edges, _mean_weights(weight, places, edges.size(1))


def _merged(edge_index: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric edges, and the place among them of each given edge and then of its reverse.

    PyG's `to_undirected` branches on the indices, which would end a compiled or exported graph.
    """
    check_edge_index(edge_index)
    edge_index = edge_index.long()  # The keys would overflow in int32.
    count = F.pad(edge_index.flatten(), (0, 1)).max() + 1
    keys, places = (edge_index * count + edge_index.flip(0)).flatten().unique(return_inverse=True)
    return torch.stack([keys // count, keys % count]), places


def _merged_for_caller(edge_index: Tensor) -> tuple[Tensor, Tensor]:
    """The same, but edges that need no change keep their order, which an explainer's mask follows."""
    edges, places = _merged(edge_index)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or edges.shape != edge_index.shape:
        return edges, places
    order = places[: edges.size(1)]
    if (order.bincount() > 1).any():
        return edges, places
    return edges[:, order], order.argsort()[places]


def _mean_weights(weight: Tensor | None, places: Tensor, num_edges: int) -> Tensor | None:
    return None if weight is None else scatter(torch.cat([weight, weight]), places, dim_size=num_edges, reduce="mean")


def with_preprocessing(model: nn.Module, recipe: Recipe) -> nn.Module:
    """`model`, which now takes the data as the user has it. A hook leaves its class and `state_dict` as they are."""
    model.register_forward_pre_hook(partial(_preprocess, recipe), with_kwargs=True)
    return model


@contextmanager
def already_preprocessed() -> Iterator[None]:
    """In this block, models take their inputs as they come."""
    previous, _caller.has_preprocessed = _caller.has_preprocessed, True
    try:
        yield
    finally:
        _caller.has_preprocessed = previous


def _preprocess(
    recipe: Recipe, model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]] | None:
    if _caller.has_preprocessed:
        return None
    return _inputs(recipe, next(model.parameters()).dtype, *args, **kwargs)


def _inputs(
    recipe: Recipe,
    dtype: torch.dtype,
    /,
    x: Tensor,
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    **options: Tensor,
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    x = normalized(x.to(dtype)) if recipe.normalize_features else x.to(dtype)
    weight = None if edge_weight is None else edge_weight.to(dtype)
    if recipe.symmetrize:
        edge_index, places = _remembered(edge_index)
        weight = _mean_weights(weight, places, edge_index.size(1))
    return ((x, edge_index) if weight is None else (x, edge_index, weight)), options


def _remembered(edge_index: Tensor) -> tuple[Tensor, Tensor]:
    """Sorting costs ten times the model's own work, and a new result would miss the layers' cache too."""
    check_edge_index(edge_index)
    if (kernels := kernels_for(torch.empty(0, device=edge_index.device))) is None:
        return _merged_for_caller(edge_index)
    key = _merged_for_caller, torch.is_inference_mode_enabled()
    return derive(edge_index, key, partial(_merged_for_caller, edge_index), kernels)
