"""Constructors for PyG's own sampler and neighbour loaders, which make each new instance one of ours.

The classes stay the same objects, so it does not matter how or when a program imported them. An instance changes its
class, so it keeps working after the constructors are put back, and in a process that never replaced them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch_geometric.loader
import torch_geometric.sampler

from pyg_ext.loader.loaders import LinkNeighborLoader, NeighborLoader
from pyg_ext.loader.sampler import NeighborSampler


def constructors() -> dict[type, Callable[..., None]]:
    """For each of PyG's three classes, an `__init__` to put in place of the one that it has now."""
    pairs = {
        torch_geometric.sampler.NeighborSampler: NeighborSampler,
        torch_geometric.loader.NeighborLoader: NeighborLoader,
        torch_geometric.loader.LinkNeighborLoader: LinkNeighborLoader,
    }
    return {stock: _constructor(stock.__init__, ours) for stock, ours in pairs.items()}


def _constructor(original: Callable[..., None], ours: Any) -> Callable[..., None]:
    @functools.wraps(original)
    def construct(self: object, data: object, *args: object, **kwargs: object) -> None:
        # `torch_geometric.distributed` hands the sampler's private arrays to pyg-lib.
        if isinstance(data, tuple) and type(data[-1]).__module__.startswith("torch_geometric.distributed"):
            return original(self, data, *args, **kwargs)
        self.__class__ = _joined(type(self), ours)
        ours.__init__(self, data, *args, **kwargs)

    return construct


@functools.cache
def _joined(kind: type, ours: type) -> type:
    """Puts `ours` between a user's subclass and PyG's class."""
    if issubclass(kind, ours) or issubclass(ours, kind):
        return kind if issubclass(kind, ours) else ours

    def reduce(self: Any, protocol: int) -> tuple[object, ...]:  # Pickle could not find this class by its name.
        return _blank, (kind, ours), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (kind, ours), names | {"__reduce_ex__": reduce})


def _blank(kind: type, ours: type) -> object:
    return object.__new__(_joined(kind, ours))
