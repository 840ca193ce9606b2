"""Recipes, the training loop, and the folders that runs are saved in."""

from pyg_ext.training.experiment import Summary, run_experiment
from pyg_ext.training.loop import Epoch, Fit, Trainer, fit
from pyg_ext.training.recipes import Recipe, recipe_for

__all__ = ["Epoch", "Fit", "Recipe", "Summary", "Trainer", "fit", "recipe_for", "run_experiment"]
