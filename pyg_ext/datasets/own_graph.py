"""A user's graph, from a table of nodes and a table of edges."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from scipy import sparse
from torch_geometric.data import Data

from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.tables import headers, links
from pyg_ext.datasets.tables.features import encode, scaled
from pyg_ext.datasets.tables.labels import read_labels, read_split
from pyg_ext.datasets.tables.labels import split as random_split
from pyg_ext.datasets.tables.leaks import Known
from pyg_ext.datasets.tables.table import Column, is_position, listed, quoted, read_table

# Of the rules that turn tables into a graph. An unfinished run holds only its graph's digest, and records the revision
# so that it can read the same graph again: a change that gives any table another graph needs a new one.
REVISION = 2
# From this share of non-zeros, a dense matrix is the smaller one.
_DENSE_FROM = 0.2
# Nodes with fewer non-zero features, on average, may need the structure to tell their classes apart.
_RICH_FROM = 48

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnGraph:
    """A graph ready for `training.fit`, with the user's names for its nodes and classes.

    Attributes:
        data: `x` (sparse if mostly zeros), `edge_index`, `y` (-1 for the nodes to predict) and the three masks.
        ids: Each node's id, in the file's order.
        classes: Each class's label.
        revision: As for `read_graph`.
    """

    data: Data
    ids: list[str]
    classes: list[str]
    revision: int = REVISION

    def state(self) -> dict[str, Any]:
        """The graph as `torch.load(weights_only=True)` accepts it, with a digest of all that it holds."""
        tensors = dict(sorted(self.data.items()))
        digest = xxhash.xxh3_128(repr((self.ids, self.classes, self.data.x.shape)).encode())
        for tensor in tensors.values():
            for part in (tensor.indices(), tensor.values()) if tensor.is_sparse else (tensor,):
                digest.update(part.contiguous().numpy().data)
        # One string each, because the restricted unpickler is slow on long lists. No cell holds a NUL.
        names = {"ids": "\0".join(self.ids), "classes": "\0".join(self.classes)}
        return {"data": tensors, **names, "digest": digest.hexdigest()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "OwnGraph":
        return cls(Data(**state["data"]), state["ids"].split("\0"), state["classes"].split("\0"))


def read_graph(
    edges: str | os.PathLike[str],
    nodes: str | os.PathLike[str],
    label: str | int,
    *,
    directed: bool = False,
    header: bool = True,
    id: str | int | None = None,
    source: str | int | None = None,
    target: str | int | None = None,
    ignore: Sequence[str | int] = (),
    unlabelled: str | None = None,
    decimal: Literal[".", ","] | None = None,
    split_seed: int = 0,
    split: str | int | None = None,
    keep: Sequence[str | int] = (),
    as_classes: bool = False,
    revision: int = REVISION,
) -> OwnGraph:
    """Read two CSV files. A column is given by its name or its position: 1 is the first, and -1 the last.

    Args:
        edges: A file with a row for each edge.
        nodes: A file with a row for each node.
        label: The column of classes. Nodes with an empty one are to be predicted.
        directed: Let only the target of each edge see its source.
        header: `False` says that `nodes` has no header, and that a first row of ids in `edges` is an edge. By default
            each file's first row is a header unless it holds ids.
        id: The column of node ids. By default it is the one called `id`, or else the first.
        source: The column where edges start. By default it is the one called `source`, or else the first.
        target: The column where edges end.
        ignore: Columns of `nodes` that must not become features.
        unlabelled: A label, such as `NA`, that stands for an empty one.
        decimal: The decimal mark, for columns that leave it open.
        split_seed: Fixes which labelled nodes are held out.
        split: A column that says `train`, `val` or `test` for each labelled node, in place of a random split.
        keep: Columns that become features even if they seem to give the label away.
        as_classes: Take labels that look like a quantity, such as `250.01`, as codes for classes.
        revision: The rules to read by. Earlier ones, which let more mistakes pass, are for resuming a run that began
            with them.

    Raises:
        DatasetError: A file is malformed or ambiguous. The message names the file and the row.
    """
    if revision not in range(1, REVISION + 1):
        raise DatasetError(f"This pyg-ext reads tables by revisions 1 to {REVISION} of its rules, got {revision!r}")
    if split is not None and split_seed:
        raise DatasetError("--split-seed is for a random split: leave it out, or leave out --split")
    ids, edge_index = _read_tables(
        Path(nodes).expanduser(), Path(edges).expanduser(), label, header, id, source, target, revision
    )
    node_table = ids.table
    labels = node_table.column(node_table.find(label, "--label"))
    if revision > 1:
        links.check_untouched(ids, labels, edge_index)
    if id is None:
        links.check_unnamed_ids(ids, edge_index)
    edge_rows, edge_index = edge_index.shape[1], _distinct(edge_index, len(ids.texts), directed)

    y, classes = read_labels(labels, unlabelled, as_classes or revision == 1)
    parts = [] if split is None else [node_table.find(split, "--split")]
    masks = read_split(node_table.column(*parts), y, classes) if parts else random_split(y, split_seed, revision)
    train, valid, test = map(np.flatnonzero, masks.values())
    known = Known(classes, train, y[train], np.flatnonzero(y < 0))
    log.info("Nodes: %s, with ids from %s. Edge rows: %s", f"{len(y):,}", ids.title, f"{edge_rows:,}")
    log.info("Classes in %s: %s", labels.title, listed([quoted(each) for each in classes]))
    sizes = (f"{len(part):,}" for part in (train, valid, test, known.unlabelled))
    log.info("Split: %s to train, %s to validate, %s to test, %s unlabelled", *sizes)

    unused = {ids.position, labels.position, *parts, *(node_table.find(each, "--ignore") for each in ignore)}
    columns = (node_table.column(at) for at in range(len(node_table.names)) if at not in unused)
    blocks = encode(columns, known, decimal, {node_table.find(each, "--keep") for each in keep}, revision)
    if not blocks:
        log.info("No usable features: learning from the structure alone")
    if sum(block.nnz for block in blocks) < _RICH_FROM * len(y):
        blocks += _structure(edge_index, len(y), directed)
    arrays = {"edge_index": edge_index, "y": y, **masks}
    data = Data(x=_tensor(blocks), **{key: torch.from_numpy(array) for key, array in arrays.items()})
    return OwnGraph(data, ids.texts, classes, revision)


def _read_tables(
    nodes: Path,
    edges: Path,
    label: str | int,
    header: bool,
    id: str | int | None,
    source: str | int | None,
    target: str | int | None,
    revision: int,
) -> tuple[Column, np.ndarray]:
    """The node ids, and the edges between them. Each file tells whether the other's first row is a header."""
    table = read_table(nodes, partial(headers.of_nodes, label) if header else headers.absent)
    table.find(label, "--label")  # A mistyped name should not wait for the edges.
    ids = table.column(links.id_position(table, id))
    edge_table = read_table(edges, partial(headers.of_edges, ids.texts, source, header, revision))
    ends = links.end_columns(edge_table, ids, source, target)
    if revision > 1 and header and is_position(label) and headers.is_a_node(ids, table.find(label, "--label"), ends):
        table = read_table(nodes, headers.absent)
    ids = links.distinct_ids(table, links.id_position(table, id))
    if ids.position == table.find(label, "--label"):
        raise DatasetError(f"{nodes}: {ids.title} can't hold both the ids and the labels: check --label and --id")
    return ids, links.edge_pairs(ends, ids)


def _distinct(edge_index: np.ndarray, num_nodes: int, directed: bool) -> np.ndarray:
    """Each edge once, and unless `directed` once the other way too."""
    pairs = sparse.csr_matrix((np.ones(edge_index.shape[1], bool), tuple(edge_index)), (num_nodes, num_nodes))
    pairs = (pairs if directed else pairs + pairs.T).tocoo()
    return np.stack([pairs.row, pairs.col], dtype=np.int64)


def _structure(edge_index: np.ndarray, num_nodes: int, directed: bool) -> list[sparse.csc_matrix]:
    """A feature of its own for each node, which makes the first layer's weights an embedding; and its degrees."""
    degrees = (np.log1p(np.bincount(ends, minlength=num_nodes)) for ends in edge_index[: 1 + directed])
    return [sparse.identity(num_nodes, np.float32, "csc"), *map(scaled, degrees)]


def _tensor(blocks: list[sparse.csc_matrix]) -> torch.Tensor:
    x = sparse.hstack(blocks, format="csc")
    if x.nnz >= _DENSE_FROM * x.shape[0] * x.shape[1]:
        return torch.from_numpy(x.toarray(order="C"))
    x = x.tocsr().tocoo()
    indices = torch.from_numpy(np.stack([x.row, x.col], dtype=np.int64))
    return torch.sparse_coo_tensor(indices, torch.from_numpy(x.data), x.shape, is_coalesced=True, check_invariants=True)
