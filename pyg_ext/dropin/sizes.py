"""Tells from a call's arguments how large its graph is. Small calls pay for this, so it must be quick."""

import dataclasses
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from types import NoneType, SimpleNamespace

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedTensorMixin
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

from pyg_ext import internals

_MAX_NESTING = 4
_MAX_ITEMS = 64  # of one container
_MAX_INDEX_ROWS = 4  # a matrix of integers with more holds tokens or features
_INDEX_DTYPES = (torch.int64, torch.int32)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_BOOKKEEPING = frozenset((OrderedDict, dict, set, bool, int, float, str, NoneType))  # most attributes of a module


def count_edges(module: Module, arguments: Iterable[object], counts_rows: bool) -> int:
    """The length of the longest index among `arguments`, and among what `module` itself holds.

    With `counts_rows` any tensor among the arguments counts, since a layer may build its graph from it.
    """
    if torch.jit.is_tracing():  # sizes are tensors then, and no call is captured
        return sys.maxsize
    held = [value for value in vars(module).values() if type(value) not in _BOOKKEEPING]
    held += module._buffers.values()
    return max(_longest(arguments, counts_rows, 0), _longest(held, False, 0))


def _longest(items: Iterable[object], counts_rows: bool, depth: int) -> int:
    longest = 0
    for item in items:
        if (contents := _contents_of(type(item))) is None:  # type: ignore[arg-type]
            continue
        if isinstance(item, Tensor):
            length = _length(item, counts_rows)
        else:
            length = depth < _MAX_NESTING and _longest(islice(contents(item), _MAX_ITEMS), counts_rows, depth + 1)
        if length > longest:
            longest = length
    return longest


def _length(x: Tensor, counts_rows: bool) -> int:
    if x.layout in _SPARSE:
        return internals.num_entries(x)
    if not (counts_rows or x.dtype in _INDEX_DTYPES) or x.is_nested or not (shape := x.shape):
        return 0
    length = max(shape)
    return length if counts_rows or x.numel() <= _MAX_INDEX_ROWS * length else 0


@functools.lru_cache(maxsize=256)
def _contents_of(kind: type) -> Callable[..., Iterable[object]] | None:
    """How to look into an object of this type, if it can hold an index."""
    if issubclass(kind, (Tensor, tuple, list)):
        return None if issubclass(kind, UninitializedTensorMixin) else iter
    if issubclass(kind, BaseData):
        return lambda data: [value for store in data.stores for value in store._mapping.values()]
    if issubclass(kind, Mapping):
        return lambda mapping: mapping.values()
    if issubclass(kind, SparseTensor):
        return lambda matrix: [matrix.storage.col()]
    if dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace):
        return lambda record: getattr(record, "__dict__", {}).values()
    return None
