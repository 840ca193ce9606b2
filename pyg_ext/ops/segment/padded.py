"""Pointer attention over padded batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_ext.kernels.interface import Score
from pyg_ext.ops.base.arguments import check_tensor
from pyg_ext.ops.base.structures import Padded
from pyg_ext.ops.graph.attention import softmax_and_sum


def attend(
    query: Tensor,
    context: Tensor,
    value: Tensor | None = None,
    context_sizes: Tensor | Sequence[int] | None = None,
    context_mask: Tensor | None = None,
    return_weight: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Unscaled dot-product attention: `softmax(query @ context.mT + mask) @ value`.

    Positions that no query may see are never read, so padding may hold anything, NaN
    included. A query that sees nothing gets zeros.

    Args:
        query: `[B, M, D]`.
        context: `[B, N, D]`.
        value: `[B, N, P]`; `context` by default.
        context_sizes: The `B` true lengths.
        context_mask: `[B, M, N]`, where any size may be 1. A float mask is added to the scores; a boolean
            one marks what is kept. It applies together with `context_sizes`.
        return_weight: Also return the attention.

    Returns:
        The output `[B, M, P]`, or `(weight [B, M, N], output)`.
    """
    value = context if value is None else value
    check_tensor(query, "query", query, sequences=None, queries=None, width=None)
    sequences, queries, width = query.shape
    check_tensor(context, "context", query, sequences=sequences, positions=None, width=width)
    positions = context.size(1)
    check_tensor(value, "value", query, sequences=sequences, positions=positions, width=None)

    visible = _within(context_sizes, context)
    bias = None
    if context_mask is not None:
        bias = _as_bias(context_mask, (sequences, queries, positions), query).transpose(1, 2)
        visible = visible & ~bias.isneginf().all(dim=2)

    key = context.flatten(0, 1)
    value = key if value is context else value.flatten(0, 1)
    score = Score(1.0, key, query, None if bias is None else bias.flatten(0, 1))
    output, weights = softmax_and_sum(Padded(visible), score, value, with_weights=return_weight)
    return output if weights is None else (weights.view(sequences, positions, queries).mT.contiguous(), output)


def _within(sizes: Tensor | Sequence[int] | None, context: Tensor) -> Tensor:
    """Which of the `[B, N]` positions come before their sequence's end."""
    sequences, positions = context.shape[:2]
    if sizes is None:
        return torch.ones(sequences, positions, dtype=torch.bool, device=context.device)
    lengths = torch.as_tensor(sizes, device=context.device)
    if lengths.shape != (sequences,):
        raise ValueError(
            f"'context_sizes' must hold one length for each of the {sequences} sequences, "
            f"but has shape {list(lengths.shape)}"
        )
    if sequences and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise ValueError(f"'context_sizes' must hold integers, but holds {lengths.dtype}")
    lengths = lengths.long()
    outside = (lengths < 0) | (lengths > positions)
    if not torch.compiler.is_compiling() and outside.any():
        raise ValueError(f"'context_sizes' holds {int(lengths[outside][0])}, but 'context' has {positions} positions")
    return torch.arange(positions, device=context.device) < lengths[:, None]


def _as_bias(mask: Tensor, shape: tuple[int, int, int], query: Tensor) -> Tensor:
    """The mask as numbers to add to the `[B, M, N]` scores."""
    # Two dimensions could mean [B, N] or [M, N], and a guess would be silently wrong whenever B == M.
    if mask.dim() != 3 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise ValueError(
            f"'context_mask' must have shape {list(shape)}, where any size may be 1, but has "
            f"{list(mask.shape)}. Pass a [B, N] mask as mask[:, None]"
        )
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    elif not mask.is_floating_point():
        raise ValueError(f"'context_mask' must be boolean or floating point, but is {mask.dtype}")
    # Backward reads the mask again, and a decoder may have edited its own by then.
    return mask.to(query.device, copy=torch.is_grad_enabled()).expand(shape)
