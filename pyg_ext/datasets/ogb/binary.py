"""A node set in OGB's binary layout, which is ogbn-papers100M's: NumPy archives that are read in blocks."""

import math
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from torch_geometric.data import Data

from pyg_ext.datasets.files import cache_folder
from pyg_ext.datasets.ogb import graphs
from pyg_ext.datasets.ogb.files import SetFiles, open_set
from pyg_ext.datasets.ogb.scores import OgbEvaluator
from pyg_ext.datasets.ogb.sets import SETS
from pyg_ext.datasets.source import Block, Size, Source, rows_in_block
from pyg_ext.nn.models.memory import available_bytes

_DATA, _LABELS = "raw/data.npz", "raw/node-label.npz"
UNLABELLED = -1


class _Array(NamedTuple):
    """An array in an archive, whose values are still to be read from `stream`."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype

    def read(self, *shape: int) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if len(content := self.stream.read(size)) < size:
            raise EOFError("an array ends too early")
        return np.frombuffer(content, self.dtype).reshape(shape)

    def transposed(self) -> "_Array":
        return self._replace(shape=self.shape[::-1], by_column=not self.by_column)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """A matrix's rows, in blocks, each after the number of its first."""
        rows, columns = self.shape
        step = rows_in_block(columns)
        spans = ((first, min(step, rows - first)) for first in range(0, rows, step))
        if not self.by_column or columns == 1:
            yield from ((first, self.read(count, columns)) for first, count in spans)
            return
        # A row's values lie far apart, and a compressed stream can't seek.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=cache_folder()) as unpacked:
            shutil.copyfileobj(self.stream, unpacked, 2**20)
            for first, count in spans:
                block = np.empty((count, columns), self.dtype)
                for column in range(columns):
                    unpacked.seek((column * rows + first) * self.dtype.itemsize)
                    block[:, column] = self._replace(stream=unpacked).read(count)
                yield first, block


@contextmanager
def _open(files: SetFiles, name: str, key: str, kinds: str, *shape: int | None) -> Iterator[_Array]:
    """`kinds` are NumPy's letters for the dtypes that will do, and a None in `shape` stands for any length from 1."""
    with files.reading(name) as file, zipfile.ZipFile(file) as archive:
        files.require(f"{key}.npy" in archive.namelist(), name, f"has no array {key!r}")
        with archive.open(f"{key}.npy") as stream:
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            array = _Array(stream, *read_header(stream))
            fits = len(array.shape) == len(shape) and all(
                found > 0 if wanted is None else found == wanted
                for found, wanted in zip(array.shape, shape, strict=True)
            )
            expected = f"{'numbers' if 'f' in kinds else 'integers'} of shape {list(shape)}".replace("None", "any")
            fault = f"has {key!r} as {array.dtype} of shape {list(array.shape)}, not {expected}"
            files.require(fits and array.dtype.kind in kinds, name, fault)
            yield array


def open_source(name: str, root: Path) -> Source:
    with open_set(name, root) as files:
        with _open(files, _DATA, "num_nodes_list", "iu", 1) as array:
            nodes = int(array.read())
        with _open(files, _DATA, "num_edges_list", "iu", 1) as array:
            edges = int(array.read())
        with (
            _open(files, _DATA, "edge_index", "iu", 2, edges),
            _open(files, _DATA, "node_feat", "fiu", nodes, None) as x,
        ):
            size = Size(nodes, edges, x.shape[1], SETS[name].outputs)
        identity = {"files": files.stamps()}
    return Source(
        name, identity, size, partial(_blocks, name, root, size), partial(load, name, root), OgbEvaluator(name)
    )


def load(name: str, root: Path) -> Data:
    source = open_source(name, root)
    nodes, edges, features, _ = source.size
    if (needed := source.size.data_bytes) > (left := available_bytes(torch.device("cpu"))):
        raise MemoryError(
            f"Loading {name} needs about {needed / 1e9:,.2f} GB, and {left / 1e9:,.2f} GB is free: "
            f"use map_graph(open_source({name!r}))"
        )
    edge_index = np.empty((2, edges), np.int64)
    arrays: dict[str, np.ndarray] = {"x": np.empty((nodes, features), np.float32), "y": np.empty(nodes, np.int64)}
    arrays |= {f"{part}_mask": np.empty(nodes, bool) for part in graphs.PARTS}
    unfilled = arrays | {"edges": edge_index.T}
    for key, rows in source.blocks():
        unfilled[key][: len(rows)] = rows
        unfilled[key] = unfilled[key][len(rows) :]
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return Data(edge_index=torch.from_numpy(edge_index), evaluator=source.evaluator, **tensors)


def _blocks(name: str, root: Path, size: Size) -> Iterator[Block]:
    with open_set(name, root) as files:
        yield from _labels(files, name, size)
        with _open(files, _DATA, "edge_index", "iu", 2, size.edges) as array:
            for first, pairs in array.transposed().blocks():
                files.require_below(size.nodes, pairs, _DATA, f"one of {size.nodes} nodes, in 'edge_index'", first)
                yield "edges", pairs
        with _open(files, _DATA, "node_feat", "fiu", size.nodes, size.features) as array:
            for first, x in array.blocks():
                files.require_rows(np.isfinite(x), x, _DATA, "a finite number, in 'node_feat'", first)
                yield "x", x


def _labels(files: SetFiles, name: str, size: Size) -> Iterator[Block]:
    """Most nodes have NaN for a class, and are in no split."""
    masks = {key: mask.numpy() for key, mask in graphs.read_masks(files, SETS[name], size.nodes).items()}
    yield from masks.items()
    with _open(files, _LABELS, "node_label", "fiu", size.nodes, 1) as array:
        for first, y in array.blocks():
            in_split = np.any([mask[first : first + len(y), None] for mask in masks.values()], axis=0)
            is_class = (y >= 0) & (y < size.outputs) & (y == y.round())
            valid = is_class | (np.isnan(y) & ~in_split)
            files.require_rows(valid, y, _LABELS, f"a class from 0 to {size.outputs - 1}", first)
            yield "y", np.where(is_class, y.astype(np.float64), UNLABELLED).astype(np.int64)[:, 0]
