"""Puts the parts' runs in the batch's order, and copies them out."""

from pyg_ext.kernels.cpu.language.jit import inline, kernel
from pyg_ext.kernels.cpu.language.rows import share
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
    """Gives each run its place."""
    counts, width = walk.counts, walk.hops + 2
    for at in range((walk.num_types + walk.num_relations) * width):
        counts[at] = 0
    for at in range(walk.num_runs):
        part = walk.parts[walk.order[at].part]
        run = part.runs[walk.order[at].run]
        hop, which = (-1, 0) if run.kind == NONE else divmod(run.kind, walk.num_relations)
        if walk.induced and hop < walk.hops:
            run.stop_edge = run.first_edge
        run.node_place = _add(counts, run.node_type, width, hop, run.stop_node - run.first_node)
        if run.kind != NONE:
            run.edge_place = _add(counts, walk.num_types + which, width, hop, run.stop_edge - run.first_edge)
        if walk.num_parts == 1:
            _place_nodes(part, run)


@inline
def _add(counts: Int64s, row: int, width: int, hop: int, count: int) -> int:
    """Gives the row's total before."""
    total = counts[row * width + width - 1]
    counts[row * width + hop + 1] += count
    counts[row * width + width - 1] = total + count
    return total


@inline
def _place_nodes(part: Part, run: Run) -> None:
    places, shift = part.places, run.node_place - run.first_node
    for node in range(run.first_node, run.stop_node):
        places[node] = node + shift


@kernel
def write(thread: int, threads: int, walk: Walk) -> None:
    """Each thread writes the part that is in its cache. If there is only one, they share each run."""
    alone = walk.num_parts == 1
    part, thread, threads = walk.parts[0 if alone else thread], thread if alone else 0, threads if alone else 1
    keys, places, found, expanded, entries = part.keys, part.places, part.found, part.expanded, part.entries
    for index in range(part.used.runs):
        run = part.runs[index]
        if not alone:
            _place_nodes(part, run)
        out, first, place = walk.outputs[run.node_type], run.first_node, run.node_place
        ids, roots, first_key, root = out.ids, out.first, run.first_key, run.root
        for at in share(thread, threads, run.stop_node - first):
            ids[place + at] = keys[first + at] - first_key
        for at in share(thread, threads, run.stop_node - first if walk.disjoint else 0):
            roots[place + at] = root
        if run.kind != NONE:
            out = walk.outputs[walk.num_types + run.kind % walk.num_relations]
            ids, sources, targets, first, place = out.ids, out.first, out.second, run.first_edge, run.edge_place
            for at in share(thread, threads, run.stop_edge - first):
                sources[place + at], targets[place + at] = places[found[first + at]], places[expanded[first + at]]
                ids[place + at] = entries[first + at]
