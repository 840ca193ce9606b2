"""Cora, CiteSeer and PubMed with their public split (Yang et al. 2016), in the folders that PyG uses.

`allx` and `ally` hold the features and one-hot labels of the first nodes: the training nodes (again in
`x` and `y`), then 500 validation nodes, then the rest. `tx` and `ty` hold the test nodes, whose ids are
in `test.index`. `graph` lists the neighbours of every node.
"""

from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, index_to_mask, remove_self_loops

from pyg_ext.datasets.downloads import locate
from pyg_ext.datasets.files import DatasetError
from pyg_ext.datasets.pickles import unpickle

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
PARTS = ("x", "y", "tx", "ty", "allx", "ally", "graph", "test.index")
NUM_VALID = 500


def load(folder: str, root: Path) -> Data:
    """The same `Data` as PyG's `Planetoid(root, folder)[0]`."""
    names = [f"ind.{folder.lower()}.{part}" for part in PARTS]
    # PyG names the folder as its user spelled the set.
    spellings = [folder, folder.capitalize(), folder.lower(), folder.upper()]
    folder = next((each for each in spellings if all((root / each / "raw" / name).is_file() for name in names)), folder)
    paths = locate(root, f"{folder}/raw", names, URL, check=_read)
    parts = [_read(path) for path in paths]
    try:
        return _assemble(*parts)
    except ValueError as error:
        raise DatasetError(f"The files in {paths[0].parent} don't fit together: {error}") from error


def _read(path: Path) -> Any:
    reader = {".index": _read_ids, ".graph": _read_graph}.get(path.suffix, _read_matrix)
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        return reader(path)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise DatasetError(f"Can't read {path} ({error}). Replace it with the one at {URL}") from error


def _read_ids(path: Path) -> Tensor:
    return torch.tensor([int(word) for word in path.read_text("utf-8-sig").split()], dtype=torch.long)


def _read_matrix(path: Path) -> Tensor:
    matrix = unpickle(path)
    if not isinstance(matrix, np.ndarray | csr_matrix) or matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError("refused: it is not a matrix of numbers")
    return torch.from_numpy((matrix.toarray() if isinstance(matrix, csr_matrix) else matrix).astype("float32"))


def _read_graph(path: Path) -> tuple[Tensor, int]:
    """The edges, and the number of nodes."""
    neighbours = unpickle(path)
    if not isinstance(neighbours, dict) or not all(isinstance(ids, list) for ids in neighbours.values()):
        raise ValueError("refused: it is not a list of neighbours for each node")
    sources = [node for node, ids in neighbours.items() for _ in ids]
    targets = list(chain.from_iterable(neighbours.values()))
    for node in chain(neighbours, targets):
        if not isinstance(node, int) or not 0 <= node < len(neighbours):
            raise ValueError(f"it names node {node!r} in a graph of {len(neighbours)} nodes")
    return torch.tensor([sources, targets], dtype=torch.long), len(neighbours)


def _assemble(
    x: Tensor,
    y: Tensor,
    tx: Tensor,
    ty: Tensor,
    allx: Tensor,
    ally: Tensor,
    graph: tuple[Tensor, int],
    test_ids: Tensor,
) -> Data:
    edge_index, num_nodes = graph
    num_train, num_known = len(y), len(ally)
    if not num_train + NUM_VALID <= num_known <= num_nodes:
        raise ValueError(f"ally has {num_known} rows, not {num_train + NUM_VALID} to {num_nodes}")
    _check_test_ids(test_ids, len(ty), range(num_known, num_nodes))
    for part, matrix, shape in [
        ("x", x, (num_train, allx.size(1))),
        ("allx", allx, (num_known, allx.size(1))),
        ("tx", tx, (len(ty), allx.size(1))),
        ("ty", ty, (len(ty), y.size(1))),
        ("ally", ally, (num_known, y.size(1))),
    ]:
        if matrix.shape != shape:
            raise ValueError(f"{part} has shape {tuple(matrix.shape)}, not {shape}")

    def by_node(known: Tensor, test: Tensor) -> Tensor:
        # CiteSeer has 15 nodes in neither file: they keep zeros, and belong to no split.
        rows = known.new_zeros(num_nodes, known.size(1))
        rows[:num_known], rows[test_ids] = known, test
        return rows

    node = torch.arange(num_nodes)
    return Data(
        x=by_node(allx, tx),
        edge_index=coalesce(remove_self_loops(edge_index)[0], num_nodes=num_nodes, sort_by_row=False),
        y=by_node(ally, ty).argmax(dim=1),
        train_mask=node < num_train,
        val_mask=(num_train <= node) & (node < num_train + NUM_VALID),
        test_mask=index_to_mask(test_ids, num_nodes),
    )


def _check_test_ids(test_ids: Tensor, count: int, allowed: range) -> None:
    if len(test_ids) != count:
        raise ValueError(f"test.index has {len(test_ids)} ids for the {count} rows of ty")
    seen = set()
    for node in test_ids.tolist():
        if node not in allowed:
            raise ValueError(f"test.index names node {node}, outside {allowed.start} to {allowed.stop - 1}")
        if node in seen:
            raise ValueError(f"test.index names node {node} twice")
        seen.add(node)
