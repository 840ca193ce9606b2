"""Dot-product attention over sequences of different lengths, without padding."""

from torch import Tensor

from pyg_ext.kernels.interface import Form, Score
from pyg_ext.ops.arguments import check_tensor
from pyg_ext.ops.attention import softmax_and_sum
from pyg_ext.ops.structures import segments


def ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Tensor | None = None,
    ptr: Tensor | None = None,
    scale: float = 1.0,
    return_weights: bool = False,
    *,
    score_bias: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each query of each sequence, `Σ_t p_t value_t`, where `p` is the softmax over that sequence alone of
    `scale · query · key_t + score_bias_t`.

    Args:
        query: `M` queries for each of `B` sequences, `[B, M, D]`.
        key: The elements of all sequences, `[T, D]`.
        value: `[T, P]`.
        batch: Each element's sequence, in any order, `[T]`.
        ptr: Or the offsets of consecutive sequences, `[B + 1]`.
        scale: The factor of the dot products.
        return_weights: Whether to return `p [T, M]` too.
        score_bias: `[T, M]`; `-inf` hides an element from a query.

    Returns:
        `[B, M, P]`, with zeros where a sequence is empty or all hidden; or `(output, p)`.
    """
    check_tensor(query, "query", query, sequences=None, queries=None, width=None)
    num_sequences, num_queries, width = query.shape
    check_tensor(key, "key", query, elements=None, width=width)
    length = key.size(0)
    check_tensor(value, "value", query, elements=length, width=None)
    if score_bias is not None:
        check_tensor(score_bias, "score_bias", query, elements=length, queries=num_queries)
    sequences = segments(batch, ptr, length, num_sequences, "batch")
    if ptr is not None and ptr.size(0) != num_sequences + 1:
        raise ValueError(f"'ptr' has {ptr.size(0) - 1} sequences, but 'query' has {num_sequences}")
    score = Score(Form.DOT, scale, key, query, score_bias)
    output, weights = softmax_and_sum(sequences, score, value, with_weights=return_weights)
    return output if weights is None else (output, weights)
