"""Which columns hold the node ids and the ends of the edges, and the edges as pairs of node numbers."""

import logging
import re
import unicodedata
from itertools import compress

import numpy as np
import pandas as pd

from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.table import Column, Table, fold, is_position, listed, quoted

_ID_NAME = re.compile(r"(node|vertex)[ _-]?id|id")
_END_NAMES = [
    re.compile(rf"({names})([ _-]?node)?([ _-]?id)?") for names in ("source|src|from", "target|dst|dest|destination|to")
]
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?")

log = logging.getLogger(__name__)


def names_both_ends(names: list[str]) -> bool:
    return all(any(map(pattern.fullmatch, names)) for pattern in _END_NAMES)


def id_column(nodes: Table, wanted: str | int | None, labels: Column) -> Column:
    """The column called `id`, or else the first. Each row must have an id of its own."""
    named = [at for at, name in enumerate(nodes.names) if _ID_NAME.fullmatch(fold(name))]
    if wanted is None and len(named) > 1:
        raise DatasetError(f"{nodes.path}: the ids may be in {' or '.join(map(nodes.title, named))}: pass --id")
    ids = nodes.column(nodes.find(wanted, "--id") if wanted is not None else named[0] if named else 0)
    if ids.position == labels.position:
        raise DatasetError(f"{nodes.path}: {ids.title} can't hold both the ids and the labels: check --label and --id")
    if "" in ids.texts:
        raise ids.error(ids.texts.index(""), "is no id: each row below the header must be a node")
    codes = pd.factorize(_index(ids.texts))[0][ids.codes]
    if (repeats := codes != np.arange(len(codes))).any():
        at = int(repeats.argmax())
        raise DatasetError(
            f"{nodes.path}, row {nodes.rows[at]}, {ids.title}: the node {quoted(ids.texts[ids.codes[at]])} is already "
            f"in row {nodes.rows[codes[at]]}. Keep one row for each node, or name the column of ids with --id"
        )
    return ids


def read_edges(edges: Table, ids: Column, source: str | int | None, target: str | int | None) -> np.ndarray:
    """`[2, edges]`: the place in `ids` of each row's source and target."""
    nodes = _index(ids.texts)
    positions = _end_positions(edges, nodes, source, target)
    names = [edges.names[position] for position in positions]
    is_named = names_both_ends(list(map(fold, names))) or (source is not None and not is_position(source))
    if not is_named and (_find(nodes, names) >= 0).any():
        raise DatasetError(
            f"{edges.path}: the header ({listed(list(map(quoted, names)))}) looks like an edge. Add a first row "
            "that names the columns source and target, or pass --no-header if neither file has a header"
        )
    if others := [edges.title(at).removeprefix("column ") for at in range(len(edges.names)) if at not in positions]:
        log.info("Left out of the edges: %s", listed(others))
    return np.stack([_look_up(edges.column(position), ids, nodes) for position in positions])


def check_untouched(ids: Column, labels: Column, edge_index: np.ndarray) -> None:
    """Refuse a header, a title, a footnote or a row of totals that would pass for a node with no edges."""
    is_linked, last = np.bincount(edge_index.ravel(), minlength=len(ids.texts)) > 0, len(ids.texts) - 1
    for node in np.flatnonzero(~is_linked).tolist():
        text, label = fold(ids.texts[node]), labels.texts[labels.codes[node]]
        if text == fold(ids.table.names[ids.position]) or (node == 0 and _ID_NAME.fullmatch(text)):
            raise ids.error(node, "looks like a header, not a node: remove the row, or leave out --no-header")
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


def _end_positions(edges: Table, nodes: pd.Index, source: str | int | None, target: str | int | None) -> list[int]:
    if source is not None or target is not None:
        if source is None or target is None or edges.find(source, "--source") == edges.find(target, "--target"):
            raise DatasetError("--source and --target go together, and name two different columns")
        return [edges.find(source, "--source"), edges.find(target, "--target")]
    if (len(edges.names) == 2 and not all(edges.names)) or not any(edges.names):
        return [0, 1]
    named = [[at for at, name in enumerate(edges.names) if pattern.fullmatch(fold(name))] for pattern in _END_NAMES]
    if all(len(positions) == 1 for positions in named):
        return [positions[0] for positions in named]
    columns = [at for at, name in enumerate(edges.names) if name and fold(name) != "weight"]
    rivals = [at for at in columns[2:] if (_find(nodes, edges.column(at).texts) >= 0).all()]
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
    raise ends.error(unknown[0], problem)


def _index(texts: list[str]) -> pd.Index:
    """Ids match exactly, except that macOS and others store the same accent in different ways."""
    return pd.Index([unicodedata.normalize("NFC", text) for text in texts], dtype=object)


def _find(nodes: pd.Index, texts: list[str]) -> np.ndarray:
    return nodes.get_indexer(_index(texts))


def _loosely(text: str) -> str:
    return re.sub(r"^0+(?=\d)|\.0$|(?<=\d)[,. ](?=\d{3})", "", fold(text))
