"""Recipes, the training loop, and the folders that runs are saved in."""

from pyg_ext.training.cookbook import recipe_for
from pyg_ext.training.experiment import Summary, run_experiment
from pyg_ext.training.loop import Fit, fit
from pyg_ext.training.recipes import Recipe
from pyg_ext.training.trainer import Epoch, Trainer

__all__ = ["Epoch", "Fit", "Recipe", "Summary", "Trainer", "fit", "recipe_for", "run_experiment"]
