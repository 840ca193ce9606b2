"""The training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch_geometric.data import Data

from pyg_ext.training.devices import clock, resolve_device
from pyg_ext.training.node_task import NodeTask
from pyg_ext.training.recipes import Recipe


@dataclass(frozen=True)
class Epoch:
    """The figures of one epoch. `number` counts from 1, and `seconds` includes the evaluation."""

    number: int
    train_loss: float
    valid_loss: float
    valid: float
    test: float
    seconds: float


@dataclass(frozen=True)
class Fit:
    """A finished training.

    Attributes:
        model: The model in evaluation mode, with the weights of the best epoch.
        logits: That model's output for every node.
        best: The epoch with the best validation score; the lowest validation loss breaks ties.
        history: Every epoch.
    """

    model: nn.Module
    logits: torch.Tensor
    best: Epoch
    history: list[Epoch]


class Trainer:
    """A new model and its optimiser, advanced one epoch at a time. It draws from torch's generator."""

    def __init__(self, data: Data, recipe: Recipe, device: str | torch.device = "cpu") -> None:
        self.device = resolve_device(device)
        self.task = NodeTask(data, recipe, self.device)
        self.model = self.task.build_model().to(self.device)
        self.history: list[Epoch] = []

        layers = self.model.convs
        groups: list[dict[str, Any]] = [{"params": layers.parameters()}]
        if recipe.decay_first_layer_only and len(layers) > 1:
            groups = [{"params": layers[0].parameters()}, {"params": layers[1:].parameters(), "weight_decay": 0}]
        self.optimizer = torch.optim.Adam(groups, lr=recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)

    def epoch(self) -> Epoch:
        """Take one step on the training nodes, then evaluate."""
        start = clock(self.device)
        self.model.train()
        with torch.enable_grad():
            loss = self.task.loss(self.model)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

        self.model.eval()
        with torch.no_grad():
            scores = self.task.evaluate(self.model)
        epoch = Epoch(len(self.history) + 1, loss.item(), *scores, clock(self.device) - start)
        if not math.isfinite(epoch.train_loss + epoch.valid_loss):
            raise FloatingPointError(f"The loss is not finite in epoch {epoch.number}: lower the learning rate")
        self.history.append(epoch)
        return epoch


def fit(
    data: Data,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    on_epoch: Callable[[Epoch], None] | None = None,
) -> Fit:
    """Train a node classifier, and keep the epoch that is best on the validation nodes.

    Args:
        data: A graph with `x` (dense or sparse), `edge_index`, integer classes `y`, and the disjoint
            `train_mask`, `val_mask` and `test_mask`. GCN uses its `edge_weight`, if it has one.
        recipe: The model and how to train it.
        seed: Fixes the initial weights and the dropout. torch's global generators are left as they were.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        on_epoch: Called after each epoch.
    """
    device = resolve_device(device)
    gpus = range(torch.cuda.device_count()) if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
        trainer = Trainer(data, recipe, device)
        best = _train(trainer, recipe, on_epoch)
    with torch.no_grad():
        return Fit(trainer.model, trainer.task.logits(trainer.model), best, trainer.history)


def _train(trainer: Trainer, recipe: Recipe, on_epoch: Callable[[Epoch], None] | None) -> Epoch:
    """Run the epochs, and leave the model with the weights of the best."""
    best, lowest_loss, last_gain = None, math.inf, 0
    for _ in range(recipe.epochs):
        epoch = trainer.epoch()
        if on_epoch:
            on_epoch(epoch)
        if best is None or epoch.valid > best.valid or epoch.valid_loss < lowest_loss:
            lowest_loss, last_gain = min(lowest_loss, epoch.valid_loss), epoch.number
        if best is None or (epoch.valid, -epoch.valid_loss) > (best.valid, -best.valid_loss):
            best, weights = epoch, {name: value.clone() for name, value in trainer.model.state_dict().items()}
        if epoch.number - last_gain == recipe.patience:
            break
    assert best is not None
    trainer.model.load_state_dict(weights)
    return best
