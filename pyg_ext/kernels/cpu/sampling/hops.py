"""Takes each piece through its hops: measure, draw, look up and relabel."""

from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.structs import Int64s
from pyg_ext.kernels.cpu.language.tiles import prefetch
from pyg_ext.kernels.cpu.sampling.draws import draw, look_up
from pyg_ext.kernels.cpu.sampling.relabel import count_slots, relabel
from pyg_ext.kernels.cpu.sampling.state import (
    ALL,
    BAD_OFFSETS,
    BAD_SEED,
    DONE,
    FULL,
    NONE,
    SHARED_DRAW,
    Part,
    Run,
    Walk,
    fail,
    read,
)

_SEED, _MEASURE, _RELABEL = range(3)  # the stages at which a part can go on
_BLOCKS_PER_PART = 4  # Pieces are dealt out in blocks, because a batch's first seeds may be unlike its last.
_PREFETCH_DISTANCE = 8


@kernel
def grow(index: int, walk: Walk, resume: bool) -> None:
    """Runs until the part is done, or its status says why not."""
    part, block = walk.parts[index], max(walk.num_pieces // (_BLOCKS_PER_PART * walk.num_parts), 1)
    used, need = part.used, part.need
    if not resume:
        part.stage, part.piece, part.tabled = _SEED, index * block, 0
        used.nodes = used.edges = used.runs = used.slots = need.edges = need.spans = need.slots = need.seen = 0
    part.status = DONE
    while part.status == DONE and part.piece < walk.num_pieces:
        if part.stage == _SEED:
            _plant(walk, part)
        elif part.stage == _RELABEL:
            relabel(walk, part)
            part.stage, part.hop, part.frontier = _MEASURE, part.hop + 1, part.newest
        elif part.hop == walk.hops + walk.induced:
            part.stage, part.piece = _SEED, part.piece + 1
            part.piece += 0 if part.piece % block else (walk.num_parts - 1) * block
        else:
            before = used.edges
            _measure(walk, part)
            if part.status == DONE and used.edges - before >= walk.shared_from:
                part.status = SHARED_DRAW
            elif part.status == DONE:
                draw(walk, part, part.seen, 0, 1)
                look_up(walk, part, part, 0, 1)


@inline
def _plant(walk: Walk, part: Part) -> None:
    """Starts a piece, with a run for each type of its seeds."""
    used, need, before = part.used, part.need, 0
    need.nodes, need.runs = used.nodes + 1, used.runs + walk.num_groups
    for index in range(walk.num_groups):
        need.nodes += 1 if walk.disjoint else walk.groups[index].count
    if need.nodes > part.room.nodes or need.runs > part.room.runs:
        part.status = FULL
        return
    part.first_node, part.first_run, part.frontier = used.nodes, used.runs, used.runs
    part.stage, part.hop = _MEASURE, 0
    for index in range(walk.num_groups):
        seeds = walk.groups[index]
        first, stop = (part.piece - before, part.piece - before + 1) if walk.disjoint else (0, seeds.count)
        before += seeds.count
        if first < 0 or stop > seeds.count:
            continue
        run = part.runs[used.runs]
        _start(run, NONE, seeds.node_type, seeds.first_key, part.piece if walk.disjoint else index, NONE, 0, 0)
        run.first_node, run.stop_node = used.nodes, used.nodes + stop - first
        for at in range(first, stop):
            if not 0 <= seeds.ids[at] < seeds.num_nodes:
                return fail(part, BAD_SEED, seeds.node_type, seeds.ids[at])
            part.keys[run.first_node + at - first] = seeds.first_key + seeds.ids[at]
        used.nodes, used.runs = run.stop_node, used.runs + 1
        if walk.temporal:
            part.time = seeds.times[first]


@inline
def _measure(walk: Walk, part: Part) -> None:
    """Makes a hop's runs. It picks each node's leading entries, and lists a span where those are not the answer.

    Past the end of a buffer it only counts, so that it can say how much room it needs.
    """
    used, need, room, is_induced = part.used, part.need, part.room, part.hop == walk.hops
    keys, entries, expanded, edge_room, replace = part.keys, part.entries, part.expanded, room.edges, walk.replace
    edges, runs, spans, widest, position = used.edges, used.runs, 0, 0, 0
    for which in range(walk.num_relations):
        relation, kind = walk.relations[which], part.hop * walk.num_relations + which
        fanout = ALL if is_induced else walk.fanouts[kind]
        for parent in range(part.first_run if is_induced else part.frontier, used.runs):
            run = part.runs[parent]
            if run.node_type != relation.target or fanout == 0:
                continue
            ptr, size, num_entries, timed = relation.ptr, relation.ptr_size, relation.num_entries, relation.time_size
            first_edge, first_key, stop_node = edges, run.first_key, run.stop_node
            neighbors, neighbor_size = relation.neighbor, relation.neighbor_size
            for at in range(run.first_node, stop_node):
                prefetch(ptr, size * (keys[min(at + _PREFETCH_DISTANCE, stop_node - 1)] - first_key))
                node = keys[at] - first_key
                start, stop = read(ptr, size, node), read(ptr, size, node + 1)
                if not 0 <= start <= stop <= num_entries:
                    return fail(part, BAD_OFFSETS, which, node)
                if timed:
                    stop = _first_later(relation.time, start, stop, part.time)
                    start = max(start, stop - fanout) if walk.last and fanout != ALL else start
                prefetch(neighbors, neighbor_size * start)
                degree = stop - start
                count = degree if fanout == ALL else fanout * (degree > 0) if replace else min(degree, fanout)
                if edges + count <= edge_room:
                    for turn in range(count):
                        entries[edges + turn], expanded[edges + turn] = start + turn, at
                if count < degree or (replace and count and fanout != ALL):
                    if spans < room.spans:
                        span = part.spans[spans]
                        span.relation, span.position, span.start, span.degree = which, position, start, degree
                        span.first, span.count = edges, count
                    spans, widest = spans + 1, max(widest, count)
                edges, position = edges + count, position + 1
            if edges > first_edge:
                if runs < room.runs:
                    new = part.runs[runs]
                    _start(new, kind, relation.source, relation.first_key, run.root, parent, first_edge, edges)
                runs += 1

    most = 0 if is_induced else min(edges - used.edges, walk.num_keys)  # of new nodes
    need.nodes, need.edges, need.runs, need.spans, need.seen = used.nodes + most + 1, edges, runs, spans, 256
    need.slots = count_slots(walk, part, used.nodes - part.first_node + most)
    while need.seen < 4 * widest and not replace:
        need.seen *= 2
    lacking = (need.nodes > room.nodes) | (edges > room.edges) | (runs > room.runs) | (spans > room.spans)
    if lacking | (need.slots > room.slots) | (need.seen > room.seen):
        part.status = FULL
    else:
        part.stage, part.newest = _RELABEL, used.runs
        used.edges, used.runs, used.spans, used.seen = edges, runs, spans, need.seen


@inline
def _start(run: Run, kind: int, node_type: int, key: int, root: int, parent: int, first: int, stop: int) -> None:
    run.kind, run.node_type, run.first_key, run.root, run.parent = kind, node_type, key, root, parent
    run.first_edge, run.stop_edge, run.child = first, stop, NONE


@inline
def _first_later(times: Int64s, start: int, stop: int, time: int) -> int:
    if start == stop or times[stop - 1] <= time:
        return stop
    length = stop - start
    while length > 1:
        half = length >> 1
        start, length = start + half * (times[start + half - 1] <= time), length - half
    return start
