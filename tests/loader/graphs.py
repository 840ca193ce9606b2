"""Graphs with attributes, and neighbourhoods worked out in plain Python."""

import torch
from torch_geometric.data import Data

from tests.support import random_edges


def attributed(num_nodes=40, num_edges=300, edge_index=None):
    edge_index = random_edges(num_nodes, num_edges) if edge_index is None else edge_index
    x, edge_attr = torch.randn(num_nodes, 16), torch.randn(edge_index.size(1), 3)
    return Data(x=x, edge_index=edge_index, edge_attr=edge_attr, y=torch.arange(num_nodes) % 3)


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
