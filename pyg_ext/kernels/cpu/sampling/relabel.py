"""Numbers a piece's nodes in the order in which they first appear, in time and memory that follow their count.

The table holds indices into the part's keys. Those of earlier pieces count as free, so it is cleared only when it
grows. With a slot for every key, nothing is hashed.
"""

import numpy as np

from pyg_ext.kernels.cpu.language.jit import inline
from pyg_ext.kernels.cpu.language.structs import Int32s, Int64s
from pyg_ext.kernels.cpu.language.tiles import prefetch
from pyg_ext.kernels.cpu.sampling.state import Part, Walk

_DIRECT_SLOTS_PER_KEY = 8  # up to here, a slot for each possible key is faster than hashing
_CACHED_SLOTS = 1 << 18  # a table of this size stays in a core's cache
_CLEARED_PER_EDGE = 32  # slots that a part may clear for each edge of all its pieces
_PREFETCH_DISTANCE = 16
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


@inline
def count_slots(walk: Walk, part: Part, count: int) -> int:
    """For a piece of at most `count` nodes. A sparse table has fewer collisions, which no branch can predict."""
    if walk.num_keys <= max(_DIRECT_SLOTS_PER_KEY * count, min(_CLEARED_PER_EDGE * part.need.edges, _CACHED_SLOTS)):
        return walk.num_keys
    slots = 256
    while slots < max(2 * count, min(8 * count, _CACHED_SLOTS)):
        slots *= 2
    return min(max(slots, part.used.slots), walk.num_keys)


@inline
def relabel(walk: Walk, part: Part) -> None:
    """Replaces the ids that this hop found by their indices in the keys, to which it appends the new ones."""
    table, keys, found, floor = part.table, part.keys, part.found, part.first_node
    slots, count = part.need.slots, part.used.nodes
    mask = 0 if slots == walk.num_keys else slots - 1
    if slots > part.used.slots:
        part.used.slots, part.tabled = slots, floor
        for slot in range(slots):
            table[slot] = -1
    for node in range(count - 1, max(part.tabled, floor) - 1, -1):  # Of a seed's copies, the first has the last word.
        table[_slot_of(table, mask, keys, floor, keys[node])] = node

    for index in range(part.newest, part.used.runs):
        run = part.runs[index]
        first_key, stop, run.first_node = run.first_key, run.stop_edge, count
        if part.hop == walk.hops:
            run.stop_edge = _keep_known(part, mask, first_key, run.first_edge, stop)
        else:
            for at in range(run.first_edge, stop):
                if slots > _CACHED_SLOTS:
                    prefetch(table, _home(mask, first_key + found[min(at + _PREFETCH_DISTANCE, stop - 1)]))
                # Whether a key is new can't be predicted, so nothing branches on it.
                key = keys[count] = first_key + found[at]
                slot = _slot_of(table, mask, keys, floor, key)
                known = table[slot]
                is_new = (known - floor) >> 63
                found[at] = table[slot] = known + ((count - known) & is_new)
                count -= is_new
        run.stop_node = count
    part.used.nodes = part.tabled = count


@inline
def _keep_known(part: Part, mask: int, first_key: int, first: int, stop: int) -> int:
    """Drops the edges from nodes that the piece lacks. Gives the new end."""
    kept = first
    for at in range(first, stop):
        known = part.table[_slot_of(part.table, mask, part.keys, part.first_node, first_key + part.found[at])]
        part.found[kept], part.expanded[kept], part.entries[kept] = known, part.expanded[at], part.entries[at]
        kept += known >= part.first_node
    return kept


@inline
def _slot_of(table: Int32s, mask: int, keys: Int64s, floor: int, key: int) -> int:
    slot = _home(mask, key)
    while mask and (table[slot] >= floor) & (keys[max(table[slot], floor)] != key):
        slot = (slot + 1) & mask
    return slot


@inline
def _home(mask: int, key: int) -> int:
    """The product's highest bits are the well mixed ones. There are at most 2³² slots."""
    if not mask:
        return key
    high = (np.uint64(key) * _SCRAMBLE) >> np.uint64(32)
    return np.int64((high * np.uint64(mask + 1)) >> np.uint64(32))  # type: ignore[return-value]
