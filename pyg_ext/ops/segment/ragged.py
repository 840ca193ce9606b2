"""Dot-product attention over sequences of different lengths, without padding."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels import reference
from pyg_ext.kernels.interface import Kernels, Score
from pyg_ext.ops.base.arguments import check_tensor
from pyg_ext.ops.base.operation import Gradients, Needed, Operation, Outputs, Tensors
from pyg_ext.ops.base.structures import Structure
from pyg_ext.ops.graph.attention import softmax_and_sum
from pyg_ext.ops.segment.segments import segments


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
        ptr: Or the offsets of consecutive sequences, `[B + 1]`. One sequence needs neither.
        scale: The factor of the dot products.
        return_weights: Whether to return `p [T, M]` too.
        score_bias: `[T, M]`; `-inf` hides an element from a query.

    Returns:
        `[B, M, P]`, with zeros where a sequence is empty or all hidden; or `(output, p)`.
    """
    sequences = _sequences(query, key, batch, ptr)
    check_tensor(value, "value", query, elements=key.size(0), width=None)
    if score_bias is not None:
        check_tensor(score_bias, "score_bias", query, elements=key.size(0), queries=query.size(1))
        if torch.is_grad_enabled():  # Backward reads it again, and a decoder may have edited its own by then.
            score_bias = score_bias.clone()
    score = Score(scale, key, query, score_bias)
    output, weights = softmax_and_sum(sequences, score, value, with_weights=return_weights)
    return output if weights is None else (output, weights)


def ragged_scores(query: Tensor, key: Tensor, batch: Tensor | None = None, ptr: Tensor | None = None) -> Tensor:
    """The dot products of `ragged_attention` alone, `[T, M]`."""
    return _Scores()(_sequences(query, key, batch, ptr), _Inputs(query, key))[0]


def sole_sequence(query: Tensor, key: Tensor, batch: Tensor | None, ptr: Tensor | None) -> Tensor | None:
    """`batch`, or zeros in its place where there is one sequence: PyG's single graphs have no `batch`."""
    if batch is None and ptr is None and query.size(0) == 1:
        return key.new_zeros(key.size(0), dtype=torch.long)
    return batch


def _sequences(query: Tensor, key: Tensor, batch: Tensor | None, ptr: Tensor | None) -> Structure:
    check_tensor(query, "query", query, sequences=None, queries=None, width=None)
    check_tensor(key, "key", query, elements=None, width=query.size(2))
    count = query.size(0)
    sequences = segments(key, sole_sequence(query, key, batch, ptr), ptr, count, name="batch")
    if ptr is not None and ptr.size(0) != count + 1:
        raise ValueError(f"'ptr' has {ptr.size(0) - 1} sequences, but 'query' has {count}")
    return sequences


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor


@dataclass
class _Scores(Operation[_Inputs]):
    inputs = _Inputs

    def reference(self, edges: EdgeList, inputs: _Inputs) -> Outputs:
        return (edges.by_id(reference.segment_dots(edges, *inputs)),)

    def forward(self, kernels: Kernels, graph: Graph, needed: Needed, inputs: _Inputs) -> tuple[Outputs, Tensors]:
        return (kernels.segment_dots(graph.by_target, *inputs),), ()

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Needed, grads: Tensors, saved: Tensors, inputs: _Inputs
    ) -> Gradients:
        query, key = kernels.segment_dots_backward(graph.by_target, *inputs, cast(Tensor, grads[0]))
        return {"query": query, "key": key}
