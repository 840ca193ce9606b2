"""The formulas that every softmax kernel shares, attention's too."""

import math
from typing import Any

from pyg_ext.kernels.cpu.language.jit import inline
from pyg_ext.kernels.cpu.language.vector import where


@inline
def maximum(greatest: Any, score: Any) -> Any:
    return where(score > greatest, score, greatest)


@inline
def shift_of(greatest: Any) -> Any:
    """Scores that are all -inf have nothing to shift by."""
    return where(greatest == -math.inf, 0, greatest)


@inline
def inverse_of(total: Any) -> Any:
    return where(total == 0, 0, 1 / total)


@inline
def score_gradient(weight: Any, inverse: Any, grad: Any, total: Any, logarithm: bool) -> Any:
    """`total` is the segment's sum of `weight * grad`, or with `logarithm` of `grad`."""
    return where(inverse == 0, 0, grad - weight * total) if logarithm else weight * (grad - total)
