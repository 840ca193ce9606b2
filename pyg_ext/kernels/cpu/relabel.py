"""Numbers keys in the order in which they first appear, in time and memory that follow their count."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_ext.graph import check_node_count
from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.layout import pointer
from pyg_ext.kernels.cpu.language.memory import empty
from pyg_ext.kernels.cpu.language.tiles import prefetch

_FREE = -1
_DIRECT = 0  # as the bits of a hash: each key is its own slot
_DIRECT_SLOTS_PER_KEY = 8  # up to here, a slot for each possible key is faster than hashing
_PREFETCH_DISTANCE = 16
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def relabel_(keys: Tensor, known: Tensor, span: int) -> Tensor:
    """Returns `known` followed by the keys that it lacks, and replaces each of `keys` by its first place there.

    Both are contiguous int64, with values from 0 to below `span`.
    """
    count = len(known) + len(keys)
    most = len(known) + min(len(keys), span)
    check_node_count(most, "nodes in one batch")
    merged, length = empty(torch.int64, most + 1), empty(torch.int64, 1)
    merged[: len(known)] = known
    bits = _DIRECT if span <= _DIRECT_SLOTS_PER_KEY * count else (2 * count + 1).bit_length()
    table = empty(torch.int32, span if bits == _DIRECT else 1 << bits).fill_(_FREE)
    _renumber(1, pointer(table), bits, pointer(keys), len(keys), pointer(merged), len(known), pointer(length))
    return merged[: int(length)].clone()


@kernel
def _renumber(part: int, table: Any, bits: int, keys: Any, count: int, merged: Any, known: int, length: Any) -> None:
    if bits == _DIRECT:
        length[0] = _renumber_directly(table, keys, count, merged, known)
    else:
        length[0] = _renumber_hashed(table, bits, keys, count, merged, known)


@inline
def _renumber_directly(table: Any, keys: Any, count: int, merged: Any, known: int) -> int:
    for place in range(known - 1, -1, -1):
        table[merged[place]] = place
    for at in range(count):
        # Whether a key is new can't be predicted, so nothing branches on it.
        key = merged[known] = keys[at]
        is_new = table[key] == _FREE
        keys[at] = table[key] = table[key] + is_new * (known - _FREE)
        known += is_new
    return known


@inline
def _renumber_hashed(table: Any, bits: int, keys: Any, count: int, merged: Any, known: int) -> int:
    for place in range(known - 1, -1, -1):
        prefetch(table, _home(merged[max(place - _PREFETCH_DISTANCE, 0)], bits))
        table[_slot_of(table, bits, merged, merged[place])] = place
    for at in range(count):
        prefetch(table, _home(keys[min(at + _PREFETCH_DISTANCE, count - 1)], bits))
        slot = _slot_of(table, bits, merged, keys[at])
        if table[slot] == _FREE:
            table[slot], merged[known] = known, keys[at]
            known += 1
        keys[at] = table[slot]
    return known


@inline
def _slot_of(table: Any, bits: int, merged: Any, key: int) -> int:
    slot = _home(key, bits)
    while table[slot] != _FREE and merged[table[slot]] != key:
        slot = (slot + 1) & ((1 << bits) - 1)
    return slot


@inline
def _home(key: int, bits: int) -> Any:
    return np.int64((np.uint64(key) * _SCRAMBLE) >> np.uint64(64 - bits))
