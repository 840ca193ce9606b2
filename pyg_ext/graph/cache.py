"""Remembers what was derived from an index tensor, for as long as its memory lives and its contents stand."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

Derived = TypeVar("Derived")

# Slices of one long-lived tensor share its storage, and must not pile up.
MAX_ENTRIES_PER_STORAGE = 16


class Witness(Protocol):
    """Tells whether a tensor still holds what it held. Each back end has its own way."""

    def fingerprint(self, index: Tensor) -> Any: ...

    def unchanged(self, index: Tensor, fingerprint: Any) -> bool: ...


class _Entry(NamedTuple):
    fingerprint: Any
    value: Any


# Keyed by storage, because a view such as `adjacency.indices()` is a new tensor each time.
_entries: "weakref.WeakKeyDictionary[Any, dict[Hashable, _Entry]]" = weakref.WeakKeyDictionary()


def derive(index: Tensor, recipe: Hashable, build: Callable[[], Derived], witness: Witness) -> Derived:
    """Returns `build()`, from the cache if `index` and `recipe` are as they were.

    The result must not refer to the memory of `index`, or neither would ever be freed.
    """
    entries = _entries.setdefault(index.untyped_storage(), {})
    key = (recipe, index.storage_offset(), index.shape, index.stride(), index.dtype)
    entry = entries.pop(key, None)  # and back in below, as the most recently used
    if entry is None or not witness.unchanged(index, entry.fingerprint):
        entry = _Entry(witness.fingerprint(index), build())
    entries[key] = entry
    for oldest in list(entries)[:-MAX_ENTRIES_PER_STORAGE]:
        entries.pop(oldest, None)
    return entry.value
