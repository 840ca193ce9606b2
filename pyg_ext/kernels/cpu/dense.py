"""The dense steps of a layer: GAT's node scores, and the projection."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_ext.kernels.cpu.jit import kernel
from pyg_ext.kernels.cpu.layout import HAS_AVX512, HOST, empty, pointer, tiling, zeros
from pyg_ext.kernels.cpu.rows import share
from pyg_ext.kernels.cpu.scores import head_dots
from pyg_ext.kernels.cpu.threads import count_parts

# On these processors MKL, which torch calls, leaves AVX-512 unused and runs at under half the speed.
_OWN_MATMUL = HAS_AVX512 and HOST[1].startswith("znver") and torch.backends.mkl.is_available()
MIN_MATMUL_WORK = 2**21 if _OWN_MATMUL else 2**23
_PANEL_BYTES = 256  # six rows of four registers each, and the operands, fill AVX-512's 32 registers
_ROWS_PER_BLOCK = 96
_DEPTH_PER_BLOCK = 128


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


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    (height, depth), width, dtype = left.shape, right.size(1), left.dtype
    if not _OWN_MATMUL:
        out = empty(dtype, height, width)
        return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
    # Threads share the longer side: the rows, or for a weight's gradient the depth, with one sum each.
    parts, by_depth = (
        count_parts(height * depth * width // 16),
        depth > 4 * height * max(width // 1024, 1) and bias is None,
    )
    tiles = tiling(dtype, 1, width, tile_bytes=_PANEL_BYTES).full
    out = empty(dtype, parts, height, width) if by_depth else empty(dtype, height, width)
    strided = _Strided([pointer(out)[0], left], *left.stride())
    _matmul(parts, parts, by_depth, height, depth, strided, tiles(right), tiles(bias), tiles(out))
    return out.sum(0) if by_depth else out


class _Strided(NamedTuple):
    data: Any
    row_step: int
    column_step: int


@kernel
def _matmul(
    part: int, parts: int, by_depth: bool, height: int, depth: int, left: _Strided, right: Any, bias: Any, out: Any
) -> None:
    rows = range(height) if by_depth else share(part, parts, height)
    inner = share(part, parts, depth) if by_depth else range(depth)
    base, last, data = part * height if by_depth else 0, rows.stop - 1, left.data
    for top in range(rows.start, rows.stop, _ROWS_PER_BLOCK):
        for front in range(inner.start, max(inner.stop, inner.start + 1), _DEPTH_PER_BLOCK):
            for c in out.channels:
                for row in range(top, min(top + _ROWS_PER_BLOCK, rows.stop), 6):
                    # Past the end, the last row stands in.
                    a0, a1, a2 = (
                        row * left.row_step,
                        min(row + 1, last) * left.row_step,
                        min(row + 2, last) * left.row_step,
                    )
                    a3, a4, a5 = (
                        min(row + 3, last) * left.row_step,
                        min(row + 4, last) * left.row_step,
                        min(row + 5, last) * left.row_step,
                    )
                    t0 = t1 = t2 = t3 = t4 = t5 = out.zeros
                    for k in range(front, min(front + _DEPTH_PER_BLOCK, inner.stop)):
                        panel, at = right[k, 0, c], k * left.column_step
                        t0, t1, t2 = t0 + data[a0 + at] * panel, t1 + data[a1 + at] * panel, t2 + data[a2 + at] * panel
                        t3, t4, t5 = t3 + data[a3 + at] * panel, t4 + data[a4 + at] * panel, t5 + data[a5 + at] * panel
                    for r in range(row, min(row + 6, rows.stop)):
                        if front > inner.start:
                            t0 += out[base + r, 0, c]
                        out[base + r, 0, c] = t0 + bias[0, 0, c] if bias.given and front == inner.start else t0
                        t0, t1, t2, t3, t4 = t1, t2, t3, t4, t5
