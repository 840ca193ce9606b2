"""Recipes, the training loop, and the folders that runs are saved in."""

import importlib
from typing import TYPE_CHECKING, Any

from pyg_ext.training.recipes import Recipe

if TYPE_CHECKING:
    from pyg_ext.training.cookbook import recipe_for
    from pyg_ext.training.experiment import Summary, run_experiment
    from pyg_ext.training.loop import Fit, fit
    from pyg_ext.training.trainer import Epoch, Trainer

__all__ = ["Epoch", "Fit", "Recipe", "Summary", "Trainer", "fit", "recipe_for", "run_experiment"]

# Loaded on first use: the command's help lists `Recipe`'s fields, and must not wait for torch.
_MODULES = {
    "Epoch": "trainer",
    "Fit": "loop",
    "Summary": "experiment",
    "Trainer": "trainer",
    "fit": "loop",
    "recipe_for": "cookbook",
    "run_experiment": "experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
