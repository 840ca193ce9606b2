"""A picture of learned attention: GAT finds out which neighbours to ignore.

    python experiments/attention.py

In a generated graph, half of the nodes swap their features among themselves, which makes them misleading. One more
feature marks those nodes, and nothing tells the models what it means.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch_geometric.data import Data

from pyg_ext.cli.errors import reporting
from pyg_ext.datasets import synthetic_graph
from pyg_ext.training import Recipe, fit
from pyg_ext.training.runs.files import require_writable, write_json, writing
from pyg_ext.training.runs.folder import environment

RESULTS = Path(__file__).parent / "results"
RECIPE = Recipe("gat", num_layers=1, epochs=300, learning_rate=0.02)
KINDS = {"reliable": "tab:blue", "misleading": "tab:orange"}


def marked_graph() -> tuple[Data, Tensor]:
    data = synthetic_graph(5_000, 100_000, homophily=0.9)
    generator = torch.Generator().manual_seed(0)
    misleading = torch.rand(data.num_nodes, generator=generator) < 0.5
    swapped = data.x[misleading]
    data.x[misleading] = swapped[torch.randperm(len(swapped), generator=generator)]
    data.x[:, 0] = misleading.float()
    return data, misleading


def draw_neighbourhood(axes: Axes, weights: Tensor, misleading: Tensor) -> None:
    ends = torch.polar(torch.ones(len(weights)), torch.arange(len(weights)) * 2 * torch.pi / len(weights))
    for end, weight, kind in zip(ends.tolist(), weights.tolist(), misleading.tolist(), strict=True):
        colour = KINDS["misleading" if kind else "reliable"]
        axes.plot([0, end.real], [0, end.imag], color="0.3", linewidth=30 * weight, solid_capstyle="butt")
        axes.plot(end.real, end.imag, "o", color=colour, markersize=13)
    axes.plot(0, 0, "o", color="white", markeredgecolor="black", markersize=24)
    axes.set(aspect="equal", title="One node: width is attention")
    axes.set_axis_off()


@reporting()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for attention.png and attention.json")
    require_writable(out := parser.parse_args().out)

    data, misleading = marked_graph()
    gat, gcn = fit(data, RECIPE), fit(data, replace(RECIPE, model="gcn"))
    with torch.no_grad():
        _, ((source, target), weights) = gat.model.convs[0](data.x, data.edge_index, return_attention_weights=True)
    weights, degree = weights.squeeze(1), target.bincount()
    relative = weights * degree[target]
    by_kind = {"reliable": relative[~misleading[source]], "misleading": relative[misleading[source]]}

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    incoming = target == degree.median(dim=0).indices
    draw_neighbourhood(left, weights[incoming], misleading[source[incoming]])
    for kind, values in by_kind.items():
        right.hist(values.numpy(), bins=80, range=(0, 4), color=KINDS[kind], alpha=0.6, label=f"from a {kind} node")
    right.set(title="All edges", xlabel="attention × the target's degree (1 is uniform)", ylabel="edges")
    right.legend(frameon=False)
    with writing(out / "attention.png") as file:
        figure.savefig(file, format="png", dpi=100)

    result = {
        "test_accuracy": {"gat": gat.best.test, "gcn": gcn.best.test},
        "mean_relative_attention": {kind: values.mean().item() for kind, values in by_kind.items()},
        "environment": environment(),
    }
    write_json(out / "attention.json", result)
    print(result)


if __name__ == "__main__":
    main()
