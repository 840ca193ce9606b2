"""What to train and how, and what the papers report for it."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

ModelName = Literal["gcn", "gat"]


@dataclass(frozen=True)
class Recipe:
    """A model and its training with Adam. Vary one with `dataclasses.replace`.

    Attributes:
        model: `pyg_ext.nn.GCN` or `pyg_ext.nn.GAT`.
        hidden_channels: The width between layers, all heads together.
        num_layers: The number of graph layers.
        heads: GAT's concatenated heads in each hidden layer.
        out_heads: GAT's averaged heads in the last layer.
        dropout: The probability of dropping a hidden value.
        input_dropout: The same for an input feature.
        attention_dropout: The same for one of GAT's attention weights.
        value_dropout: The same for one of GAT's projected values.
        normalize_features: Scale each node's features so that their magnitudes sum to one.
        learning_rate: Adam's step size.
        weight_decay: The L2 penalty.
        decay_first_layer_only: Spare the later layers that penalty.
        epochs: The most epochs to train.
        patience: Stop after this many epochs with neither a better validation score nor a lower
            validation loss. `None` never stops early.
    """

    model: ModelName = "gcn"
    hidden_channels: int = 64
    num_layers: int = 2
    heads: int = 4
    out_heads: int = 1
    dropout: float = 0.5
    input_dropout: float = 0.0
    attention_dropout: float = 0.0
    value_dropout: float = 0.0
    normalize_features: bool = False
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    decay_first_layer_only: bool = False
    epochs: int = 200
    patience: int | None = None

    def __post_init__(self) -> None:
        self._require("model", self.model in get_args(ModelName), " or ".join(get_args(ModelName)))
        counts = ["hidden_channels", "num_layers", "heads", "out_heads", "epochs"]
        for name in counts if self.patience is None else [*counts, "patience"]:
            count = getattr(self, name)
            self._require(name, isinstance(count, int) and count >= 1, "a whole number from 1")
        for name in ["dropout", "input_dropout", "attention_dropout", "value_dropout"]:
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("learning_rate", self.learning_rate > 0, "above 0")
        self._require("weight_decay", self.weight_decay >= 0, "at least 0")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")


# Kipf and Welling 2017.
_CITATION_GCN = Recipe(hidden_channels=16, input_dropout=0.5, normalize_features=True, decay_first_layer_only=True)
# Veličković et al. 2018.
_CITATION_GAT = Recipe(
    model="gat",
    heads=8,
    dropout=0.6,
    input_dropout=0.6,
    attention_dropout=0.6,
    value_dropout=0.6,
    normalize_features=True,
    learning_rate=0.005,
    epochs=1000,
    patience=100,
)

_RECIPES = {
    ("cora", "gcn", "paper"): _CITATION_GCN,
    ("citeseer", "gcn", "paper"): _CITATION_GCN,
    ("pubmed", "gcn", "paper"): _CITATION_GCN,
    ("cora", "gat", "paper"): _CITATION_GAT,
    ("citeseer", "gat", "paper"): _CITATION_GAT,
    ("pubmed", "gat", "paper"): replace(_CITATION_GAT, out_heads=8, learning_rate=0.01, weight_decay=1e-3),
}

# The mean test score in the model's paper, by data set and model.
PUBLISHED = {
    ("cora", "gcn"): 0.815,
    ("citeseer", "gcn"): 0.703,
    ("pubmed", "gcn"): 0.790,
    ("cora", "gat"): 0.830,
    ("citeseer", "gat"): 0.725,
    ("pubmed", "gat"): 0.790,
}


def recipe_for(dataset: str, model: str = "gcn", name: str = "paper") -> Recipe:
    """The recipe called `name` for a model on a published data set."""
    key = (dataset.lower(), model, name)
    if key not in _RECIPES:
        known = ", ".join("/".join(known) for known in _RECIPES)
        raise ValueError(f"There is no recipe {'/'.join(key)!r}: choose from {known}")
    return _RECIPES[key]
