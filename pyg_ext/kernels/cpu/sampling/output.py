"""Puts the parts' runs in the batch's order, and copies them out."""

from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.structs import Int64s
from pyg_ext.kernels.cpu.sampling.state import NONE, Part, Place, Run, Walk


@kernel
def arrange(_: int, walk: Walk) -> None:
    """Orders the runs by hop, then by relation, then as their parents. That is pyg-lib's order."""
    order, stop = walk.order, 0
    for index in range(walk.num_parts):
        runs = walk.parts[index].runs
        for at in range(walk.parts[index].used.runs - 1, -1, -1):
            run = runs[at]
            if run.kind == NONE:
                order[run.root].part, order[run.root].run, stop = index, at, stop + 1
                _wait_for(order[run.root], runs, run.child)
            else:
                run.sibling, runs[run.parent].child = runs[run.parent].child, at

    newest = 0
    for hop in range(walk.hops + walk.induced):
        frontier, newest = 0 if hop == walk.hops else newest, stop
        for kind in range(hop * walk.num_relations, (hop + 1) * walk.num_relations):
            for at in range(frontier, newest):
                if order[at].kind == kind:
                    parent, place, stop = order[at], order[stop], stop + 1
                    runs, place.part, place.run = walk.parts[parent.part].runs, parent.part, parent.child
                    _wait_for(place, runs, runs[place.run].child)
                    _wait_for(parent, runs, runs[place.run].sibling)
    _count(walk)


@inline
def _wait_for(place: Place, runs: Run, child: int) -> None:
    place.child, place.kind = child, NONE if child == NONE else runs[child].kind  # type: ignore[index]


@inline
def _count(walk: Walk) -> None:
    """Gives each run and each node its place."""
    counts, width = walk.counts, walk.hops + 2
    for at in range((walk.num_types + walk.num_relations) * width):
        counts[at] = 0
    for at in range(walk.num_runs):
        part = walk.parts[walk.order[at].part]
        run, places = part.runs[walk.order[at].run], part.places
        hop, which = (-1, 0) if run.kind == NONE else divmod(run.kind, walk.num_relations)
        if walk.induced and hop < walk.hops:
            run.stop_edge = run.first_edge
        run.node_place = _add(counts, run.node_type, width, hop, run.stop_node - run.first_node)
        if run.kind != NONE:
            run.edge_place = _add(counts, walk.num_types + which, width, hop, run.stop_edge - run.first_edge)
        shift = run.node_place - run.first_node
        for node in range(run.first_node, run.stop_node):
            places[node] = node + shift


@inline
def _add(counts: Int64s, row: int, width: int, hop: int, count: int) -> int:
    """Gives the row's total before."""
    total = counts[row * width + width - 1]
    counts[row * width + hop + 1] += count
    counts[row * width + width - 1] = total + count
    return total


@kernel
def write(thread: int, threads: int, walk: Walk, num_nodes: int, num_edges: int) -> None:
    """A thread takes consecutive nodes and edges, so that it has its pages to itself."""
    first_node, stop_node = num_nodes * thread // threads, num_nodes * (thread + 1) // threads
    first_edge, stop_edge = num_edges * thread // threads, num_edges * (thread + 1) // threads
    nodes = edges = 0
    for index in range(walk.num_runs):
        part = walk.parts[walk.order[index].part]
        run = part.runs[walk.order[index].run]
        length = run.stop_node - run.first_node
        _write_nodes(walk, part, run, max(first_node - nodes, 0), min(stop_node - nodes, length))
        nodes, length = nodes + length, run.stop_edge - run.first_edge
        if length:
            _write_edges(walk, part, run, max(first_edge - edges, 0), min(stop_edge - edges, length))
        edges += length


@inline
def _write_nodes(walk: Walk, part: Part, run: Run, low: int, high: int) -> None:
    out, keys, first_key, root = walk.outputs[run.node_type], part.keys, run.first_key, run.root
    ids, roots, first, place = out.ids, out.first, run.first_node, run.node_place
    for at in range(low, high):
        ids[place + at] = keys[first + at] - first_key
    for at in range(low, high if walk.disjoint else low):
        roots[place + at] = root


@inline
def _write_edges(walk: Walk, part: Part, run: Run, low: int, high: int) -> None:
    out = walk.outputs[walk.num_types + run.kind % walk.num_relations]
    ids, sources, targets, first, place = out.ids, out.first, out.second, run.first_edge, run.edge_place
    places, found, expanded, entries = part.places, part.found, part.expanded, part.entries
    for at in range(low, high):
        sources[place + at], targets[place + at] = places[found[first + at]], places[expanded[first + at]]
        ids[place + at] = entries[first + at]
