"""Node sets as memory-mapped arrays in the user's cache folder, which all processes on a machine share."""

import hashlib
import json
import logging
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pyg_ext.datasets.edge_sorting import EdgeSorter, append
from pyg_ext.datasets.files import DatasetError, cache_folder
from pyg_ext.datasets.source import MASKS, Source
from pyg_ext.graph import check_node_count

FORMAT_VERSION = 1
_INDEX = "arrays.json"
_BY_NODE = ("x", "y", *MASKS)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class MappedGraph:
    """What `map_graph` gives: read-only arrays, of which only the rows in use take memory.

    Node `i` has edges from `neighbor[ptr[i]:ptr[i + 1]]`, which is the loaders' `csr`. There are no self loops:
    GCN and GAT add their own.
    """

    x: np.ndarray
    y: np.ndarray
    train_mask: np.ndarray
    val_mask: np.ndarray
    test_mask: np.ndarray
    ptr: np.ndarray
    neighbor: np.ndarray
    symmetrized: bool
    evaluator: Any
    folder: Path


def map_graph(source: Source, symmetrize: bool = False) -> MappedGraph:
    """Open a set's arrays, converting it first if no process has. The folder appears whole or not at all.

    Args:
        source: From `datasets.open_source`, or your own.
        symmetrize: Add the reverse of each edge, and merge repeated edges.
    """
    identity = json.dumps([FORMAT_VERSION, source.identity, source.size, symmetrize], sort_keys=True)
    folder = cache_folder() / "mapped" / f"{source.name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if not folder.exists():
        log.info("Converting %s, once, into %s", source.name, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():  # Another process may have held the lock.
                _create(source, symmetrize, folder)
    return MappedGraph(**_open_arrays(folder), symmetrized=symmetrize, evaluator=source.evaluator, folder=folder)


def _create(source: Source, symmetrize: bool, folder: Path) -> None:
    staging = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)  # A killed conversion leaves it.
    nodes, edges, features, _ = source.size
    check_node_count(nodes)
    needed = nodes * (4 * features + 19) + 16 * edges * (1 + symmetrize)  # Each edge has two keys while it is dealt.
    if needed > (free := shutil.disk_usage(folder.parent).free):
        raise DatasetError(
            f"Converting {source.name} needs {needed / 1e9:,.1f} GB of disk, and {folder.parent} has "
            f"{free / 1e9:,.1f} GB free: set XDG_CACHE_HOME to a folder on a larger disk"
        )
    staging.mkdir()
    try:
        index = {"format_version": FORMAT_VERSION, "arrays": _write_arrays(source, symmetrize, staging)}
        (staging / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        for path in staging.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_arrays(source: Source, symmetrize: bool, folder: Path) -> dict[str, Any]:
    """Gives each array's dtype and shape."""
    arrays: dict[str, Any] = {}

    def require(holds: Any, fault: str) -> None:
        if not holds:
            raise DatasetError(f"Can't convert {source.name}: {fault}")

    def write(name: str, rows: np.ndarray) -> None:
        known = arrays.setdefault(name, {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]})
        alike = known["dtype"] == rows.dtype.str and known["shape"][1:] == list(rows.shape[1:])
        require(alike, f"the blocks of {name} differ in dtype or width")
        known["shape"][0] += len(rows)
        append(folder / name, rows)

    nodes, _, features, _ = source.size
    sorter = EdgeSorter(folder, nodes, symmetrize)
    for name, rows in source.blocks():
        require(name in ("edges", *_BY_NODE), f"{name!r} is none of edges, {', '.join(_BY_NODE)}")
        if name == "edges":
            require(rows.shape[1:] == (2,) and rows.dtype.kind in "iu", "edges must be integers of shape [count, 2]")
            require(((rows >= 0) & (rows < nodes)).all(), f"an edge names a node outside 0 to {nodes - 1}")
            sorter.add(rows)
            continue
        if name == "x":
            rows = rows.astype(np.float32, copy=False)
            require(rows.shape[1:] == (features,), f"x must have {features} columns, got shape {list(rows.shape)}")
            require(np.isfinite(rows).all(), "x holds NaN or infinite values")
        write(name, rows)
    for name in _BY_NODE:
        found = arrays[name]["shape"][0] if name in arrays else 0
        require(found == nodes, f"{name} has {found} rows for {nodes} nodes")
    write("ptr", np.zeros(1, np.int64))
    for ends, neighbors in sorter.rows():
        write("ptr", ends)
        write("neighbor", neighbors)
    return arrays


def _open_arrays(folder: Path) -> dict[str, np.ndarray]:
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if index["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format version {index['format_version']}, not {FORMAT_VERSION}")
        return {name: _open(folder / name, **index["arrays"][name]) for name in (*_BY_NODE, "ptr", "neighbor")}
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise DatasetError(f"{folder} is damaged ({error}): delete it to convert the set again") from error


def _open(path: Path, dtype: str, shape: list[int]) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if path.stat().st_size != size:
        raise ValueError(f"{path.name} does not have {size} bytes")
    return np.memmap(path, dtype, "r", shape=tuple(shape)) if size else np.empty(shape, dtype)
