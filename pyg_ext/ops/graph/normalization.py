"""Normalisation by degree, as one factor a node."""

import torch
from torch import Tensor

from pyg_ext.fusion.routing import is_transformed
from pyg_ext.ops.base.structures import Edges
from pyg_ext.ops.graph.aggregation import in_degree, inverse_counts


def degree_power(edges: Edges, exponent: float, like: Tensor, weight: Tensor | None = None) -> Tensor:
    """Each target's weighted in-degree to the power -1 or -0.5, or 0, with a zero gradient, where that degree is 0."""
    if weight is not None or edges.is_small:
        return _checked_power(in_degree(edges, like, weight), exponent)
    return inverse_counts(edges, like, root=exponent == -0.5)


def _power_or_zero(degree: Tensor, exponent: float) -> Tensor:
    is_zero = degree == 0
    return degree.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


def _checked_power(degree: Tensor, exponent: float) -> Tensor:
    is_readable = not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed() or degree.is_meta)
    if is_readable and degree.numel():
        least = degree.min().item()
        if least > 0:
            return degree.pow(exponent)
        if least < 0:
            raise ValueError(
                f"The weights of the edges into node {int(degree.argmin())} sum to {least:g}, and a negative degree "
                "can't be normalised; make the weights non-negative, or pass normalize=False"
            )
    return _power_or_zero(degree, exponent)
