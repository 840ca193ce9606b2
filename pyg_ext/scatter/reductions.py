"""What the three families of functions share, `out` included."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from pyg_ext.fusion.capture.mode import is_capturing
from pyg_ext.scatter import formulas
from pyg_ext.scatter.eager import Eager
from pyg_ext.scatter.evaluation import blame_index, run_scatter
from pyg_ext.scatter.grouping import Grouping


def check_reduce(reduce: str, known: Collection[str]) -> None:
    if reduce not in known:
        raise ValueError(f"'reduce' must be one of {', '.join(map(repr, known))}, but is {reduce!r}")


def total(src: Tensor, grouping: Grouping, out: Tensor | None) -> Tensor:
    if out is not None and (grouping.size > grouping.length or not src.is_cpu):  # it touches only the rows named
        try:
            return Eager(grouping).add_into(out, src)
        except (IndexError, RuntimeError):
            blame_index(grouping)
            raise
    (sums,) = run_scatter(formulas.total, src, grouping)
    return sums if out is None else out.add_(sums)


def mean(src: Tensor, grouping: Grouping, out: Tensor | None, rounding: str) -> Tensor:
    """`rounding` is for integers."""
    is_whole = not (src.is_floating_point() or src.is_complex())
    if out is None and not is_whole:
        return run_scatter(formulas.mean, src, grouping)[0]
    sums = total(src, grouping, out)
    return sums.div_(formulas.divisor(Eager(grouping), sums), rounding_mode=rounding if is_whole else None)


def extreme(
    src: Tensor, grouping: Grouping, out: Tensor | None, how: str, keeps_bound: bool = False
) -> tuple[Tensor, Tensor]:
    bound = formulas.bound_of(src.dtype, how)
    if out is not None and src.is_floating_point():
        bound = math.copysign(math.inf, bound)
    best, first = run_scatter(formulas.extreme, src, grouping, how, bound, keeps_bound)
    if out is None:
        return best, first
    wins = (first < grouping.length) & (best > out if how == "max" else best < out)
    return out.copy_(torch.where(wins, best, out)), first.masked_fill(~wins, grouping.length)


def gather(src: Tensor, grouping: Grouping) -> Tensor:
    if torch.compiler.is_compiling() or not is_capturing():
        return run_scatter(formulas.gather, src, grouping)[0]
    try:
        return Eager(grouping).select(src)  # which starts an expression, as any gather does
    except (IndexError, RuntimeError):
        blame_index(grouping)
        raise


def check_floating(src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"'src' must be floating-point, but is {src.dtype}; pass src.float()")
