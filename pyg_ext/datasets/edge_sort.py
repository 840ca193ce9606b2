"""Groups more edges than memory holds by their target: one pass deals them into files, and each file is sorted."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

EDGES_IN_BUCKET = 2**22


class EdgeSorter:
    """Takes edges in blocks, and leaves out loops. It holds a count for each node, and one bucket of edges.

    With `symmetrize`, it adds the reverse of each edge and merges repeated ones.
    """

    def __init__(self, scratch: Path, num_nodes: int, symmetrize: bool) -> None:
        self._scratch, self._num_nodes, self._symmetrize = scratch, num_nodes, symmetrize
        self._counts = np.zeros(num_nodes, np.int64)
        self._unsorted = scratch / "unsorted"
        self._unsorted.touch()

    def add(self, edges: np.ndarray) -> None:
        """`edges [count, 2]` must be in range."""
        edges = edges[edges[:, 0] != edges[:, 1]].astype(np.int64, copy=False)
        for source, target in (edges.T, edges.T[::-1])[: 1 + self._symmetrize]:
            np.add.at(self._counts, target, 1)
            append(self._unsorted, target * self._num_nodes + source)  # These keys sort by target, then by source.

    def rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For one range of targets after another, where their rows end in the CSR, and their neighbours."""
        ends = np.cumsum(self._counts, out=self._counts)
        cuts = np.searchsorted(ends, np.arange(EDGES_IN_BUCKET, ends[-1], EDGES_IN_BUCKET))
        bounds = np.unique([0, *cuts, self._num_nodes])
        buckets = [self._scratch / f"bucket-{first}" for first in bounds[:-1]]
        self._deal(bounds * self._num_nodes, buckets)
        done = 0
        for bucket, first, last in zip(buckets, bounds, bounds[1:], strict=False):
            keys = np.fromfile(bucket, np.int64)
            bucket.unlink()
            keys.sort()
            if self._symmetrize:
                keys = keys[np.diff(keys, prepend=-1) > 0]
            row_ends = np.searchsorted(keys, np.arange(first + 1, last + 1) * self._num_nodes)
            yield done + row_ends, (keys % self._num_nodes).astype(np.int32)
            done += len(keys)

    def _deal(self, bounds: np.ndarray, buckets: list[Path]) -> None:
        for bucket in buckets:
            bucket.touch()
        with self._unsorted.open("rb") as file:
            while len(keys := np.fromfile(file, np.int64, EDGES_IN_BUCKET)):
                keys.sort()
                for bucket, part in zip(buckets, np.split(keys, np.searchsorted(keys, bounds[1:-1])), strict=True):
                    append(bucket, part)
        self._unsorted.unlink()


def append(path: Path, array: np.ndarray) -> None:
    """Unlike a write to a memory map, this raises an error on a full disk."""
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(array).data)
