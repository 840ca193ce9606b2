"""The columns of a node table as a feature matrix."""

import logging
from collections import defaultdict
from collections.abc import Container, Iterable

import numpy as np
from scipy import sparse

from pyg_ext.datasets.tables.cells import categories, quantities
from pyg_ext.datasets.tables.leaks import Known, is_split, leak
from pyg_ext.datasets.tables.table import Column, listed

# Text with more different values than this for each filled row is a name or a remark, not a category.
_NEARLY_UNIQUE = 0.8

log = logging.getLogger(__name__)


class _UnusableError(Exception):
    """Why a column is left out."""


def encode(
    columns: Iterable[Column], known: Known, decimal: str | None, keep: Container[int], revision: int
) -> list[sparse.csc_matrix]:
    """A block of features for each usable column. Logs what became of every column.

    The columns at the positions in `keep` are not suspected of giving the label away.
    """
    blocks, outcomes = [], defaultdict(list)
    for column in columns:
        try:
            outcome, block = _encode(column, None if column.position in keep else known, decimal, revision)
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


def _encode(column: Column, known: Known | None, decimal: str | None, revision: int) -> tuple[str, sparse.csc_matrix]:
    if any(column.table.names) and not column.table.names[column.position]:
        raise _UnusableError("with no name in the header")
    if known and revision > 1 and is_split(column):
        raise _UnusableError("a split of the rows (--split follows it)")
    values = quantities(column, decimal, revision)
    if values is None:
        codes = categories(column)[0][column.codes]
    else:
        codes = np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])[column.codes]
    if codes.min() == codes.max():
        raise _UnusableError("the same in every row")
    if known and (reason := leak(column, codes, known, revision)):
        raise _UnusableError(f"{reason} (--keep uses it)")
    if values is None:
        return "Categories", _one_hot(codes)
    values = values[column.codes]
    # Files are often sorted by label, which a row number would then give away.
    if (np.diff(values) == 1).all():
        raise _UnusableError("the row number")
    return "Numbers and dates", scaled(values)


def _one_hot(codes: np.ndarray) -> sparse.csc_matrix:
    """A feature for each category that occurs twice or more."""
    rows = np.flatnonzero(codes >= 0)
    counts = np.bincount(codes[rows])
    if len(counts) > _NEARLY_UNIQUE * len(rows):
        raise _UnusableError("text that is nearly unique to each row")
    block = sparse.csc_matrix((np.ones(len(rows), np.float32), (rows, codes[rows])), (len(codes), len(counts)))
    return block[:, counts > 1]
