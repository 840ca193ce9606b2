"""Which columns hold the node ids and the ends of the edges, and the edges as pairs of node numbers."""

import logging
import re
from itertools import compress

import numpy as np
import pandas as pd

from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.tables.headers import END_NAMES, id_key, is_like_id
from pyg_ext.datasets.tables.table import Column, Table, fold, listed, quoted

_ID_NAME = re.compile(r"(node|vertex)[ _-]?id|id")
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?")

log = logging.getLogger(__name__)


def id_position(nodes: Table, wanted: str | int | None) -> int:
    """The column called `id`, or else the first."""
    named = [at for at, name in enumerate(nodes.names) if _ID_NAME.fullmatch(fold(name))]
    if wanted is None and len(named) > 1:
        raise DatasetError(f"{nodes.path}: the ids may be in {' or '.join(map(nodes.title, named))}: pass --id")
    return nodes.find(wanted, "--id") if wanted is not None else named[0] if named else 0


def distinct_ids(nodes: Table, position: int) -> Column:
    """The ids, in a table with one row for each. A row that repeats another, cell for cell, is left out."""
    ids = nodes.column(position)
    if "" in ids.texts:
        raise ids.error(ids.texts.index(""), "is no id: each row below the header must be a node")
    codes = pd.factorize(_index(ids.texts))[0][ids.codes]
    first = np.unique(codes, return_index=True)[1][codes]
    is_first = first == np.arange(len(first))
    if is_first.all():
        return ids
    # A column with no name in the header holds row numbers.
    for other in (at for at, name in enumerate(nodes.names) if at != position and (name or not any(nodes.names))):
        cells = nodes.column(other).codes
        if (differs := cells != cells[first]).any():
            at = int(differs.argmax())
            raise DatasetError(
                f"{nodes.path}, row {nodes.rows[at]}, {ids.title}: the node {quoted(ids.texts[ids.codes[at]])} is "
                f"already in row {nodes.rows[first[at]]}, with another value in {nodes.title(other)}. Keep one row "
                "for each node, or name the column of ids with --id"
            )
    log.info("%s: repeated rows count once (%s left out)", nodes.path, f"{np.count_nonzero(~is_first):,}")
    return nodes.only(is_first).column(position)


def end_columns(edges: Table, ids: Column, source: str | int | None, target: str | int | None) -> list[Column]:
    """The columns of the sources and of the targets."""
    positions = _end_positions(edges, ids, source, target)
    log.info("Edges go from %s to %s of %s", *map(edges.title, positions), edges.path)
    if others := [edges.title(at).removeprefix("column ") for at in range(len(edges.names)) if at not in positions]:
        log.info("Left out of the edges: %s", listed(others))
    return list(map(edges.column, positions))


def edge_pairs(ends: list[Column], ids: Column) -> np.ndarray:
    """`[2, edges]`: the place in `ids` of each row's source and target."""
    nodes = _index(ids.texts)
    return np.stack([_look_up(column, ids, nodes) for column in ends])


def check_untouched(ids: Column, labels: Column, edge_index: np.ndarray) -> None:
    """Refuse a header, a title, a footnote or a row of totals that would pass for a node with no edges."""
    is_linked, last = np.bincount(edge_index.ravel(), minlength=len(ids.texts)) > 0, len(ids.texts) - 1
    # A header that is read as a node makes a class of its own.
    is_lone_label = not any(ids.table.names) and labels.texts[0] and labels.counts()[0] == 1
    for node in np.flatnonzero(~is_linked).tolist():
        text, label = fold(ids.texts[node]), labels.texts[labels.codes[node]]
        is_header = node == 0 and (_ID_NAME.fullmatch(text) or (is_lone_label and not is_like_id(text, ids.texts[1:])))
        if is_header or text == fold(ids.table.names[ids.position]):
            raise ids.error(node, "looks like a header, not a node: remove or move the row, or leave out --no-header")
        if node == last and _TOTAL.fullmatch(text) and (labels.counts()[-1] == 1 or not label):
            raise ids.error(node, "looks like a row of totals, not a node: remove the row, or move it up")
        if node in (0, last) and not label and " " in text and " " not in "".join(compress(ids.texts, is_linked)):
            raise ids.error(
                node, "looks like a title or a note, not a node: remove the row, or move it among the others"
            )


def check_unnamed_ids(ids: Column, edge_index: np.ndarray) -> None:
    """pandas saves row numbers as a first column with no name, and numeric ids would match those just as well."""
    table = ids.table
    if ids.position == 0 and not table.names[0] and table.names[1]:
        linked = [ids.texts[node] for node in np.flatnonzero(np.bincount(edge_index.ravel()))]
        rival = table.column(1).texts
        if rival != ids.texts and set(linked) <= set(rival):
            raise DatasetError(f"{table.path}: the ids may be in column 1 or in {table.title(1)}: pass --id")


def _end_positions(edges: Table, ids: Column, source: str | int | None, target: str | int | None) -> list[int]:
    if source is not None or target is not None:
        if source is None or target is None or edges.find(source, "--source") == edges.find(target, "--target"):
            raise DatasetError("--source and --target go together, and name two different columns")
        return [edges.find(source, "--source"), edges.find(target, "--target")]
    if (len(edges.names) == 2 and not all(edges.names)) or not any(edges.names):
        return [0, 1]
    named = [[at for at, name in enumerate(edges.names) if pattern.fullmatch(fold(name))] for pattern in END_NAMES]
    if all(len(positions) == 1 for positions in named):
        return [positions[0] for positions in named]
    columns = [at for at, name in enumerate(edges.names) if name and fold(name) != "weight"]
    rivals = [at for at in columns[2:] if (_find(_index(ids.texts), edges.column(at).texts) >= 0).all()]
    if rivals or len(columns) < 2:
        choice = listed([quoted(name) for name in edges.names])
        raise DatasetError(f"{edges.path}: pass --source and --target to say which of {choice} are an edge's ends")
    first, second = columns[:2]
    return [second, first] if named[0] == [second] or named[1] == [first] else [first, second]


def _look_up(ends: Column, ids: Column, nodes: pd.Index) -> np.ndarray:
    places = _find(nodes, ends.texts)
    unknown = np.flatnonzero(places < 0)
    if not len(unknown):
        return places[ends.codes]
    text = _loosely(ends.texts[unknown[0]])
    similar = next((each for each in ids.texts if _loosely(each) == text), None)
    problem = f"is not an id in {ids.title} of {ids.table.path}"
    problem += f", which has {quoted(similar)}" if similar else ""
    if len(unknown) > 1:
        problem += f" (nor are {len(unknown) - 1:,} more of this column's {len(places):,} ids)"
    if 2 * len(unknown) > len(places):
        problem += ". If these are the wrong columns, pass --id, or --source and --target"
    if unknown[0] == 0 and text and not similar:
        problem += ". If this row is a header, give its names as --source and --target"
    raise ends.error(unknown[0], problem)


def _index(texts: list[str]) -> pd.Index:
    return pd.Index(list(map(id_key, texts)), dtype=object)


def _find(nodes: pd.Index, texts: list[str]) -> np.ndarray:
    return nodes.get_indexer(_index(texts))


def _loosely(text: str) -> str:
    return re.sub(r"^0+(?=\d)|\.0$|(?<=\d)[,. ](?=\d{3})", "", fold(text))
