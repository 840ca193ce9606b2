"""The label column as classes, and the split of the labelled nodes."""

import logging

import numpy as np

from pyg_ext.datasets.cells import MISSING, categories
from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.table import Column, fold, listed, quoted

MOST_CLASSES = 2000
# Of the labelled nodes, for validation, and as many again for the test.
_HELD_OUT = 0.15

log = logging.getLogger(__name__)


def read_labels(column: Column, unlabelled: str | None) -> tuple[np.ndarray, list[str]]:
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
    _check_classes(column, classes, int((y >= 0).sum()))
    merged = [" = ".join(map(quoted, texts[:5])) for texts in spellings.values() if len(texts) > 1]
    if merged:
        log.info("Read as the same label: %s", listed(merged))
    return y, classes


def _check_classes(column: Column, classes: list[str], labelled: int) -> None:
    found = f"{column.table.path}: {column.title} has {len(classes):,} different labels in {labelled:,} labelled rows"
    if len(classes) < 2:
        raise DatasetError(f"{found}; training needs at least two")
    if len(classes) > min(MOST_CLASSES, max(labelled // 2, 10)):
        raise DatasetError(
            f"{found} ({listed([quoted(name) for name in classes], 3)}). --label takes classes that repeat, "
            f"at most {MOST_CLASSES:,}, and not amounts or names"
        )
    if labelled < len(classes) + 2:
        raise DatasetError(f"{found}; training needs one row for each class, and two more to hold out")


def split(y: np.ndarray, seed: int) -> dict[str, np.ndarray]:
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
    return {"train_mask": (y >= 0) & ~valid & ~test, "val_mask": valid, "test_mask": test}
