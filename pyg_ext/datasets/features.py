"""The columns of a node table as a feature matrix."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pyg_ext.datasets.cells import MISSING, categories, quantities
from pyg_ext.datasets.table import Column, fold, listed

# Text with more different values than this for each filled row is a name or a remark, not a category.
_NEARLY_UNIQUE = 0.8
# A few rows can look like a leak by accident: a pattern counts once it is less likely than this.
_CHANCE = 1e-3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Known:
    """All that the choice of columns may know of the labels: those of the training nodes, and who has none."""

    classes: list[str]
    train_nodes: np.ndarray
    train_classes: np.ndarray
    unlabelled: np.ndarray


class _UnusableError(Exception):
    """Why a column is left out."""


def encode(columns: Iterable[Column], known: Known, decimal: str | None) -> list[sparse.csc_matrix]:
    """A block of features for each usable column. Logs what became of every column."""
    blocks, outcomes = [], defaultdict(list)
    for column in columns:
        try:
            outcome, block = _encode(column, known, decimal)
            blocks.append(block)
        except _UnusableError as reason:
            outcome = f"Left out, {reason}"
        outcomes[outcome].append(column.title.removeprefix("column "))
    for outcome, titles in sorted(outcomes.items()):
        log.info("%s: %s", outcome, listed(titles, 100 if outcome.startswith("Left out") else 12))
    return blocks


def scaled(values: np.ndarray) -> sparse.csc_matrix:
    """Values of about unit size, and a second feature that marks the missing ones, if there are any."""
    missing = np.isnan(values)
    present = values[~missing] / (np.abs(values[~missing]).max() or 1)
    if 2 * np.count_nonzero(present) > len(present) and not np.isin(present, (0, 1)).all():
        present = (present - present.mean()) / (present.std() or 1)
    elif present.any():  # Flags and counts keep their zeros, and so stay sparse.
        present /= np.sqrt(np.square(present).sum() / np.count_nonzero(present))
    block = np.zeros((len(values), 1 + missing.any()), np.float32)
    block[~missing, 0], block[missing, -1] = present, 1
    return sparse.csc_matrix(block)


def _encode(column: Column, known: Known, decimal: str | None) -> tuple[str, sparse.csc_matrix]:
    if any(column.table.names) and not column.table.names[column.position]:
        raise _UnusableError("with no name in the header")
    values = quantities(column, decimal)
    if values is None:
        codes = categories(column)[0][column.codes]
    else:
        codes = np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])[column.codes]
    if codes.min() == codes.max():
        raise _UnusableError("the same in every row")
    _refuse_leak(column, codes, known)
    if values is None:
        return "Categories", _one_hot(codes)
    values = values[column.codes]
    # Files are often sorted by label, which a row number would then give away.
    if (np.diff(values) == 1).all():
        raise _UnusableError("the row number")
    return "Numbers and dates", scaled(values)


def _refuse_leak(column: Column, codes: np.ndarray, known: Known) -> None:
    """Refuse a column that is the label in another form, or that is only filled in once the label is."""
    is_gap = np.array([text.lower() in MISSING for text in column.texts])
    codes = np.where(is_gap[column.codes], -1, codes)
    seen, to_predict = codes[known.train_nodes], codes[known.unlabelled]
    example = np.zeros(len(known.classes), int)
    example[known.train_classes] = known.train_nodes
    follows_label = (codes[example][known.train_classes] == seen).all()

    # The rows to predict may hold a stand-in for a gap, such as "unknown", -1, or 0 in a flag for one class.
    filler = to_predict[0] if len(to_predict) else -1
    is_uniform = (to_predict == filler).all()
    chance = np.mean(np.append(seen, to_predict) == filler) ** (len(to_predict) - (filler >= 0))
    if is_uniform and chance < _CHANCE and (filler < 0 or follows_label or filler not in seen):
        raise _UnusableError(f"{'empty' if filler < 0 else 'the same'} in all the rows to predict")

    if follows_label and len(set(codes[example])) == len(example):
        # Other names for the classes are a fair clue only if the rows to predict have them too.
        same_text = [fold(column.texts[code]) for code in column.codes[example]] == list(map(fold, known.classes))
        if same_text or (
            not np.isin(to_predict, seen[seen >= 0]).any() and 0.5 ** (len(seen) - len(example)) < _CHANCE
        ):
            raise _UnusableError("a copy of the label")


def _one_hot(codes: np.ndarray) -> sparse.csc_matrix:
    """A feature for each category that occurs twice or more."""
    rows = np.flatnonzero(codes >= 0)
    counts = np.bincount(codes[rows])
    if len(counts) > _NEARLY_UNIQUE * len(rows):
        raise _UnusableError("text that is nearly unique to each row")
    block = sparse.csc_matrix((np.ones(len(rows), np.float32), (rows, codes[rows])), (len(codes), len(counts)))
    return block[:, counts > 1]
