"""OGB's node sets, read whole or in blocks."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_ext.datasets.ogb import graphs
from pyg_ext.datasets.ogb.files import SetFiles, open_set
from pyg_ext.datasets.ogb.scores import OgbEvaluator
from pyg_ext.datasets.ogb.sets import SETS, OgbSet
from pyg_ext.datasets.source import Block, Size, Source, rows_in_block

_PROTEINS = "ogbn-proteins"  # Its features belong to the edges, and a node gets the mean of its own.
_EXTRAS = {
    "raw/node_year.csv.gz": "node_year",
    "raw/species.csv.gz": "node_species",  # as published
    "raw/node_species.csv.gz": "node_species",  # as ogb renames it
}


def load(name: str, root: Path) -> Data:
    facts = SETS[name]
    with open_set(name, root) as files:
        nodes, edges = graphs.read_edges(files)
        data = Data(y=torch.from_numpy(np.concatenate([*_labels(files, facts, nodes)])), evaluator=OgbEvaluator(name))
        x = files.table(_feature_file(name), np.float32, len(edges) if name == _PROTEINS else nodes)
        if name == _PROTEINS:
            data.edge_attr = torch.from_numpy(x).repeat_interleave(2, dim=0)
            x = _mean_over_edges([(edges, x)], nodes, x.shape[1])
        data.x = torch.from_numpy(x)
        data.edge_index = (graphs.one_direction if facts.directed else graphs.both_directions)(edges)
        for file, key in _EXTRAS.items():
            if files.has(file):
                data[key] = torch.from_numpy(files.table(file, np.int64, nodes, 1))
        return data.update(graphs.read_masks(files, facts, nodes))


def open_source(name: str, root: Path) -> Source:
    facts = SETS[name]
    with open_set(name, root) as files:
        nodes, edges = (int(count.item()) for count in graphs.read_counts(files, num_graphs=1))
        features = next(files.blocks(_feature_file(name), np.float32, 1)).shape[1]
        identity = {"files": files.stamps()}
    size = Size(nodes, edges * (1 if facts.directed else 2), features, facts.outputs)
    blocks = partial(_blocks, name, root, nodes, edges, features)
    return Source(name, identity, size, blocks, partial(load, name, root), OgbEvaluator(name))


def _blocks(name: str, root: Path, nodes: int, edges: int, features: int) -> Iterator[Block]:
    facts, step = SETS[name], _lines_in_block(features)
    with open_set(name, root) as files:
        yield from (("y", y) for y in _labels(files, facts, nodes))
        yield from ((key, mask.numpy()) for key, mask in graphs.read_masks(files, facts, nodes).items())
        pairs = partial(files.blocks, graphs.EDGES, np.int32, step, edges, 2, nodes)
        for block in pairs():
            yield "edges", block if facts.directed else np.concatenate([block, block[:, ::-1]])
        values = files.blocks(_feature_file(name), np.float32, step, edges if name == _PROTEINS else nodes, features)
        if name == _PROTEINS:
            yield "x", _mean_over_edges(zip(pairs(), values, strict=True), nodes, features)
        else:
            yield from (("x", x) for x in values)


def _feature_file(name: str) -> str:
    return "raw/edge-feat.csv.gz" if name == _PROTEINS else "raw/node-feat.csv.gz"


def _lines_in_block(width: int) -> int:
    return rows_in_block(width + 8)  # A line of text takes more memory than its values.


def _labels(files: SetFiles, facts: OgbSet, nodes: int) -> Iterator[np.ndarray]:
    step = _lines_in_block(facts.targets)
    for y in files.blocks("raw/node-label.csv.gz", np.int64, step, nodes, facts.targets, facts.classes):
        yield y[:, 0] if facts.targets == 1 else y.astype(np.float32)


def _mean_over_edges(blocks: Iterable[tuple[np.ndarray, np.ndarray]], nodes: int, features: int) -> np.ndarray:
    total, count = np.zeros((nodes, features)), np.zeros(nodes, np.int64)
    for pairs, values in blocks:
        for end in pairs.T:
            count += np.bincount(end, minlength=nodes)
            for column in range(features):
                total[:, column] += np.bincount(end, values[:, column], nodes)
    return (total / count.clip(min=1)[:, None]).astype(np.float32)
