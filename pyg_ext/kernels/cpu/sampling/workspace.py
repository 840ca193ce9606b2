"""Launches the sampling kernels, and owns their memory."""

from array import array
from collections.abc import Sequence
from ctypes import Array, addressof, sizeof
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_ext.graph import check_ids, check_node_count
from pyg_ext.kernels.cpu.language.memory import empty
from pyg_ext.kernels.cpu.language.structs import reference
from pyg_ext.kernels.cpu.language.threads import count_parts
from pyg_ext.kernels.cpu.sampling import state
from pyg_ext.kernels.cpu.sampling.draws import draw_together, look_up_together
from pyg_ext.kernels.cpu.sampling.hops import grow
from pyg_ext.kernels.cpu.sampling.output import arrange, write

_EDGE_COST = 16  # in floats
_SHARED_EDGES = 1 << 14  # from here on, a hop is worth stopping for, to share its draws
_NEVER = 2**63 - 1
_KEPT_BYTES = 256 << 20  # of buffers, between batches
_LEAST_ROOM = 1 << 10
# For each of a part's `Sizes`, the buffers that have so many elements, and an element's bytes.
_BUFFERS = {
    "nodes": {"keys": 8, "places": 4},
    "edges": {"entries": 8, "found": 4, "expanded": 4},
    "runs": {"runs": sizeof(state.Run)},
    "spans": {"spans": sizeof(state.Span)},
    "slots": {"table": 4},
    "seen": {"seen": 8},
}


class Edges(NamedTuple):
    """An edge type as a CSR whose rows are targets, in contiguous arrays of 4- or 8-byte numbers on the CPU."""

    source: int
    target: int
    ptr: Tensor | None  # None if each row has one entry
    neighbor: Tensor
    edge: Tensor | None = None  # None if each edge's id is its place
    time: Tensor | None = None  # int64, for each entry, rising within a row
    weight: Tensor | None = None  # for each entry
    label: str = ""  # ends its name in errors


class Sample(NamedTuple):
    """Each list has an entry for each node type, or for each relation."""

    node: list[Tensor]
    batch: list[Tensor]  # empty unless the batch is disjoint
    node_counts: list[list[int]]
    edge_index: list[Tensor]
    edge: list[Tensor]
    edge_counts: list[list[int]]


class Workspace:
    """Samples one graph, for one caller at a time. Its buffers are kept, because new pages cost more than the draws.

    Args:
        num_nodes: For each node type.
        labels: For each node type, what ends its name in errors.
        backward: Whether the ends that are found go in the second row of `edge_index`.
    """

    def __init__(self, num_nodes: list[int], labels: list[str], relations: list[Edges], backward: bool = False) -> None:
        self._num_nodes, self._labels, self._relations, self._backward = num_nodes, labels, relations, backward
        self._first_keys = [0, *accumulate(num_nodes)]
        self._arrays = [x for relation in relations for x in relation if isinstance(x, Tensor)]
        self._addresses: list[int] = []
        self._walk = state.Walk(len(num_nodes), self._first_keys[-1], len(relations))
        self._argument = reference(self._walk)
        self._edges_per_piece = 64  # in the batch before, which decides how many threads to use
        self._order: Array[state.Place]
        self._make_parts(1)

    def sample(
        self,
        seeds: Sequence[tuple[int, Tensor, Tensor | None]],
        random: Tensor,
        hops: int,
        fanouts: "array[int]",
        replace: bool = False,
        disjoint: bool = False,
        induced: bool = False,
        last: bool = False,
    ) -> Sample:
        """`seeds` has node types with their ids and times, and `random` a number for each hop: all contiguous int64.

        `fanouts` is `[hops, relations]`, of type "q". If any relation has times, so have the seeds, and the batch is
        disjoint.
        """
        walk = self._walk
        # `share_memory_` moves a tensor, and torch calls it on whatever goes to a spawned worker.
        if (addresses := [x.data_ptr() for x in self._arrays]) != self._addresses:
            self._describe_relations()
            self._addresses = addresses
        groups, num_seeds = array("q"), 0
        for kind, ids, times in seeds:
            count, time = ids.numel(), 0 if times is None else times.data_ptr()
            groups.extend((kind, self._first_keys[kind], self._num_nodes[kind], count, ids.data_ptr(), time))
            walk.temporal, num_seeds = times is not None, num_seeds + count
        walk.groups, walk.num_groups, walk.random = groups.buffer_info()[0], len(seeds), random.data_ptr()
        walk.hops, walk.replace, walk.disjoint, walk.induced, walk.last = hops, replace, disjoint, induced, last
        walk.fanouts, walk.num_pieces = fanouts.buffer_info()[0], num_seeds if disjoint else 1

        threads = torch.get_num_threads()
        if threads > len(self._parts):
            self._make_parts(threads)
        walk.shared_from = _NEVER if disjoint or threads == 1 else _SHARED_EDGES
        walk.num_parts = count_parts(_EDGE_COST * self._edges_per_piece * num_seeds) if disjoint else 1
        self._grow(walk.num_parts)
        sample = self._collect(hops, disjoint)
        if self._held > _KEPT_BYTES:
            self._make_parts(1)
        return sample

    def _grow(self, parts: int) -> None:
        resume = False
        while True:
            grow(parts, self._argument, resume)
            stopped = [index for index in range(parts) if self._parts[index].status != state.DONE]
            if not stopped:
                return
            for index in stopped:
                if self._parts[index].status == state.FULL:
                    self._reserve(index)
                elif self._parts[index].status == state.SHARED_DRAW:
                    self._draw_together()
                else:
                    self._refuse(self._parts[index])
            resume = True

    def _draw_together(self) -> None:
        threads = count_parts(_EDGE_COST * self._used[0].edges)
        for index in range(1, threads):
            self._parts[index].status, self._need[index].seen = state.DONE, self._need[0].seen
            self._reserve(index, ("seen",))
        if self._used[0].spans:
            draw_together(threads, threads, self._argument)
        look_up_together(threads, threads, self._argument)
        for part in self._parts[:threads]:
            if part.status not in (state.DONE, state.SHARED_DRAW):
                self._refuse(part)

    def _collect(self, hops: int, disjoint: bool) -> Sample:
        walk, types, width = self._walk, len(self._num_nodes), hops + 2
        walk.num_runs = runs = sum([used.runs for used in self._used[: walk.num_parts]])
        if runs > len(self._order):
            self._order = (state.Place * (2 * runs))()
            walk.order = addressof(self._order)
        counts = array("q", bytes(8 * width * (types + len(self._relations))))
        walk.counts = counts.buffer_info()[0]
        arrange(1, self._argument)

        sample, outputs, listed = Sample([], [], [], [], [], []), array("q"), counts.tolist()
        for first in range(0, types * width, width):
            sample.node_counts.append(listed[first : first + width - 1])
            sample.node.append(ids := empty(torch.int64, count := listed[first + width - 1]))
            if disjoint:
                sample.batch.append(empty(torch.int64, count))
            outputs.extend((ids.data_ptr(), sample.batch[-1].data_ptr() if disjoint else 0, 0))
        for first in range(types * width, len(listed), width):
            sample.edge_counts.append(listed[first + 1 : first + width - 1])
            sample.edge.append(ids := empty(torch.int64, count := listed[first + width - 1]))
            sample.edge_index.append(ends := empty(torch.int64, 2, count))
            top, bottom = ends.data_ptr(), ends.data_ptr() + 8 * count
            outputs.extend((ids.data_ptr(), bottom, top) if self._backward else (ids.data_ptr(), top, bottom))
        walk.outputs, totals = outputs.buffer_info()[0], listed[width - 1 :: width]
        nodes, edges = sum(totals[:types]), sum(totals[types:])
        threads = walk.num_parts if walk.num_parts > 1 else count_parts(4 * (nodes + edges))
        write(threads, threads, self._argument)
        if disjoint and walk.num_pieces:
            self._edges_per_piece = 1 + edges // walk.num_pieces
        return sample

    def _describe_relations(self) -> None:
        self._described = array("q")
        for edges in self._relations:
            first_key, sources = self._first_keys[edges.source], self._num_nodes[edges.source]
            self._described.extend((edges.source, edges.target, first_key, sources, len(edges.neighbor)))
            for x in (edges.ptr, edges.neighbor, edges.edge, edges.time, edges.weight):
                self._described.extend((0, 0) if x is None else (x.data_ptr(), x.element_size()))
        self._walk.relations = self._described.buffer_info()[0]

    def _make_parts(self, count: int) -> None:
        """With no buffers yet."""
        self._block = (state.Part * count)()
        self._parts = list(self._block)
        # Each is an allocation of its own, padded, so that no two threads write to one cache line.
        self._used, self._need, self._room = ([(state.Sizes * 4)()[0] for _ in range(count)] for _ in range(3))
        for part, *sizes in zip(self._parts, self._used, self._need, self._room, strict=True):
            part.used, part.need, part.room = map(addressof, sizes)
        self._walk.parts, self._order = addressof(self._block), (state.Place * 0)()
        self._buffers: dict[tuple[int, str], Tensor] = {}
        self._held = 0

    def _reserve(self, index: int, sizes: Sequence[str] = tuple(_BUFFERS)) -> None:
        """Grows a part's buffers to what it needs, and keeps their contents."""
        for size in sizes:
            need, room = max(getattr(self._need[index], size), 1), getattr(self._room[index], size)
            if need <= room:
                continue
            if size == "nodes":
                check_node_count(need, "nodes in one batch")
            need = max(need + need // 4, 2 * room, _LEAST_ROOM)
            need = min(need, 2**31 - 1) if size == "nodes" else need
            grown = {name: empty(torch.uint8, need * width) for name, width in _BUFFERS[size].items()}
            for name, buffer in grown.items():
                if (old := self._buffers.get((index, name))) is not None:
                    buffer[: len(old)] = old
                self._buffers[index, name] = buffer
                self._held += (need - room) * _BUFFERS[size][name]
                setattr(self._parts[index], name, buffer.data_ptr())
            setattr(self._room[index], size, need)

    def _refuse(self, part: state.Part) -> None:
        value = torch.tensor(part.value, device="cpu")
        if part.status == state.BAD_SEED:
            check_ids(value, self._num_nodes[part.culprit], "seed", f"nodes{self._labels[part.culprit]}")
        edges = self._relations[part.culprit]
        if part.status == state.BAD_NEIGHBOR:
            check_ids(value, self._num_nodes[edges.source], "neighbor", f"nodes{self._labels[edges.source]}")
        if part.status == state.BAD_EDGE:
            check_ids(value, len(edges.neighbor), "edge", f"edges{edges.label}")
        assert edges.ptr is not None
        first, stop = edges.ptr[part.value : part.value + 2].tolist()
        raise ValueError(
            f"'ptr' gives node {part.value} the entries from {first} to {stop}, but there are {len(edges.neighbor)} "
            f"edges{edges.label}: it must never fall, and stay between 0 and that number"
        )
