"""What to train and how: the `Recipe`, and the named ones."""

from pyg_ext.training.recipes.recipe import Recipe

__all__ = ["Recipe"]
