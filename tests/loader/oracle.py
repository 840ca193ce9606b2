"""Typed and timed graphs, and the batches that pyg-lib gives where nothing is random, worked out in plain Python."""

import torch
from torch_geometric.data import HeteroData

NODE_TYPES = "a", "b", "c"


def typed_graph(random, times=None, most_nodes=9, most_edges=25):
    """Any of the relations between three types. With `times` on "nodes" or "edges", some types have none."""
    data, generator = HeteroData(), torch.Generator().manual_seed(random.randrange(2**31))
    for name in NODE_TYPES:
        data[name].x = torch.randn(random.randint(1, most_nodes), 2, generator=generator)
    for relation in range(random.randint(1, 6)):
        source, target, count = random.choice(NODE_TYPES), random.choice(NODE_TYPES), random.randint(0, most_edges)
        store = data[source, f"r{relation}", target]
        ends = [torch.randint(data[end].num_nodes, (count,), generator=generator) for end in (source, target)]
        store.edge_index, store.edge_attr = torch.stack(ends), torch.randn(count, generator=generator)
    for place, store in enumerate({"nodes": data.node_stores, "edges": data.edge_stores, None: []}[times]):
        if place == 0 or random.random() < 0.7:
            count = store.num_nodes if times == "nodes" else store.num_edges
            store.time = torch.randint(-3, 9, (count,), generator=generator)
    return data


def settled_case(random, **sizes):
    """A graph, and the arguments of a `NeighborLoader` that leave nothing to chance."""
    times = random.choice([None, "nodes", "edges"])
    data, kind, hops = typed_graph(random, times, **sizes), random.choice(NODE_TYPES), random.randint(1, 3)
    last, disjoint = times and random.random() < 0.6, times is not None or random.random() < 0.5
    nodes = range(data[kind].num_nodes)
    seeds = random.choices(nodes, k=random.randint(1, 6)) if disjoint else random.sample(nodes, (len(nodes) + 1) // 2)
    fanouts = {}
    for key, store in data.edge_items():
        timed = "time" in store or "time" in data[key[0]]
        fanouts[key] = [random.choice([-1, 0, 1, 2, 3] if last and timed else [-1, -1, 0, 1000]) for _ in range(hops)]
    options = {"num_neighbors": fanouts, "input_nodes": (kind, torch.tensor(seeds)), "disjoint": disjoint}
    if times:
        options |= {"time_attr": "time", "temporal_strategy": "last" if last else "uniform"}
        if "time" not in data[kind] or random.random() < 0.7:
            options["input_time"] = torch.tensor([random.randint(-4, 9) for _ in seeds])
    return data, options | {"batch_size": len(seeds)}


def expected_batch(data, num_neighbors, input_nodes, disjoint, input_time=None, time_attr=None, **_):
    """By type, as `described` gives it. A fan-out takes the latest edges."""
    (kind, seeds), timed = input_nodes, time_attr is not None
    limits = (data[kind].time[seeds] if input_time is None else input_time).tolist() if timed else None
    nodes = {name: [] for name in data.node_types}
    nodes[kind] = [(tree * disjoint, seed) for tree, seed in enumerate(seeds.tolist())]
    edges = {key: [] for key in data.edge_types}
    counts = {name: [len(found)] for name, found in nodes.items()} | {key: [] for key in edges}
    for hop in range(len(num_neighbors[data.edge_types[0]])):
        frontier = {name: range(len(found) - counts[name][-1], len(found)) for name, found in nodes.items()}
        for key in edges:
            (source, _, target), fanout, rows = key, num_neighbors[key][hop], _rows(data, key, timed)
            for place in frontier[target]:
                tree, node = nodes[target][place]
                row = [entry for entry in rows[node] if entry[0] is None or entry[0] <= limits[tree]]
                for _, edge, neighbor in row if fanout < 0 else row[max(len(row) - fanout, 0) :]:
                    if (tree, neighbor) not in nodes[source]:
                        nodes[source].append((tree, neighbor))
                    edges[key].append((nodes[source].index((tree, neighbor)), place, edge))
        for key, found in (nodes | edges).items():
            counts[key].append(len(found) - sum(counts[key]))

    batch = {}
    for name, found in nodes.items():
        batch[name] = {"n_id": [node for _, node in found], "num_sampled_nodes": counts[name]}
        batch[name] |= {"batch": [tree for tree, _ in found]} if disjoint else {}
    for key, found in edges.items():
        sources, targets, ids = ([edge[column] for edge in found] for column in range(3))
        batch[key] = {"edge_index": [sources, targets], "e_id": ids, "num_sampled_edges": counts[key]}
    return batch


def _rows(data, key, timed):
    """For each target, the time, id and source of its edges, from the earliest."""
    rows = [[] for _ in range(data[key[2]].num_nodes)]
    for edge, (source, target) in enumerate(data[key].edge_index.t().tolist()):
        store, index = (data[key], edge) if "time" in data[key] else (data[key[0]], source)
        rows[target].append((int(store.time[index]) if timed and "time" in store else None, edge, source))
    return [sorted(row) for row in rows]


STRUCTURE = "n_id", "batch", "num_sampled_nodes", "edge_index", "e_id", "num_sampled_edges"


def described(batch, names=STRUCTURE):
    """By type. With None, every attribute."""
    return {
        key: {
            name: value.tolist() if torch.is_tensor(value) else value
            for name, value in store.items()
            if names is None or name in names
        }
        for key, store in batch.node_items() + batch.edge_items()
    }
