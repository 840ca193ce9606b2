"""Weighted sums over neighbours, and their gradients by edge."""

from typing import Any, NamedTuple

from torch import Tensor

from pyg_ext.graph import Csr, Graph
from pyg_ext.kernels.cpu.jit import kernel, record
from pyg_ext.kernels.cpu.layout import HAS_AVX512, Tiling, tiling
from pyg_ext.kernels.cpu.memory import per_edge
from pyg_ext.kernels.cpu.rows import Rows, plan_rows, prefetch_ahead
from pyg_ext.kernels.cpu.tiles import prefetch
from pyg_ext.kernels.cpu.vector import head_sums, where
from pyg_ext.kernels.interface import Message

_CACHED_BYTES = 4 << 20  # features up to this size stay in the cache, where a prefetch only takes a load's place
_PAIRED_LANES = 64 if HAS_AVX512 else 16  # two sums of a wider tile would not fit in the registers


@record
class _Message(NamedTuple):
    x: Any
    weight: Any
    neighbor_scale: Any
    row_scale: Any
    edge_attr: Any

    def content(self, neighbor: int, edge: int, c: int) -> Any:
        if not self.edge_attr.given:
            return self.x[neighbor, 0, c]
        joined = self.x[neighbor, 0, c] + self.edge_attr[edge, 0, c]
        return where(joined < 0, 0, joined)

    def plain(self, neighbor: int, c: int) -> Any:
        """The message, if it depends on no edge's own values."""
        content = self.x[neighbor, 0, c]
        return self.neighbor_scale[neighbor] * content if self.neighbor_scale.given else content

    def factor(self, neighbor: int, edge: int) -> Any:
        weight = self.weight[edge] if self.weight.given else self.weight.zeros + 1
        return weight * self.neighbor_scale[neighbor] if self.neighbor_scale.given else weight


def _described(message: Message, tiles: Tiling) -> _Message:
    x, weight, neighbor_scale, row_scale, edge_attr = message
    scalars = tiles.per_head
    return _Message(tiles.full(x), scalars(weight), scalars(neighbor_scale), scalars(row_scale), tiles.full(edge_attr))


def aggregate(rows: Csr, message: Message, bias: Tensor | None = None) -> Tensor:
    dtype, width = message.x.dtype, message.x.size(1)
    tiles, plan = tiling(dtype, 1, width), plan_rows(rows, width)
    out = plan.result(dtype, width)
    is_far = message.x.nbytes > _CACHED_BYTES
    _aggregate(plan.rows.parts, plan.rows, _described(message, tiles), is_far, tiles.full(bias), tiles.full(out))
    return plan.summed(out)


@kernel
def _aggregate(part: int, rows: Rows, message: _Message, is_far: bool, bias: Any, out: Any) -> None:
    # With nothing to wait for but the last addition, two sums of a narrow tile advance side by side.
    is_plain = not (is_far or message.weight.given or message.edge_attr.given)
    for row in rows.of_part(part):
        start, stop, slot = rows.piece(part, row)
        for c in out.channels:
            prefetch_ahead(out, row, c)
            total, paired = out.zeros, start
            if is_plain:
                paired, other = stop - (stop - start) % 2, out.zeros
                for entry in range(start, paired, 2):
                    total += message.plain(rows.neighbor.at(entry), c)
                    if out.channels.step > _PAIRED_LANES:
                        total += message.plain(rows.neighbor.at(entry + 1), c)
                    else:
                        other += message.plain(rows.neighbor.at(entry + 1), c)
                total += other
            for entry in range(paired, stop):
                upcoming = rows.upcoming(entry)
                if is_far:
                    prefetch(message.x, (rows.neighbor.at(upcoming), 0, c))
                if message.weight.given:
                    prefetch(message.weight, rows.edge.at(upcoming))
                neighbor, edge = rows.neighbor.at(entry), rows.edge.at(entry)
                total += message.factor(neighbor, edge) * message.content(neighbor, edge, c)
            if message.row_scale.given:
                total *= message.row_scale[row]
            out[slot, 0, c] = total + bias[0, 0, c] if bias.given and slot == row else total


def edge_gradients(graph: Graph, message: Message, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    dtype, width, ids = grad.dtype, grad.size(1), graph.num_edge_ids
    tiles, rows = tiling(dtype, 1, width), plan_rows(graph.by_target, width).rows
    dots, scaled = per_edge(graph.by_target, dtype, ids), per_edge(graph.by_target, dtype, ids)
    grad_attr = None if message.edge_attr is None else per_edge(graph.by_target, dtype, ids, width)
    results = tiles.per_head(dots), tiles.per_head(scaled), tiles.full(grad_attr)
    _edge_gradients(rows.parts, rows, _described(message, tiles), tiles.full(grad), *results)
    return dots, scaled, grad_attr


@kernel
def _edge_gradients(
    part: int, rows: Rows, message: _Message, grad: Any, dots: Any, scaled: Any, grad_attr: Any
) -> None:
    for row in rows.of_part(part):
        start, stop, _ = rows.piece(part, row)
        row_scale = message.row_scale[row] if message.row_scale.given else dots.zeros + 1
        for entry in range(start, stop):
            neighbor, edge = rows.neighbor.at(entry), rows.edge.at(entry)
            products = grad.zeros
            for c in grad.channels:
                prefetch(message.x, (rows.neighbor.at(rows.upcoming(entry)), 0, c))
                content = message.content(neighbor, edge, c)
                products += grad[row, 0, c] * content
                if grad_attr.given:
                    passed = grad[row, 0, c] * (message.factor(neighbor, edge) * row_scale)
                    grad_attr[edge, 0, c] = where(content > 0, passed, 0)
            dot = head_sums(products)
            dots[edge] = dot
            dot *= row_scale
            scaled[edge] = dot * message.neighbor_scale[neighbor] if message.neighbor_scale.given else dot
