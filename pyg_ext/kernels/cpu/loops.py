"""Replaces a graph's self loops and normalises its weights by degree, in two passes over the edges."""

import math
from typing import NamedTuple

import torch
from numba import types
from torch import Tensor

from pyg_ext.kernels.cpu.language.jit import kernel
from pyg_ext.kernels.cpu.language.layout import POINTERS, pointer
from pyg_ext.kernels.cpu.language.memory import empty

_INVALID = -1


class _Edges(NamedTuple):
    ids: types.CPointer  # [2, length]
    weight: types.CPointer
    length: int


class _Options(NamedTuple):
    num_nodes: int
    target_row: int
    is_weighted: bool
    adds_loops: bool
    fill: float


def normalized_edges(
    edge_index: Tensor, weight: Tensor | None, num_nodes: int, target_row: int, fill: float | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    given = _Edges(pointer(edge_index), POINTERS[dtype](weight), edge_index.size(1))
    options = _Options(num_nodes, target_row, weight is not None, fill is not None, fill or 0.0)
    scales, kept = pointer(empty(dtype, 2, num_nodes)), empty(torch.int64, 1)
    _find_scales(1, given, options, scales, pointer(kept))
    if (count := int(kept)) == _INVALID:
        return None
    ids, normalized = edge_index if fill is None else empty(torch.int64, 2, count), empty(dtype, count)
    _write_edges(1, given, options, scales, _Edges(pointer(ids), pointer(normalized), count))
    return ids, normalized


@kernel
def _find_scales(part: int, edges: _Edges, options: _Options, scales: types.CPointer, kept: types.CPointer) -> None:
    """Leaves each node's factor in `scales`, and after those the weight of its loop."""
    nodes, count = options.num_nodes, edges.length
    for node in range(nodes):
        scales[node], scales[nodes + node] = 0, options.fill
    loops = 0
    for edge in range(count):
        target = edges.ids[options.target_row * count + edge]
        source = edges.ids[(1 - options.target_row) * count + edge]
        if not (0 <= source < nodes and 0 <= target < nodes):
            kept[0] = _INVALID
            return
        weight = edges.weight[edge] if options.is_weighted else 1.0
        if options.adds_loops and source == target:
            scales[nodes + target], loops = weight, loops + 1
        else:
            scales[target] += weight
    for node in range(nodes):
        degree = scales[node] + scales[nodes + node]
        scales[node] = 1 / math.sqrt(degree) if degree != 0 else 0
    kept[0] = count - loops + nodes if options.adds_loops else count


@kernel
def _write_edges(part: int, edges: _Edges, options: _Options, scales: types.CPointer, out: _Edges) -> None:
    at, nodes = 0, options.num_nodes
    for edge in range(edges.length + (nodes if options.adds_loops else 0)):
        if edge < edges.length:
            first, second = edges.ids[edge], edges.ids[edges.length + edge]
            weight = edges.weight[edge] if options.is_weighted else 1.0
        else:
            first = second = edge - edges.length
            weight = scales[nodes + first]
        if options.adds_loops:
            if first == second and edge < edges.length:
                continue
            out.ids[at], out.ids[out.length + at] = first, second
        out.weight[at] = scales[first] * weight * scales[second]
        at += 1
