"""Every named recipe, and every published score."""

from pyg_ext.training import citation_recipes, ogb_recipes
from pyg_ext.training.recipes import Recipe

# By data set, model and the recipe's name.
RECIPES = {**citation_recipes.RECIPES, **ogb_recipes.RECIPES}
# The mean test score in the paper, by data set and model.
PUBLISHED = {**citation_recipes.PUBLISHED, **ogb_recipes.PUBLISHED}


def recipe_for(dataset: str, model: str = "gcn", name: str = "paper") -> Recipe:
    """The recipe called `name` for a model on a published data set."""
    key = (dataset.lower(), model, name)
    if key not in RECIPES:
        nearest = [known for known in RECIPES if known[0] == key[0]] or RECIPES
        raise ValueError(f"There is no recipe {'/'.join(key)!r}: choose from {', '.join(map('/'.join, nearest))}")
    return RECIPES[key]
