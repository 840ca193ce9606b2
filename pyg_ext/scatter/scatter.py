"""Reductions by an index in any order."""

from collections.abc import Callable

from torch import Tensor

from pyg_ext.scatter import formulas, reductions
from pyg_ext.scatter.evaluation import run_scatter
from pyg_ext.scatter.grouping import by_index


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`out[i] = reduce(src[j] for each j with index[j] == i)`, along `dim`. An empty group gives 0, or 1 as a product.

    Args:
        src: The elements, `[..., E, ...]`.
        index: Each element's group: `[E]`, or any shape that broadcasts to `src` from the first dimension on.
        dim: The dimension that is reduced.
        out: A tensor whose values join the reduction, and which takes the result.
        dim_size: The number of groups `N`. By default it is that of `out`, or `index.max() + 1`.
        reduce: `"sum"` or `"add"`, `"mul"`, `"mean"`, `"min"` or `"max"`.

    Returns:
        `[..., N, ...]`.

    Example:
        >>> scatter(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 0]), reduce="mean")
        tensor([2.5000, 0.0000, 2.0000])
    """
    reductions.check_reduce(reduce, _BY_NAME)
    result = _BY_NAME[reduce](src, index, dim, out, dim_size)
    return result[0] if isinstance(result, tuple) else result


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with sums."""
    return reductions.total(src, by_index(src, index, dim, out, dim_size), out)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with products. An element that is zero gets no gradient."""
    (products,) = run_scatter(formulas.product, src, by_index(src, index, dim, out, dim_size))
    return products if out is None else out.mul_(products)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with means. Those of integers round down."""
    return reductions.mean(src, by_index(src, index, dim, out, dim_size), out, "floor")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_max` for minima."""
    return reductions.extreme(src, by_index(src, index, dim, out, dim_size), out, "min")


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter` with maxima, and the position of each along `dim`. The first of a tie wins, and takes all the gradient.

    NaN, -inf and the least finite number never win. A group without a winner gives 0 and `src.size(dim)`.

    Example:
        >>> scatter_max(torch.tensor([4.0, 2.0, 4.0]), torch.tensor([0, 2, 0]))
        (tensor([4., 0., 2.]), tensor([0, 3, 1]))
    """
    return reductions.extreme(src, by_index(src, index, dim, out, dim_size), out, "max")


scatter_add = scatter_sum
_BY_NAME: dict[str, Callable[..., Tensor | tuple[Tensor, Tensor]]] = {
    "sum": scatter_sum,
    "add": scatter_add,
    "mul": scatter_mul,
    "mean": scatter_mean,
    "min": scatter_min,
    "max": scatter_max,
}
