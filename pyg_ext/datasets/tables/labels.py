"""The label column as classes, and the split of the labelled nodes."""

import logging

import numpy as np

from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.tables.cells import MISSING, are_amounts, categories
from pyg_ext.datasets.tables.table import Column, fold, listed, quoted

MOST_CLASSES = 2000
# Of the labelled nodes, for validation, and as many again for the test.
_HELD_OUT = 0.15
# The mask that each word in a user's column of splits stands for.
PARTS = {
    **dict.fromkeys(["train", "training"], "train_mask"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val_mask"),
    **dict.fromkeys(["test", "testing", "holdout"], "test_mask"),
}

log = logging.getLogger(__name__)


def read_labels(column: Column, unlabelled: str | None, as_classes: bool) -> tuple[np.ndarray, list[str]]:
    """Each node's class, -1 for the nodes to predict, and each class's commonest spelling."""
    category, _ = categories(column)
    for code, text in enumerate(column.texts):
        if unlabelled is not None and fold(text) == fold(unlabelled):
            category[code] = -1
        elif unlabelled is None and text and fold(text) in MISSING:
            raise column.error(
                code,
                f"may be a class or a missing label: pass --unlabelled {quoted(text)} to predict such rows, "
                "or --unlabelled '' to keep it as a class",
            )

    spellings: dict[int, list[str]] = {}
    for code in np.argsort(-column.counts(), kind="stable"):
        if category[code] >= 0:
            spellings.setdefault(category[code], []).append(column.texts[code])
    used = sorted(spellings)
    classes = [spellings[each][0] for each in used]
    y = np.where(category < 0, -1, np.searchsorted(used, category))[column.codes]
    _check_classes(column, classes, int((y >= 0).sum()), as_classes)
    merged = [" = ".join(map(quoted, texts[:5])) for texts in spellings.values() if len(texts) > 1]
    if merged:
        log.info("Read as the same label: %s", listed(merged))
    return y, classes


def _check_classes(column: Column, classes: list[str], labelled: int, as_classes: bool) -> None:
    found = f"{column.table.path}: {column.title} has {len(classes):,} different labels in {labelled:,} labelled rows"
    if len(classes) < 2:
        raise DatasetError(f"{found}; training needs at least two")
    if len(classes) > min(MOST_CLASSES, max(labelled // 2, 10)):
        raise DatasetError(
            f"{found} ({listed([quoted(name) for name in classes], 3)}). --label takes classes that repeat, "
            f"at most {MOST_CLASSES:,}, and not amounts or names"
        )
    if not as_classes and are_amounts(classes):
        raise DatasetError(
            f"{found} ({listed([quoted(name) for name in classes], 3)}), which look like a quantity. pyg-ext learns "
            "classes, and does no regression: group the values into ranges, or pass --as-classes if they are codes"
        )
    if labelled < len(classes) + 2:
        raise DatasetError(f"{found}; training needs one row for each class, and two more to hold out")


def split(y: np.ndarray, seed: int, revision: int) -> dict[str, np.ndarray]:
    """Masks that share out each class in proportion, with at least one of its nodes left to train on."""
    if seed < 0:
        raise ValueError(f"The split's seed must be at least 0, got {seed}")
    labelled = np.random.default_rng(seed).permutation(np.flatnonzero(y >= 0))
    labelled = labelled[np.argsort(y[labelled], kind="stable")]
    spare = labelled[1:][np.diff(y[labelled]) == 0]
    count = 2 * min(max(round(_HELD_OUT * len(labelled)), 1), len(spare) // 2)
    held_out = spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)]
    valid, test = np.zeros((2, len(y)), dtype=bool)
    valid[held_out[::2]] = test[held_out[1::2]] = True
    for part in (valid, test):
        # On a single class a constant answer would get full marks, so add a node of each other class.
        if revision > 1 and len(np.unique(y[part])) == 1:
            left = spare[~(valid | test)[spare] & (y[spare] != y[part][0])]
            part[left[np.unique(y[left], return_index=True)[1]]] = True
    return {"train_mask": (y >= 0) & ~valid & ~test, "val_mask": valid, "test_mask": test}


def read_split(column: Column, y: np.ndarray, classes: list[str]) -> dict[str, np.ndarray]:
    """The masks that a user's own column gives. What it says of the nodes to predict does not matter."""
    parts = np.array([PARTS.get(fold(text), "") for text in column.texts])[column.codes]
    if (stray := (y >= 0) & (parts == "")).any():
        raise column.error(column.codes[stray.argmax()], "is not train, val or test, which each labelled row needs")
    masks = {part: (y >= 0) & (parts == part) for part in dict.fromkeys(PARTS.values())}
    found = f"{column.table.path}: {column.title} has no"
    for part, mask in masks.items():
        if not mask.any():
            raise DatasetError(f"{found} labelled row for {part.removesuffix('_mask')}: add some, or leave out --split")
    if len(unseen := np.setdiff1d(np.arange(len(classes)), y[masks["train_mask"]])):
        raise DatasetError(f"{found} row to train on for {listed([quoted(classes[each]) for each in unseen])}")
    return masks
