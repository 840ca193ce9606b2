"""GAT's node scores."""

from typing import Any

from torch import Tensor

from pyg_ext.kernels.cpu.jit import kernel
from pyg_ext.kernels.cpu.layout import tiling
from pyg_ext.kernels.cpu.memory import empty, zeros
from pyg_ext.kernels.cpu.rows import PREFETCH_ROWS, share
from pyg_ext.kernels.cpu.scores import fetch_row, head_dots
from pyg_ext.kernels.cpu.threads import count_parts

_ROWS_PER_BLOCK = 96


def node_scores(x: Tensor, vectors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    nodes, heads, channels = x.shape
    tiles, parts = tiling(x.dtype, heads, channels), count_parts(x.numel())
    scores = tuple([empty(x.dtype, nodes, heads) for _ in vectors])
    _node_scores(parts, parts, nodes, tiles.full(x), *_pair(tiles.full, vectors), *_pair(tiles.per_head, scores))
    return scores


def _pair(layout: Any, tensors: tuple[Tensor, ...]) -> tuple[Any, Any]:
    return layout(tensors[0]), layout(tensors[1] if len(tensors) > 1 else None)


@kernel
def _node_scores(part: int, parts: int, nodes: int, x: Any, first: Any, second: Any, out: Any, second_out: Any) -> None:
    for node in share(part, parts, nodes):
        for h in x.heads:
            fetch_row(x, node + PREFETCH_ROWS, h)
            out[node, h] = head_dots(x, node, first, 0, h)
            if second.given:
                second_out[node, h] = head_dots(x, node, second, 0, h)


def node_scores_backward(
    x: Tensor, vectors: tuple[Tensor, ...], grads: tuple[Tensor, ...], into: Tensor | None
) -> tuple[Tensor, ...]:
    nodes, heads, channels = x.shape
    tiles, parts = tiling(x.dtype, heads, channels), count_parts(x.numel())
    grad_x = zeros(x.dtype, nodes, heads, channels) if into is None else into
    by_part = zeros(x.dtype, parts, len(vectors), heads, channels)
    given = tiles.full(x), *_pair(tiles.full, vectors), *_pair(tiles.per_head, grads)
    _node_scores_backward(parts, parts, nodes, *given, tiles.full(grad_x), tiles.full(by_part))
    return grad_x, *(by_part.sum(0) if parts > 1 else by_part[0]).unbind()


@kernel
def _node_scores_backward(
    part: int, parts: int, nodes: int, x: Any, first: Any, second: Any, grad: Any, second_grad: Any, out: Any, sums: Any
) -> None:
    mine, count = share(part, parts, nodes), 2 if second.given else 1
    for top in range(mine.start, mine.stop, _ROWS_PER_BLOCK):
        stop = min(top + _ROWS_PER_BLOCK, mine.stop)
        for h in x.heads:
            for c in x.channels:
                total, second_total, upcoming = x.zeros, x.zeros, out[top, h, c]
                for node in range(top, stop):
                    # A masked load that follows a store to the row before it would wait for that store.
                    result, upcoming = upcoming, out[min(node + 1, stop - 1), h, c]
                    result += grad[node, h] * first[0, h, c]
                    total += grad[node, h] * x[node, h, c]
                    if second.given:
                        result += second_grad[node, h] * second[0, h, c]
                        second_total += second_grad[node, h] * x[node, h, c]
                    out[node, h, c] = result
                sums[count * part, h, c] += total
                if second.given:
                    sums[count * part + 1, h, c] += second_total
