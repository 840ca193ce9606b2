"""A node set before it is read: enough to judge whether it fits, and to read it whole or in blocks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch_geometric.data import Data

MASKS = ("train_mask", "val_mask", "test_mask")
VALUES_IN_BLOCK = 2**21

Block = tuple[str, np.ndarray]


class Size(NamedTuple):
    """`edges` counts each direction, and `outputs` the classes or targets."""

    nodes: int
    edges: int
    features: int
    outputs: int


@dataclass(frozen=True)
class Source:
    """A graph with labelled nodes that may be too large for memory.

    Attributes:
        name: What it is called.
        identity: JSON that changes whenever its content does.
        size: Known without reading it.
        blocks: Gives its rows as `(name, rows)`, each name's in order. The names are `x`, `y`, `train_mask`,
            `val_mask` and `test_mask`, with a row for each node, and `edges`, whose rows are a source and a target.
        load: Gives all of it, in memory. Only full-batch training needs that.
        evaluator: Its score, if that is not plain accuracy.
    """

    name: str
    identity: Mapping[str, Any]
    size: Size
    blocks: Callable[[], Iterable[Block]]
    load: Callable[[], Data] | None = None
    evaluator: Any = None


def rows_in_block(width: int) -> int:
    return max(VALUES_IN_BLOCK // width, 1)
