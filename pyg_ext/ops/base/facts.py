"""Tensors that follow from a graph's structure alone, kept for as long as the cached graph is."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

from pyg_ext.ops.base.structures import Edges

Fact = TypeVar("Fact")


def remember(edges: Edges, like: Tensor, name: Hashable, work_out: Callable[[], Fact]) -> Fact:
    """Returns `work_out()`, which may rely on valid indices, and whose result must share no memory with them."""
    edges.check_device(like)
    kernels = edges.kernels(like)
    if kernels is None:
        edges.check_if_readable()
        return work_out()
    known = edges.graph(kernels).facts
    key = (name, like.dtype, torch.is_inference_mode_enabled())  # backward can't keep an inference tensor
    if key not in known:
        known[key] = work_out()
    return known[key]
