"""Dropout from a counter-based hash, bit for bit that of `reference.dropout_factors`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_ext.kernels.cuda.language.launch import ceil_div, launch
from pyg_ext.kernels.interface import DROPOUT_ROW_LENGTH, HASH_COLUMN_STEP, HASH_MULTIPLIERS, Dropout

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, HASH_MULTIPLIERS)
_COLUMN_STEP = tl.constexpr(HASH_COLUMN_STEP)
_ROW_LENGTH = tl.constexpr(DROPOUT_ROW_LENGTH)


def dropout(x: Tensor, dropout: Dropout) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    launch(_drop, ceil_div(x.numel(), DROPOUT_ROW_LENGTH), 8, x, out, x.numel(), *dropout_arguments(dropout))
    return out


def dropout_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int, float]:
    """A kernel's `seed`, `threshold` and `scale`."""
    return (None, 0, 1.0) if dropout is None else (dropout.seed, dropout.threshold, dropout.scale)


@triton.jit
def dropout_factors(
    seed: tl.tensor, threshold: tl.tensor, scale: tl.tensor, row: tl.tensor, column: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    return tl.where(noise(seed, row, column) >= threshold, tl.full((), scale, dtype), 0.0)


@triton.jit
def noise(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    bits = _mix(row.to(tl.uint32) ^ tl.load(seed).to(tl.uint32))
    bits = _mix(bits + tl.load(seed + 1).to(tl.uint32) + column.to(tl.uint32) * _COLUMN_STEP)
    return (bits >> 8).to(tl.int32)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit(do_not_specialize=["count", "threshold"])
def _drop(
    x: tl.tensor, out: tl.tensor, count: tl.int64, seed: tl.tensor, threshold: tl.int32, scale: tl.float64
) -> None:
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    row, column = tl.program_id(0), tl.arange(0, _ROW_LENGTH)
    first = row.to(tl.int64) * _ROW_LENGTH
    at = first + column
    factors = dropout_factors(seed, threshold, scale, row, column, dtype)
    if first + _ROW_LENGTH <= count:  # without a mask, loads are wide
        tl.store(out + at, tl.load(x + at).to(dtype) * factors)
    else:
        tl.store(out + at, tl.load(x + at, at < count).to(dtype) * factors, at < count)
