"""What the sampling kernels read, and where they keep their progress."""

from ctypes import Structure
from typing import Annotated, Any

import numpy as np

from pyg_ext.kernels.cpu.language.jit import inline
from pyg_ext.kernels.cpu.language.structs import Bytes, Int32s, Int64s, struct, view

ALL = -1  # as a fan-out
NONE = -1  # as a run, or as a relation

# Why a part has stopped.
DONE, FULL, SHARED_DRAW, BAD_SEED, BAD_OFFSETS, BAD_NEIGHBOR, BAD_EDGE = range(7)


@struct
class Relation(Structure):
    """An edge type, as a CSR whose rows are targets. Each array has its element's size, which is 0 if it is absent."""

    source: int
    target: int
    first_key: int  # of the source type. A node's key is its id plus the node counts of the types before its own.
    num_sources: int
    num_entries: int
    ptr: Bytes
    ptr_size: int
    neighbor: Bytes
    neighbor_size: int
    edge: Bytes
    edge_size: int
    time: Int64s  # of each entry, rising within a row
    time_size: int
    weight: Bytes
    weight_size: int


@struct
class Seeds(Structure):
    node_type: int
    first_key: int
    num_nodes: int
    count: int
    ids: Int64s
    times: Int64s


@struct
class Run(Structure):
    kind: int  # hop × relations + relation, or NONE for seeds
    node_type: int
    first_key: int
    root: int  # the piece of a disjoint batch; or else, for seeds, which of the `Seeds`
    parent: int
    first_node: int
    stop_node: int
    first_edge: int
    stop_edge: int
    child: int  # the first run that grew from it
    sibling: int  # the next one that grew from its parent
    node_place: int  # among the batch's nodes of its type
    edge_place: int


@struct
class Span(Structure):
    """A node's entries, of which `count` are to be drawn into the edges from `first` on."""

    relation: int
    position: int  # among the nodes that the piece expands in this hop
    start: int
    degree: int
    first: int
    count: int


@struct
class Place(Structure):
    """A run, in the batch's order."""

    part: int
    run: int
    child: int  # its first one that has no place yet
    kind: int  # of that child


@struct
class Sizes(Structure):
    nodes: int
    edges: int
    runs: int
    spans: int
    slots: int  # of the table of nodes
    seen: int  # of a draw's scratch


@struct
class Part(Structure):
    status: int
    culprit: int  # the relation or the seeds that a fault is in
    value: int  # the id that is at fault
    stage: int
    piece: int
    time: int  # of the piece's seed
    hop: int
    first_run: int  # of the piece
    frontier: int  # the first run of the hop before
    newest: int  # the first run of this hop
    first_node: int  # of the piece
    tabled: int  # how many nodes have been entered in the table
    used: Annotated[Any, Sizes]
    need: Annotated[Any, Sizes]
    room: Annotated[Any, Sizes]
    keys: Int64s  # for each node
    places: Int32s
    entries: Int64s  # for each edge: its entry in the CSR, and then its id
    found: Int32s  # its source's id, and then that node's index in `keys`
    expanded: Int32s  # its target's index in `keys`
    runs: Annotated[Any, Run]
    spans: Annotated[Any, Span]
    table: Int32s
    seen: Int64s


@struct
class Output(Structure):
    """The batch's arrays for a node type or a relation."""

    ids: Int64s
    first: Int64s  # the nodes' pieces, or the ends that the edges found
    second: Int64s  # the ends that were expanded


@struct
class Walk(Structure):
    """One batch."""

    num_types: int
    num_keys: int
    num_relations: int
    relations: Annotated[Any, Relation]
    num_groups: int
    groups: Annotated[Any, Seeds]
    hops: int
    fanouts: Int64s  # [hops, relations]
    random: Int64s  # [hops]
    replace: int
    disjoint: int
    induced: int  # If so, one more step finds the edges among all of a piece's nodes.
    last: int
    temporal: int
    num_pieces: int
    num_parts: int
    parts: Annotated[Any, Part]
    shared_from: int  # the edges from which a hop stops, for all threads to draw it
    order: Annotated[Any, Place]
    num_runs: int
    counts: Int64s  # [types + relations, hops + 2]: for the seeds and each hop, and in all
    outputs: Annotated[Any, Output]  # [types + relations]


@inline
def read(array: Bytes, size: int, at: int) -> int:
    """An int32 or int64, so that one compiled kernel serves every graph. An absent array holds its own indices."""
    if size == 4:
        return np.int64(view(array, np.int32)[at])  # type: ignore[return-value]
    return view(array, np.int64)[at] if size else at


@inline
def fail(part: Part, status: int, culprit: int, value: int) -> None:
    part.status, part.culprit, part.value = status, culprit, value
