"""Training one seed from start to finish."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from pyg_ext.training import ranks
from pyg_ext.training.devices import resolve_device, seeded
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.runs.checkpoints import Checkpoints
from pyg_ext.training.runs.folder import RunFolder
from pyg_ext.training.task import Task
from pyg_ext.training.tasks.node_labels import NodeClassification
from pyg_ext.training.trainer import Epoch, Trainer


@dataclass(frozen=True)
class Fit:
    """A finished training.

    Attributes:
        model: The model in evaluation mode, with the weights of the best epoch. It takes the data as `fit` did, and
            applies the recipe's `symmetrize` and `normalize_features` itself.
        best: The epoch with the best validation score; the lowest validation loss breaks ties.
        history: Every epoch.
        task: The data as it was trained on, and its metric.
    """

    model: nn.Module
    best: Epoch
    history: list[Epoch]
    task: Task

    @cached_property
    def logits(self) -> torch.Tensor:
        """The model's output for every node of a node task; in a typed graph, for those of the labelled type."""
        if not isinstance(self.task, NodeClassification):
            raise TypeError("Only node tasks have logits for the whole data: call the model on a batch")
        with torch.no_grad():
            return self.task.logits(self.model)


def fit(
    data: Any,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    run: RunFolder | None = None,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> Fit:
    """Train a model, and keep the epoch that is best on the validation split.

    Args:
        data: Anything that `datasets.load` or `datasets.map_graph` returns, or a PyG `Data` with `x` (dense or
            sparse), `edge_index`, labels `y`, and the disjoint `train_mask`, `val_mask` and `test_mask`. GCN uses
            its `edge_weight`. In a `HeteroData`, one type of node has the labels and masks. It may also be a `Task`
            that was made for this recipe and device.
        recipe: The model and how to train it.
        seed: Fixes the initial weights, the batches and the dropout. torch's generators are left as they were.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        run: Where to save checkpoints. If it holds one for this seed, training goes on from there.
        on_epoch: Called after each epoch.

    Raises:
        MemoryError: A step can't fit. This comes before training, and names a setting with which it would.
    """
    device = resolve_device(device)
    checkpoints = None if run is None or ranks.rank() else Checkpoints(run, seed)
    with seeded(seed, device):
        trainer = Trainer(data, recipe, device)
        saved = ranks.from_first(lambda: checkpoints.restore(trainer) if checkpoints else None)
        if saved and ranks.rank():  # Other machines need not see the folder.
            trainer.load_state_dict(saved)
        del saved  # It holds more copies of the weights than the memory estimate counts.
        while not trainer.finished:
            epoch = trainer.epoch()
            if checkpoints:
                checkpoints.save_if_due(trainer)
            if on_epoch:
                on_epoch(epoch)
        if checkpoints:
            checkpoints.save(trainer)
    assert trainer.best is not None  # The last epoch is always evaluated.
    trainer.model.load_state_dict(trainer.best_weights)
    return Fit(trainer.model.eval(), trainer.best, trainer.history, trainer.task)
