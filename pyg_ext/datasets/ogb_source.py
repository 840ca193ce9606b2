"""OGB's node sets, read in blocks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pyg_ext.datasets import ogb
from pyg_ext.datasets.ogb_files import SetFiles, open_set
from pyg_ext.datasets.ogb_scores import OgbEvaluator
from pyg_ext.datasets.ogb_sets import SETS
from pyg_ext.datasets.source import Block, Size, Source, rows_in_block

NAMES = tuple(name for name, facts in SETS.items() if facts.family == "nodeproppred")
_LABELS = "raw/node-label.csv.gz"


def open_source(name: str, root: Path) -> Source:
    facts = SETS[name]
    with open_set(name, root) as files:
        nodes, edges = (int(count.item()) for count in ogb.read_counts(files, num_graphs=1))
        features = next(files.blocks(_feature_file(name), np.float32, 1)).shape[1]
        identity = {"files": files.stamps()}
    size = Size(nodes, edges * (1 if facts.directed else 2), features, _outputs(name))
    blocks = partial(_blocks, name, root, nodes, edges, features)
    return Source(name, identity, size, blocks, partial(ogb.load, name, root), OgbEvaluator(name))


def _outputs(name: str) -> int:
    return SETS[name].classes if SETS[name].targets == 1 else SETS[name].targets


def _feature_file(name: str) -> str:
    return "raw/edge-feat.csv.gz" if name == "ogbn-proteins" else "raw/node-feat.csv.gz"


def _blocks(name: str, root: Path, nodes: int, edges: int, features: int) -> Iterator[Block]:
    facts, step = SETS[name], rows_in_block(features + 8)  # A row of text takes more memory than its values.
    with open_set(name, root) as files:
        split = ogb.read_split(files, facts, nodes)
        for key, mask in ogb.split_masks(split, nodes).items():
            yield key, mask.numpy()
        for y in files.blocks(_LABELS, np.int64, rows_in_block(facts.targets + 8), nodes, facts.targets, facts.classes):
            yield "y", y[:, 0] if facts.targets == 1 else y.astype(np.float32)
        pairs = partial(files.blocks, ogb.EDGES, np.int32, step, edges, 2, nodes)
        for block in pairs():
            yield "edges", block if facts.directed else np.concatenate([block, block[:, ::-1]])
        if name == "ogbn-proteins":
            yield "x", _mean_over_edges(files, pairs(), step, Size(nodes, edges, features, 0))
        else:
            yield from (("x", x) for x in files.blocks(_feature_file(name), np.float32, step, nodes, features))


def _mean_over_edges(files: SetFiles, pairs: Iterator[np.ndarray], step: int, size: Size) -> np.ndarray:
    total, count = np.zeros((size.nodes, size.features)), np.zeros(size.nodes, np.int64)
    values = files.blocks(_feature_file("ogbn-proteins"), np.float32, step, size.edges, size.features)
    for block, value in zip(pairs, values, strict=True):
        for end in block.T:
            np.add.at(count, end, 1)
            for column in range(size.features):
                total[:, column] += np.bincount(end, value[:, column], size.nodes)
    return total / count.clip(min=1)[:, None]
