"""The search behind `--recipe tuned` on Cora and CiteSeer. It never reads a test score.

    python experiments/tune_citation.py

One field at a time takes each of its values, and keeps the one that is best on the validation nodes.
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from statistics import mean
from typing import Any

from torch_geometric.data import Data

from pyg_ext import datasets
from pyg_ext.cli.errors import reporting
from pyg_ext.training import Recipe, fit
from pyg_ext.training.runs.folder import environment

START = Recipe(
    hidden_channels=32,
    input_dropout=0.5,
    node_dropout=0.5,
    passes=4,
    consistency=1.0,
    normalize_features=True,
    epochs=600,
)
_BOTH: dict[str, tuple[Any, ...]] = {
    "smoothing_hops": (2, 4, 8),
    "input_dropout": (0.0, 0.7),
    "dropout": (0.2,),
    "weight_decay": (2e-4, 1e-3),
    "temperature": (0.3,),
}
CHOICES = {
    "cora": {**_BOTH, "consistency": (0.5, 2.0), "hidden_channels": (64,), "epochs": (1200,)},
    "citeseer": {
        **_BOTH,
        "temperature": (0.3, 0.15),
        "consistency": (0.5, 1.5, 2.0),
        "node_dropout": (0.3, 0.7),
        "learning_rate": (0.02,),
        "hidden_channels": (64,),
        "passes": (8,),
        "epochs": (1200,),
    },
}
SEEDS = (100, 101, 102)  # Not those of the reported results.


def score(data: Data, recipe: Recipe) -> float:
    """Validation accuracy over each seed's 20 best epochs: with 500 nodes, the very best is mostly luck."""
    histories = (fit(data, recipe, seed=seed).history for seed in SEEDS)
    return mean(mean(sorted(epoch.valid for epoch in history)[-20:]) for history in histories)


def search(name: str, data: Data) -> dict[str, Any]:
    best = START
    best_score = score(data, best)
    trials = [{"change": {}, "valid": best_score, "kept": True}]
    for field, values in CHOICES[name].items():
        for value in values:
            recipe = replace(best, **{field: value})
            valid = score(data, recipe)
            trials.append({"change": {field: value}, "valid": valid, "kept": valid > best_score})
            print(name, trials[-1], file=sys.stderr, flush=True)
            if valid > best_score:
                best, best_score = recipe, valid
    return {"trials": trials, "recipe": asdict(best), "environment": environment()}


@reporting()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", help="the data folder (default: $PYG_EXT_DATA, else ./datasets)")
    parser.add_argument("--sets", nargs="+", choices=CHOICES, default=CHOICES)
    args = parser.parse_args()
    graphs = {name: datasets.load(name, args.root) for name in args.sets}
    print(json.dumps({name: search(name, data) for name, data in graphs.items()}, indent=1))


if __name__ == "__main__":
    main()
