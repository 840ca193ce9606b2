"""Ragged batches, and per-sequence loops that are the oracles for them."""

import pytest
import torch
from hypothesis import strategies as st

LENGTHS = (3, 0, 17, 1, 70, 0)
# Widths of keys and of values, and the number of queries. Each compiles kernels.
SHAPES = ((7, 10, 2), (16, 16, 1), (47, 1, 3), (1, 150, 5))
SMALL = SHAPES[0]

lengths = st.lists(st.sampled_from([0, 1, 2, 5, 16, 33, 130]), max_size=7)
forms = st.sampled_from(["ptr", "sorted", "unsorted", "int32"])
each_form = pytest.mark.parametrize("form", ["ptr", "sorted", "unsorted", "int32"])
# "fused" raises wherever no kernel runs, so passing under it proves that one did.
each_route = pytest.mark.parametrize("route", ["reference", "fused"])


def grouping(sizes, form="sorted", device="cpu"):
    """Each element's sequence, for the oracles; then the `(index, ptr)` to call with."""
    sizes = torch.tensor(sizes, dtype=torch.long)
    index = torch.repeat_interleave(sizes).to(device)
    if form == "ptr":
        return index, (None, torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).to(device))
    if form != "sorted":
        index = index[torch.randperm(len(index), generator=torch.Generator().manual_seed(0))]
    return index, (index.int() if form == "int32" else index, None)


def leaves(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def loop_softmax(src, index, log=False):
    """Along dimension 0, in float64. A column of a group that is all -inf has probability zero."""
    src = src.double()
    out = src.clone()
    for group in index.unique():
        scores = src[index == group]
        hidden = scores.isneginf().all(0)
        scores = scores.masked_fill(hidden, 0)
        found = scores.log_softmax(0) if log else scores.softmax(0)
        out[index == group] = found.masked_fill(hidden, -torch.inf if log else 0)
    return out


def loop_attention(query, key, value, index, scale=1.0, bias=0.0):
    """The output and the weights, in float64."""
    query, key, value = query.double(), key.double(), value.double()
    weights = loop_softmax(scale * torch.einsum("tmd,td->tm", query[index], key) + bias, index)
    output = value.new_zeros(*query.shape[:2], value.size(1))
    for sequence in range(len(query)):
        output[sequence] = weights[index == sequence].T @ value[index == sequence]
    return output, weights


def torch_scatter():
    return pytest.importorskip("torch_scatter", reason="needs torch-scatter: install the extra 'scatter'")
