"""A gather and a sum of stored rows, each the other's derivative. Neither sorts, so they suit an index that is new.

Both take `ids`, which are checked already, and work along a dimension `axis`. Only a CPU has their kernel.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from pyg_ext import internals
from pyg_ext.fusion.routing import load_kernels
from pyg_ext.graph.checks import MAX_NODES
from pyg_ext.ops.base.operation import suits_kernels


def checked_ids(index: Tensor, num_rows: int) -> Tensor | None:
    """An int32 copy of `index [E]`, if each value names one of `num_rows` rows."""
    least, greatest = torch.aminmax(index)
    if int(least) < 0 or int(greatest) >= num_rows or num_rows > MAX_NODES:
        return None
    return index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def gather_rows(x: Tensor, axis: int, ids: Tensor) -> Tensor:
    return internals.apply(_Gather, x, axis, ids)


def sum_rows(terms: Tensor, axis: int, ids: Tensor, num_rows: int) -> Tensor:
    if terms.requires_grad and torch.is_grad_enabled():
        return internals.apply(_Sum, terms, axis, ids, num_rows)
    return _summed(terms, axis, ids, num_rows)


def _summed(terms: Tensor, axis: int, ids: Tensor, num_rows: int) -> Tensor:
    kernels, before, after = load_kernels("cpu"), terms.shape[:axis], terms.shape[axis + 1 :]
    out, width = kernels.empty_like(terms, *before, num_rows, *after).zero_(), math.prod(after)
    terms = terms.detach().contiguous()
    for total, rows in zip(out.view(-1, num_rows, width), terms.view(-1, ids.size(0), width), strict=True):
        kernels.accumulate(total, ids, rows, "sum")
    return out


class _Context(Protocol):
    call: tuple[int, Tensor, torch.Size]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, axis: int, ids: Tensor) -> Tensor:
        ctx.call = axis, ids, x.shape
        return x.index_select(axis, ids)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None]:
        (axis, ids, shape), grad = _call_of(ctx), grad.to_dense()
        if suits_kernels([grad]) and internals.holds_its_values(grad):
            return _summed(grad, axis, ids, shape[axis]), None, None
        return grad.new_zeros(shape).index_add(axis, ids, grad), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, terms: Tensor, axis: int, ids: Tensor, num_rows: int) -> Tensor:
        ctx.call = axis, ids, terms.shape
        return _summed(terms, axis, ids, num_rows)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
        axis, ids, _ = _call_of(ctx)
        return grad.to_dense().contiguous().index_select(axis, ids), None, None, None


def _call_of(ctx: _Context) -> tuple[int, Tensor, torch.Size]:
    """The ids are freed as saved tensors are, or each loss that a user keeps would keep them."""
    if (call := getattr(ctx, "call", None)) is None:
        raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True")
    if not internals.keeps_graph():
        del ctx.call
    return call
