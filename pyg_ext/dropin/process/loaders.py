"""Turns PyG's loaders into ours. The classes themselves are patched, since their names may be bound anywhere."""

import functools
import importlib
from typing import SupportsIndex

import torch_geometric

from pyg_ext.dropin.process.patches import Patches


def patch(patches: Patches) -> None:
    """Ours are looked up on use: this runs as PyG's import ends, which may be in the midst of one of ours."""

    def iterator(self: torch_geometric.loader.DataLoader) -> object:
        return importlib.import_module("pyg_ext.loader").DataLoader._get_iterator(self)

    patches.set(torch_geometric.loader.DataLoader, "_get_iterator", iterator)
    _redirect(patches, torch_geometric.loader.NeighborLoader)
    _redirect(patches, torch_geometric.loader.LinkNeighborLoader)
    _redirect(patches, torch_geometric.sampler.NeighborSampler)


def _redirect(patches: Patches, stock: type) -> None:
    """An instance of `stock` becomes one of our subclass as it is built. Python can't undo a patch of `__new__`."""
    original = stock.__init__  # type: ignore[misc]

    @functools.wraps(original)
    def build(self: object, /, *args: object, **kwargs: object) -> None:
        ours, given = getattr(importlib.import_module("pyg_ext.loader"), stock.__name__), type(self)
        is_wanted = (given is stock or _needs_our_sampling(given)) and not _is_distributed(*args, **kwargs)
        if is_wanted and not isinstance(self, ours):
            self.__class__ = _with_ours(given, ours)  # type: ignore[arg-type]
            try:
                return ours.__init__(self, *args, **kwargs)
            except NotImplementedError:
                if not _pyg_samples():
                    raise
                self.__class__ = given
        return original(self, *args, **kwargs)

    patches.set(stock, "__init__", build)


def _pyg_samples() -> bool:
    return bool(torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE)


def _is_distributed(data: object = None, *args: object, **kwargs: object) -> bool:
    """PyG's distributed sampler builds a stock one for its partition, and hands what that keeps to pyg-lib."""
    return isinstance(data, tuple) and any(
        type(store).__module__.startswith("torch_geometric.distributed") for store in data
    )


def _needs_our_sampling(subclass: type) -> bool:
    """A loader's subclass builds our sampler by itself. A sampler's may lean on what PyG's keeps, if that can run."""
    return issubclass(subclass, torch_geometric.sampler.NeighborSampler) and not _pyg_samples()


@functools.cache
def _with_ours(given: type, ours: type) -> type:
    if issubclass(ours, given):
        return ours

    def reduce(self: object, protocol: SupportsIndex) -> tuple[object, ...]:
        """Pickle finds a class by its name, which is that of the user's."""
        return _new, (given, ours), *object.__reduce_ex__(self, 2)[2:]

    return type(given.__name__, (given, ours), {"__module__": given.__module__, "__reduce_ex__": reduce})


def _new(given: type, ours: type) -> object:
    return object.__new__(_with_ours(given, ours))
