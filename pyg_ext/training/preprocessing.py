"""What a recipe does to a graph before the model sees it. A task does it once, and the model for any other caller."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import sort_edge_index, to_undirected

from pyg_ext.graph import check_edge_index
from pyg_ext.training.recipes import Recipe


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
    check_edge_index(edge_index)
    return to_undirected(edge_index.long(), weight, reduce="mean")  # Its sort key would overflow in int32.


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
        edges, mean = symmetrized(edge_index, weight)
        given, given_weight = sort_edge_index(edge_index.long(), weight)
        # Edges that need no change keep their order, which an explainer's mask follows.
        if not (torch.equal(edges, given) and (mean is None or torch.equal(mean, given_weight))):
            edge_index, weight = edges, mean
    return ((x, edge_index) if weight is None else (x, edge_index, weight)), options
