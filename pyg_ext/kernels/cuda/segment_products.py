"""One matrix product for each segment. A program takes a piece of one segment, and one block of the result."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.kernels.cuda.aggregation import merge_sums, partial_sums
from pyg_ext.kernels.cuda.language.launch import ceil_div, dense, launch, sum_dtype
from pyg_ext.kernels.cuda.language.pieces import Plan, cut_rows, publish

SUMMED_ROWS = 512  # the longest piece of an outer sum
_WARPS = 4
_MIN_SIDE = 16  # of a factor of `tl.dot`
_MAX_SIDE, _MAX_INNER = 64, 32


class Block(NamedTuple):
    """The sides of one `tl.dot`."""

    HEIGHT: tl.constexpr
    INNER: tl.constexpr
    WIDTH: tl.constexpr


def segment_matmul(rows: Csr, x: Tensor, weight: Tensor) -> Tensor:
    _, depth, width = weight.shape
    block = _block(x, _MAX_SIDE, depth, width)
    plan, out = _pieces(rows, block.HEIGHT.value), x.new_empty(x.size(0), width)
    programs = plan.num_pieces * ceil_div(width, block.WIDTH.value)
    launch(_products, programs, _WARPS, plan.table, rows.edge, dense(x), dense(weight), out, depth, width, block)
    return out


def outer_sums(rows: Csr, left: Tensor, right: Tensor) -> Tensor:
    height, width = left.size(1), right.size(1)
    block = _block(left, height, _MAX_INNER, width)
    plan, out = _pieces(rows, SUMMED_ROWS), left.new_empty(rows.num_rows, height, width)
    partial = partial_sums(plan, out, sum_dtype(left))
    programs = plan.num_pieces * ceil_div(height, block.HEIGHT.value) * ceil_div(width, block.WIDTH.value)
    factors = dense(left), dense(right)
    launch(_outer_sums, programs, _WARPS, plan.table, rows.edge, *factors, out, partial, height, width, block)
    merge_sums(plan, partial, out)
    return out


def _block(like: Tensor, *sizes: int) -> Block:
    limits = (_MIN_SIDE,) * 3 if like.dtype == torch.float64 else (_MAX_SIDE, _MAX_INNER, _MAX_SIDE)
    sides = (min(max(triton.next_power_of_2(size), _MIN_SIDE), most) for size, most in zip(sizes, limits, strict=True))
    return Block(*map(tl.constexpr, sides))


def _pieces(rows: Csr, limit: int) -> Plan:
    if (plan := rows.plans.get(("products", limit))) is None:
        plan = cut_rows(torch.arange(rows.num_rows, device=rows.ptr.device), rows.ptr.diff(), limit)
        publish(plan.table)
        rows.plans["products", limit] = plan
    return plan


@triton.jit
def _piece(table: tl.tensor, blocks: tl.tensor) -> tl.tuple:
    """This program's row of `Plan.table`, and its block. Programs that read the same rows run side by side."""
    fields = table + 4 * (tl.program_id(0) // blocks).to(tl.int64)
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.program_id(0) % blocks


@triton.jit
def _elements(order: tl.tensor, entries: tl.tensor, live: tl.tensor) -> tl.tensor:
    return entries if order is None else tl.load(order + entries, live, 0).to(tl.int64)


@triton.jit
def _tile(matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The addresses and the mask of some rows and columns."""
    return matrix + rows[:, None] * width + columns[None, :], live[:, None] & (columns < width)[None, :]


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if total.dtype == tl.float64:  # which `tl.dot` takes only on some cards
        return total + tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _zeros(like: tl.tensor, block: Block) -> tl.tensor:
    dtype: tl.constexpr = tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32
    return tl.zeros((block.HEIGHT, block.WIDTH), dtype)


@triton.jit(do_not_specialize=["table"])
def _products(
    table: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    depth: tl.int32,
    width: tl.int32,
    block: Block,
) -> None:
    start, length, segment, _, number = _piece(table, tl.cdiv(width, block.WIDTH))
    if length > 0:
        live, columns = tl.arange(0, block.HEIGHT) < length, number * block.WIDTH + tl.arange(0, block.WIDTH)
        rows, total = _elements(order, start + tl.arange(0, block.HEIGHT), live), _zeros(x, block)
        for front in range(0, depth, block.INNER):
            inner = front + tl.arange(0, block.INNER)
            left, in_left = _tile(x, rows, live, inner, depth)
            right, in_right = _tile(weight, segment * depth + inner, inner < depth, columns, width)
            total = _add_product(total, tl.load(left, in_left, 0.0), tl.load(right, in_right, 0.0))
        place, inside = _tile(out, rows, live, columns, width)
        tl.store(place, total, inside)


@triton.jit(do_not_specialize=["table"])
def _outer_sums(
    table: tl.tensor,
    order: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    block: Block,
) -> None:
    across = tl.cdiv(width, block.WIDTH)
    start, length, segment, slot, number = _piece(table, tl.cdiv(height, block.HEIGHT) * across)
    lines = number // across * block.HEIGHT + tl.arange(0, block.HEIGHT)
    columns, total = number % across * block.WIDTH + tl.arange(0, block.WIDTH), _zeros(left, block)
    for front in range(0, length.to(tl.int32), block.INNER):
        inner = front + tl.arange(0, block.INNER)
        rows = _elements(order, start + inner, inner < length)
        first, in_first = _tile(left, rows, inner < length, lines, height)
        second, in_second = _tile(right, rows, inner < length, columns, width)
        total = _add_product(total, tl.trans(tl.load(first, in_first, 0.0)), tl.load(second, in_second, 0.0))
    whole, is_whole = _tile(out, segment * height + lines, (lines < height) & (slot < 0), columns, width)
    tl.store(whole, total, is_whole)
    part, is_part = _tile(partial, slot * height + lines, (lines < height) & (slot >= 0), columns, width)
    tl.store(part, total, is_part)
