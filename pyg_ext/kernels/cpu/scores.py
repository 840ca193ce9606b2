"""The three ways to score the edge `e` from `j` to `i`, for the heads from `h` on. See `interface.Form`.

`of` is the score, and `pull` takes its gradient back to the terms that have one value a head.
"""

from typing import Any, NamedTuple

from torch import Tensor

from pyg_ext.kernels.cpu.jit import inline, record
from pyg_ext.kernels.cpu.layout import Tiling, tiling
from pyg_ext.kernels.cpu.tiles import prefetch
from pyg_ext.kernels.cpu.vector import head_sums, where
from pyg_ext.kernels.interface import Form, Score


@inline
def bend(at: Any, value: Any, slope: float) -> Any:
    """`value` times the slope that LeakyReLU has `at` some point."""
    return where(at > 0, value, value * slope)


@inline
def head_dots(left: Any, left_row: int, right: Any, right_row: int, h: int) -> Any:
    products = left.zeros
    for c in left.channels:
        products += left[left_row, h, c] * right[right_row, h, c]
    return head_sums(products)


@inline
def fetch_row(tiles: Any, row: int, h: int) -> None:
    for c in tiles.channels:
        prefetch(tiles, (row, h, c))


@record
class Additive(NamedTuple):
    source: Any
    target: Any
    edge: Any
    slope: float

    def joined(self, j: int, i: int, e: int, h: int) -> Any:
        ends = self.source[j, h] + self.target[i, h]
        return ends + self.edge[e, h] if self.edge.given else ends

    def of(self, j: int, i: int, e: int, h: int) -> Any:
        joined = self.joined(j, i, e, h)
        return bend(joined, joined, self.slope)

    def pull(self, grad: Any, j: int, i: int, e: int, h: int) -> Any:
        return bend(self.joined(j, i, e, h), grad, self.slope)


@record
class Gatv2(NamedTuple):
    source: Any
    target: Any
    edge: Any
    slope: float
    vector: Any

    def joined(self, j: int, i: int, e: int, h: int, c: int) -> Any:
        ends = self.source[j, h, c] + self.target[i, h, c]
        return ends + self.edge[e, h, c] if self.edge.given else ends

    def of(self, j: int, i: int, e: int, h: int) -> Any:
        products = self.source.zeros
        for c in self.source.channels:
            joined = self.joined(j, i, e, h, c)
            products += self.vector[0, h, c] * bend(joined, joined, self.slope)
        return head_sums(products)

    def pull(self, grad: Any, j: int, i: int, e: int, h: int) -> Any:
        return grad


@record
class Dot(NamedTuple):
    source: Any
    target: Any
    edge: Any
    scale: float

    def of(self, j: int, i: int, e: int, h: int) -> Any:
        dots = head_dots(self.target, i, self.source, j, h) * self.scale
        return dots + self.edge[e, h] if self.edge.given else dots


def described(score: Score, value: Tensor) -> tuple[Any, Tiling]:
    """The score as kernels take it, and the tiling of the values."""
    form, factor, source, target, edge, vector = score
    heads, channels = target.size(1), value.size(-1)
    if form == Form.DOT:
        width = target.size(2)
        keys = tiling(value.dtype, heads, width, channels)
        dot = Dot(keys.shared(source), keys.full(target), keys.per_head(edge), factor)
        return dot, tiling(value.dtype, heads, channels, width)
    tiles = tiling(value.dtype, heads, channels)
    if form == Form.ADDITIVE:
        return Additive(tiles.per_head(source), tiles.per_head(target), tiles.per_head(edge), factor), tiles
    return Gatv2(tiles.full(value), tiles.full(target), tiles.full(edge), factor, tiles.full(vector)), tiles
