"""Graphs with attributes, and neighbourhoods and chances worked out in plain Python."""

import itertools
import math
from collections import Counter

import torch
from scipy.stats import chisquare
from torch_geometric.data import Data, HeteroData

from tests.support import random_edges

LEVEL = 1e-3
RATES, RATED = ("user", "rates", "film"), ("film", "rev_rates", "user")


def attributed(num_nodes=40, num_edges=300, edge_index=None):
    edge_index = random_edges(num_nodes, num_edges) if edge_index is None else edge_index
    x, edge_attr = torch.randn(num_nodes, 16), torch.randn(edge_index.size(1), 3)
    return Data(x=x, edge_index=edge_index, edge_attr=edge_attr, y=torch.arange(num_nodes) % 3)


def ratings(edges=200):
    data = HeteroData(user={"x": torch.randn(20, 3)}, film={"x": torch.randn(30, 4)})
    ends, time = torch.stack([torch.randint(20, (edges,)), torch.randint(30, (edges,))]), torch.randint(100, (edges,))
    for key, edge_index in (RATES, ends), (RATED, ends.flip(0)):
        data[key].update({"edge_index": edge_index, "time": time, "edge_attr": torch.randn(edges)})
    return data


def incoming(edge_index, num_nodes):
    """For each node, its (source, edge id) pairs."""
    edges = [[] for _ in range(num_nodes)]
    for edge, (source, target) in enumerate(edge_index.t().tolist()):
        edges[target].append((source, edge))
    return edges


def breadth_first(edge_index, num_nodes, seeds, hops, disjoint=False):
    """The whole neighbourhood, under the names that a batch gives its parts."""
    edges_of, edges = incoming(edge_index, num_nodes), []
    nodes = [(place * disjoint, seed) for place, seed in enumerate(seeds)]
    node_counts, edge_counts = [len(nodes)], []
    for _ in range(hops):
        nodes_before, edges_before = len(nodes), len(edges)
        for place in range(nodes_before - node_counts[-1], nodes_before):
            tree, node = nodes[place]
            for source, edge in edges_of[node]:
                if (tree, source) not in nodes:
                    nodes.append((tree, source))
                edges.append((nodes.index((tree, source)), place, edge))
        node_counts.append(len(nodes) - nodes_before)
        edge_counts.append(len(edges) - edges_before)
    return {
        "n_id": [node for _, node in nodes],
        "edge_index": [[edge[end] for edge in edges] for end in (0, 1)],
        "e_id": [edge[2] for edge in edges],
        "num_sampled_nodes": node_counts,
        "num_sampled_edges": edge_counts,
    } | ({"batch": [tree for tree, _ in nodes]} if disjoint else {})


def as_lists(batch, keys=None):
    return {key: batch[key].tolist() if torch.is_tensor(batch[key]) else batch[key] for key in keys or batch.keys()}


def assert_part_of(batch, data):
    assert torch.equal(batch.n_id[batch.edge_index.cpu()], data.edge_index.cpu()[:, batch.e_id])
    for key, ids in {"x": batch.n_id, "y": batch.n_id, "edge_attr": batch.e_id}.items():
        assert batch[key].device == data[key].device
        assert torch.equal(batch[key].cpu(), data[key].cpu()[ids])


def assert_typed_part_of(batch, data):
    for key, store in data.node_items() + data.edge_items():
        ids = batch[key].n_id if isinstance(key, str) else batch[key].e_id
        for name in {"x", "time", "edge_attr"} & set(store):
            assert torch.equal(batch[key][name], store[name][ids])
        if "edge_index" in store:
            ends = [batch[end].n_id[places] for end, places in zip(key[::2], batch[key].edge_index, strict=True)]
            assert torch.equal(torch.stack(ends), store.edge_index[:, ids])


def fit(rows, chances):
    """The p-value of the rows as sets, each of which must be possible."""
    seen = Counter(map(tuple, rows.sort().values.tolist()))
    chances = {outcome: chance for outcome, chance in chances.items() if chance > 0}
    assert set(seen) <= set(chances)
    return chisquare([seen[outcome] for outcome in chances], [len(rows) * chance for chance in chances.values()]).pvalue


def exact_chances(weights, fanout, replace):
    """Of each set, when edges are drawn one after another in proportion to their weights."""
    chances, edges = Counter(), range(len(weights))
    for order in itertools.product(edges, repeat=fanout) if replace else itertools.permutations(edges, fanout):
        left = [sum(weights) - sum(weights[edge] for edge in order[:turn]) * (not replace) for turn in range(fanout)]
        chances[tuple(sorted(order))] += math.prod(
            weights[edge] / total for edge, total in zip(order, left, strict=True)
        )
    return chances
