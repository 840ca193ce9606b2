"""Full-batch training steps on a generated graph of ogbn-products' size: time, memory, loss, and a check of rows.

Run it as `python -m experiments.full_batch gcn --scale 0.1`. The data, the recipe and the steps are those of
`pyg-ext train synthetic`. It prints and saves JSON, and needs Linux.
"""

import argparse
import json
import resource
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from pyg_ext.cli.errors import reporting
from pyg_ext.datasets import Size, synthetic_source
from pyg_ext.training import Trainer, recipe_for
from pyg_ext.training.budget import full_batch_bytes
from pyg_ext.training.data import prepare
from pyg_ext.training.runs.files import require_writable, write_json
from pyg_ext.training.runs.folder import environment

NODES, EDGES, FEATURES, CLASSES = 2_449_029, 123_718_280, 100, 47
HIDDEN, HEADS = 256, 4
CHECKED_ROWS = 1_000
CPU = torch.device("cpu")
RESULTS = Path(__file__).parent / "results" / "full-batch"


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


@reporting()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["gcn", "gat"])
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the nodes and edges")
    parser.add_argument("--steps", type=int, default=3, help="the first also builds the graph's structure")
    parser.add_argument("--recompute", action="store_true", help="make GAT recompute even where memory is plentiful")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON file")
    options = parser.parse_args()
    if not (0 < options.scale <= 1000 and options.steps >= 1):
        raise ValueError("--scale must be above 0 and at most 1000, and --steps at least 1")
    require_writable(options.out)

    torch.manual_seed(0)
    size = Size(round(NODES * options.scale), 2 * round(EDGES * options.scale / 2), FEATURES, CLASSES)
    recipe = replace(recipe_for("synthetic", options.model), epochs=options.steps + 1, eval_every=options.steps + 1)
    estimate = size.data_bytes + full_batch_bytes(recipe, size, CPU)
    process = peak_resident_bytes()
    data = prepare(synthetic_source(size), recipe, CPU)
    generating = peak_resident_bytes()
    trainer: Any = Trainer(data, recipe, CPU)
    if options.recompute:
        trainer.model.recompute = True
    steps = [trainer.epoch() for _ in range(options.steps)]  # None of them is due for an evaluation.

    result = {"model": options.model, "forced_recompute": options.recompute, **size._asdict()}
    result |= {"seconds": [round(step.seconds, 2) for step in steps], "losses": [step.train_loss for step in steps]}
    result |= {"process_bytes": process, "generating_bytes": generating, "peak_bytes": peak_resident_bytes()}
    result |= {"estimate_bytes": process + estimate, "environment": environment()}
    result |= {"row_error": row_error(trainer.model.convs[0], data.x, data.edge_index)}
    print(json.dumps(result, indent=1))
    write_json(options.out / f"{options.model}-{size.nodes}.json", result)


if __name__ == "__main__":
    main()
