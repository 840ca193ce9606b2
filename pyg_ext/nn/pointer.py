"""A pointer network over sequences of different lengths."""

import torch
from torch import Tensor

from pyg_ext.ops.base.arguments import check_tensor
from pyg_ext.ops.segment.argmax import segment_argmax
from pyg_ext.ops.segment.ragged import ragged_attention, ragged_scores, sole_sequence
from pyg_ext.ops.segment.softmax import segment_log_softmax


class PointerNet(torch.nn.Module):
    """Each query `q` attends to its own sequence: `p = softmax_i((B q) · (A x_i))`, after Vinyals et al. (2015).

    Every method takes `M` queries for each of `B` sequences, `query [B, M, in_channels]`, and the elements of all
    sequences, `x [T, in_channels]`. Either `batch [T]`, in any order, or `ptr [B + 1]` says which belong together,
    as in a PyG `Batch`. One sequence needs neither.

    Args:
        in_channels: The width of queries and elements.
        hidden_channels: The width that both are projected to.
    """

    def __init__(self, in_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.hidden_channels = hidden_channels
        self.lin_query = torch.nn.Linear(in_channels, hidden_channels)
        self.lin_context = torch.nn.Linear(in_channels, hidden_channels)

    def reset_parameters(self) -> None:
        self.lin_query.reset_parameters()
        self.lin_context.reset_parameters()

    def forward(
        self,
        query: Tensor,
        x: Tensor,
        batch: Tensor | None = None,
        ptr: Tensor | None = None,
        return_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`Σ_i p_i x_i`, as `[B, M, in_channels]` with zeros for an empty sequence; or `(output, p [T, M])`."""
        return ragged_attention(*self._project(query, x), x, batch, ptr, return_weights=return_weights)

    def log_probs(
        self,
        query: Tensor,
        x: Tensor,
        batch: Tensor | None = None,
        ptr: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`log p`, as `[T, M]`.

        The boolean `mask`, `[T]` or `[T, M]`, marks the positions that may still be chosen. The others get `-inf`.
        """
        scores = self._scores(query, x, batch, ptr, mask)
        return segment_log_softmax(scores, sole_sequence(query, x, batch, ptr), ptr, query.size(0))

    @torch.no_grad()
    def point(
        self,
        query: Tensor,
        x: Tensor,
        batch: Tensor | None = None,
        ptr: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The row of `x` that each query points at, as `[B, M]`; -1 where `mask` or the sequence leaves no choice."""
        scores = self._scores(query, x, batch, ptr, mask)
        return segment_argmax(scores, sole_sequence(query, x, batch, ptr), ptr, query.size(0))

    def _project(self, query: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        check_tensor(query, "query", query, sequences=None, queries=None, in_channels=self.in_channels)
        check_tensor(x, "x", query, elements=None, in_channels=self.in_channels)
        return self.lin_query(query), self.lin_context(x)

    def _scores(
        self, query: Tensor, x: Tensor, batch: Tensor | None, ptr: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        scores = ragged_scores(*self._project(query, x), batch, ptr)
        if mask is None:
            return scores
        if mask.dtype != torch.bool:
            raise ValueError(f"'mask' must be boolean, True where a position may be chosen, but is {mask.dtype}")
        length, queries = scores.shape
        if mask.shape not in ((length,), (length, 1), (length, queries)):
            raise ValueError(f"'mask' must have shape [{length}] or [{length}, {queries}], but has {list(mask.shape)}")
        # Backward keeps the negation, so a decoder may go on to edit its mask.
        return torch.where(~(mask if mask.dim() == 2 else mask.unsqueeze(1)), -torch.inf, scores)
