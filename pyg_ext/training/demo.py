"""Train our models on a generated graph, then measure them beside PyG's own with the same weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_ext.datasets import synthetic_graph
from pyg_ext.training.devices import clock, peak_bytes
from pyg_ext.training.loop import fit
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.tasks.nodes import NodeTask

NUM_NODES, NUM_EDGES = 10_000, 300_000
# With 8 classes, both GAT layers are 8 heads × 8, and share one compiled kernel.
RECIPES = (
    Recipe("gcn", dropout=0.0, epochs=30),
    Recipe("gat", heads=8, out_heads=8, dropout=0.0, epochs=30),
)
_TIMED_STEPS = 3


@dataclass(frozen=True)
class Measurement:
    """The time and the peak memory of one forward and backward pass, and the test accuracy."""

    seconds: float
    peak_bytes: int
    accuracy: float


@dataclass(frozen=True)
class Comparison:
    """One model in both libraries. Each difference is the largest, as a share of PyG's largest value."""

    model: str
    ours: Measurement
    stock: Measurement
    output_difference: float
    gradient_difference: float


def demo_graph() -> Data:
    return synthetic_graph(NUM_NODES, NUM_EDGES, num_features=64, num_classes=8, homophily=0.4)


def compare(data: Data, recipe: Recipe, device: torch.device, on_stage: Callable[[str], None]) -> Comparison:
    """Train with `recipe`, which must have no dropout, and give the weights to PyG's model."""
    name = recipe.model.upper()
    on_stage(f"Training {name} (the first run also compiles its kernels)")
    ours = fit(data, recipe, device=device).model
    task = NodeTask(data, recipe, device)
    models = [ours, _stock_twin(ours, task).to(device)]

    def step(model: nn.Module) -> None:
        model.zero_grad()
        next(task.losses(model)).backward()

    def timed_step(model: nn.Module) -> float:
        start = clock(device)
        step(model)
        return clock(device) - start

    on_stage(f"Measuring {name} beside PyG's")
    # Measuring memory first warms both models up; then they take turns on the clock.
    peaks = [peak_bytes(partial(step, model), device) for model in models]
    rounds = [[timed_step(model) for model in models] for _ in range(_TIMED_STEPS)]
    with torch.no_grad():
        outputs = [task.logits(model) for model in models]
    our_side, stock_side = (
        Measurement(median(seconds), peak, task.test.score(output))
        for seconds, peak, output in zip(zip(*rounds, strict=True), peaks, outputs, strict=True)
    )
    return Comparison(name, our_side, stock_side, _difference(*outputs), _difference(*map(_gradient, models)))


def _stock_twin(model: nn.Module, task: NodeTask) -> nn.Module:
    shape = task.x.size(1), task.recipe.hidden_channels, task.recipe.num_layers, task.num_outputs
    if task.recipe.model == "gcn":
        twin = torch_geometric.nn.GCN(*shape)
    else:
        twin = torch_geometric.nn.GAT(*shape, heads=task.recipe.heads, act="elu")
    twin.load_state_dict(model.state_dict())
    return twin.eval()


def _gradient(model: nn.Module) -> Tensor:
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return torch.cat([gradient.flatten() for _, gradient in sorted(gradients.items()) if gradient is not None])


def _difference(ours: Tensor, stock: Tensor) -> float:
    return float((ours - stock).abs().max() / stock.abs().max())
