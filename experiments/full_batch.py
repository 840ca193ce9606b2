"""Full-batch training steps on a generated graph of ogbn-products' size: time, memory, loss, and a check of rows.

Run it as `python -m experiments.full_batch gcn --scale 0.1`. It prints JSON, and needs Linux.
"""

import argparse
import json
import resource
import time
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn
from torch import Tensor

from pyg_ext.datasets.synthetic import synthetic_graph
from pyg_ext.nn import GAT, GCN
from pyg_ext.training.devices import describe

NODES, EDGES, FEATURES, CLASSES = 2_449_029, 123_718_280, 100, 47
HIDDEN, HEADS = 256, 4
CHECKED_ROWS = 1_000


def peak_resident_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def row_error(conv: Any, x: Tensor, edge_index: Tensor) -> float:
    """The relative error of random rows of a layer's output, against PyG's layer on the edges into those rows."""
    rows = torch.randperm(len(x))[:CHECKED_ROWS]
    source, target = edge_index
    proper, chosen = source != target, torch.zeros(len(x), dtype=torch.bool).index_fill_(0, rows, True)
    edges = torch.cat([edge_index[:, chosen[target] & proper], rows.expand(2, -1)], dim=1)
    nodes, local = edges.unique(return_inverse=True)
    if isinstance(conv, torch_geometric.nn.GCNConv):
        degree = target.bincount(minlength=len(x)) - target[~proper].bincount(minlength=len(x)) + 1
        stock, weights = torch_geometric.nn.GCNConv(FEATURES, HIDDEN, normalize=False), [degree[edges].prod(0).rsqrt()]
    else:
        stock, weights = torch_geometric.nn.GATConv(FEATURES, HIDDEN // HEADS, HEADS), []
    stock.load_state_dict(conv.state_dict())
    expected = stock(x[nodes], local, *weights)[torch.searchsorted(nodes, rows)]
    return float((conv(x, edge_index)[rows] - expected).abs().max() / expected.abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["gcn", "gat"])
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the nodes and edges")
    parser.add_argument("--steps", type=int, default=3, help="the first also builds the graph's structure")
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, help="for GAT; default: as memory needs")
    options = parser.parse_args()

    torch.manual_seed(0)
    nodes, edges = round(NODES * options.scale), 2 * round(EDGES * options.scale / 2)
    shape = FEATURES, HIDDEN, 3, CLASSES, 0.5
    model = GCN(*shape) if options.model == "gcn" else GAT(*shape, heads=HEADS, recompute=options.recompute)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    process = peak_resident_bytes()
    data = synthetic_graph(nodes, edges, FEATURES, CLASSES)

    seconds, losses = [], []
    for _ in range(options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        seconds.append(round(time.perf_counter() - start, 2))
        losses.append(round(loss.item(), 4))

    estimate = process + data.x.nbytes + data.edge_index.nbytes + model.step_bytes(nodes, edges)
    result = vars(options) | {"hardware": describe(torch.device("cpu")), "nodes": nodes, "edges": edges}
    result |= {"seconds": seconds, "losses": losses, "peak_bytes": peak_resident_bytes(), "least_bytes": estimate}
    print(json.dumps(result | {"row_error": row_error(model.convs[0], data.x, data.edge_index)}))


if __name__ == "__main__":
    main()
