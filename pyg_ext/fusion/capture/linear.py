"""Rules for linear maps. One of gathered or concatenated values is split, and moves to the nodes."""

import functools

import torch
from torch import Tensor

from pyg_ext.fusion.capture.lazy import Function, Lazy
from pyg_ext.fusion.capture.rules import is_ordinary, register
from pyg_ext.fusion.capture.tape import Tape, Unfused
from pyg_ext.fusion.expression import Value, fold_inner, gather, repeat
from pyg_ext.fusion.index import Index
from pyg_ext.fusion.operands import Operand, copy_of, input_of
from pyg_ext.fusion.rewrites import WIDE, is_wide, on_nodes, product_by_columns

_MAX_COLUMNS = 16  # of edge features that a kernel multiplies itself


@register(torch.nn.functional.linear, starts=True)
def _linear(tape: Tape, function: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        is_ordinary(weight)
        and weight.dim() == 2
        and input.dim() >= 2
        and input.size(-1) == weight.size(1)
        and weight.numel()
    ):
        raise Unfused
    if bias is not None and not (is_ordinary(bias) and bias.shape == weight.shape[:1] and bias.device == weight.device):
        raise Unfused
    if input.device != weight.device or not input.is_floating_point():
        raise Unfused
    if isinstance(input, Lazy) and not input.recording.value.per_edge:
        tape.materialize([input])
    if isinstance(input, Lazy):
        value, axis = input.recording.value, input.recording.axis
    elif (
        is_ordinary(input)
        and input.dim() == 2
        and input.size(0) in tape.edge_counts
        and _is_narrow_input(input, weight)
    ):
        value, axis = tape.watch.borrow(input, 0), 0
    elif is_ordinary(input):
        return tape.linear(input, weight, bias)
    else:
        raise Unfused
    if axis == input.dim() - 1:
        raise Unfused
    like = torch.empty(0, weight.size(1), dtype=input.dtype, device=input.device)
    dtype = torch.nn.functional.linear(like, weight, bias).dtype  # or torch's own error

    parts = _parts(value) if value.width == weight.size(1) else (value,)
    if not all(_can_map(part, weight, value.width == weight.size(1)) for part in parts):
        raise Unfused
    terms = []
    for part, block in zip(
        parts, weight.split([part.width for part in parts], 1) if len(parts) > 1 else [weight], strict=True
    ):
        term, bias = _map(tape, part, block, bias, like)
        terms.append(term)
    if bias is not None:
        terms.append(tape.watch.borrow(bias, None))
    return tape.wrap(
        functools.reduce(Value.__add__, terms), (*input.shape[:-1], weight.size(0)), axis, dtype, input.device
    )


@register("matmul", "mm", "__matmul__", starts=True)
def _matmul(tape: Tape, function: Function, input: Tensor, other: Tensor) -> Tensor:
    if (
        not isinstance(input, Tensor)
        or not is_ordinary(other)
        or other.dim() != 2
        or (function.__name__ == "mm" and input.dim() != 2)
    ):
        raise Unfused
    return _linear(tape, function, input, other.t())


def _parts(value: Value) -> tuple[Value, ...]:
    return value.args if value.op == "join" else (value,)


def _is_narrow_input(x: Tensor, weight: Tensor) -> bool:
    return (
        x.size(1) <= _MAX_COLUMNS
        and weight.size(0) >= max(WIDE, 2 * x.size(1))
        and not (x.requires_grad and torch.is_grad_enabled())
    )


def _can_map(part: Value, weight: Tensor, is_one_row: bool) -> bool:
    return on_nodes(part) is not None or (is_one_row and (not is_wide(part) or weight.size(0) < WIDE))


def _map(tape: Tape, part: Value, weight: Tensor, bias: Tensor | None, like: Tensor) -> tuple[Value, Tensor | None]:
    """`part` times `weight`, and the bias unless that is in it."""
    if (moved := on_nodes(part, functools.partial(_source_of, tape, like))) is not None:
        return gather(_dense(tape, moved[0], weight, bias, like), moved[1]), None
    if is_wide(part):  # each of the few results is a sum within the row
        return fold_inner(repeat(part, weight.numel()) * tape.watch.borrow(weight, None), weight.size(0)), bias
    if part.op == "input" and _is_narrow_input(_tensor_of(tape, part, like), weight):
        return product_by_columns(
            part, [input_of(Operand(row)) for row in weight.t().contiguous().clone().split(1)]
        ), bias
    return _dense(tape, part, weight, bias, like), None


def _dense(tape: Tape, value: Value, weight: Tensor, bias: Tensor | None, like: Tensor) -> Value:
    if isinstance(value.detail, Operand) and weight.requires_grad and torch.is_grad_enabled():
        value.detail.own()  # backward reads it, where stock would read a copy
    x = _tensor_of(tape, value, like).to(like.dtype)
    return input_of(Operand(tape.linear(x.reshape(-1, weight.size(1)), weight, bias).view(x.size(0), -1)))


def _tensor_of(tape: Tape, value: Value, like: Tensor) -> Tensor:
    return value.detail.tensor if isinstance(value.detail, Operand) else tape.evaluate([value], like)[0]


def _source_of(tape: Tape, like: Tensor, gathered: Value) -> Value:
    """Stock never reads the rows that no edge uses, and they may hold NaN. A row that is used stands in for them."""
    source, index = gathered.args[0], gathered.index
    assert isinstance(index, Index)
    if not index.unused.numel():
        return source
    x = _tensor_of(tape, source, like)
    copy = copy_of(x, x.dtype)
    copy.detach()[index.unused] = x.detach()[index.ids[:1]]  # their gradient is zero, so autograd need not know
    return input_of(Operand(copy))
