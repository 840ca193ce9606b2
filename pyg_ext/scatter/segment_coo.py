"""Reductions and gathers along the last dimension of a sorted index."""

from collections.abc import Callable

from torch import Tensor

from pyg_ext.scatter import reductions
from pyg_ext.scatter.grouping import Grouping, by_index, for_gather, last_dim


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """`scatter` along dimension `index.dim() - 1`. An index that is not sorted gives the right answer too.

    Args:
        src: The elements, `[..., E, ...]`.
        index: Each element's segment, `[..., E]`. Its leading dimensions broadcast.
        out: A tensor whose values join the reduction, and which takes the result.
        dim_size: The number of segments `N`. By default it is that of `out`, or `index.max() + 1`.
        reduce: `"sum"` or `"add"`, `"mean"`, `"min"` or `"max"`.

    Returns:
        `[..., N, ...]`.

    Example:
        >>> segment_coo(torch.tensor([1, 2, 4]), torch.tensor([0, 0, 2]))
        tensor([3, 0, 4])
    """
    reductions.check_reduce(reduce, _BY_NAME)
    result = _BY_NAME[reduce](src, index, out, dim_size)
    return result[0] if isinstance(result, tuple) else result


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with sums."""
    return reductions.total(src, _grouping(src, index, out, dim_size), out)


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with means. Those of integers round towards zero."""
    return reductions.mean(src, _grouping(src, index, out, dim_size), out, "trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`segment_coo` with minima, and their positions as in `scatter_max`."""
    return reductions.extreme(src, _grouping(src, index, out, dim_size), out, "min")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`segment_coo` with maxima, and their positions as in `scatter_max`."""
    return reductions.extreme(src, _grouping(src, index, out, dim_size), out, "max")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """`out[..., j, ...] = src[..., index[..., j], ...]`: from `[..., N, ...]` to `[..., E, ...]`, by `index [..., E]`.

    Example:
        >>> gather_coo(torch.tensor([3, 0, 4]), torch.tensor([0, 0, 2]))
        tensor([3, 3, 4])
    """
    rows = reductions.gather(src, for_gather(src, index, out))
    return rows if out is None else out.copy_(rows)


def _grouping(src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None) -> Grouping:
    return by_index(src, index, last_dim(src, index, "index"), out, dim_size)


segment_add_coo = segment_sum_coo
_BY_NAME: dict[str, Callable[..., Tensor | tuple[Tensor, Tensor]]] = {
    "sum": segment_sum_coo,
    "add": segment_add_coo,
    "mean": segment_mean_coo,
    "min": segment_min_coo,
    "max": segment_max_coo,
}
