"""Rules for products of matrices.

A linear map of a concatenation is split, and each part is mapped where that is cheapest. A product with a vector for
each edge is an elementwise product and a sum.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_ext.fusion.capture.lazy import Function, Lazy
from pyg_ext.fusion.capture.rules import is_ordinary, register, steps_on
from pyg_ext.fusion.capture.tape import Tape, Unfused
from pyg_ext.fusion.expression.columns import parts_of
from pyg_ext.fusion.expression.rewrites import WIDE, as_products, is_wide, on_nodes, sum_of_products
from pyg_ext.fusion.expression.values import Value, fold_inner, gather, repeat
from pyg_ext.fusion.plan.index import Index
from pyg_ext.fusion.plan.operands import Operand, copy_of, input_of

_MAX_COLUMNS = 16  # of edge features that a kernel multiplies itself


@register(torch.nn.functional.linear, starts=True)
def _linear(tape: Tape, function: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_plain_map(input, weight, bias):
        raise Unfused
    if isinstance(input, Lazy) and not input.recording.value.per_edge:
        tape.materialize([input])
    if isinstance(input, Lazy):
        value, axis = input.recording.value, input.recording.axis
    elif input.dim() == 2 and input.size(0) in tape.edge_counts and _widens(weight.size(1), weight.size(0)):
        value, axis = tape.watch.borrow(input, 0), 0
    else:
        return tape.linear(input, weight, bias)
    blocks = [] if axis == input.dim() - 1 else _blocks(value, weight)
    if not blocks or not all(_can_map(part, block) for part, block in blocks):
        raise Unfused
    like = torch.empty(0, weight.size(1), dtype=input.dtype, device=input.device)
    dtype = torch.nn.functional.linear(like, weight, bias).dtype  # or torch's own error
    terms = [_Map(tape, block, None if at else bias, like).of(part) for at, (part, block) in enumerate(blocks)]
    return tape.wrap(
        functools.reduce(Value.__add__, terms), (*input.shape[:-1], weight.size(0)), axis, dtype, input.device
    )


def _is_plain_map(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        (isinstance(input, Lazy) or is_ordinary(input))
        and is_ordinary(weight)
        and input.is_floating_point()
        and input.dim() >= weight.dim() == 2
        and (input.size(-1), input.device) == (weight.size(1), weight.device)
        and weight.numel() > 0
        and (bias is None or (is_ordinary(bias) and (bias.shape, bias.device) == (weight.shape[:1], weight.device)))
    )


def _widens(before: int, after: int) -> bool:
    """Whether computing a map's result at each use is better than storing it."""
    return before <= _MAX_COLUMNS and after >= max(WIDE, 2 * before)


def _blocks(value: Value, weight: Tensor) -> list[tuple[Value, Tensor]]:
    """The parts of `value`, each with the columns of `weight` that it meets. An edge may hold several vectors."""
    size, blocks = weight.size(1), []
    starts = range(0, value.width, size)
    for part, places in parts_of(value):
        first, count = places[0], len(places) // len(starts)
        if places != tuple([start + first + at for start in starts for at in range(count)]) or first + count > size:
            return [(value, weight)]
        blocks.append((part, weight if count == size else weight.narrow(1, first, count)))
    return blocks


def _can_map(part: Value, weight: Tensor) -> bool:
    if on_nodes(part) is not None or not part.per_edge:
        return True
    is_one_vector = part.width == weight.size(1)
    return not is_wide(part) or (is_one_vector and (weight.size(0) < WIDE or as_products(part) is not None))


class _Map:
    def __init__(self, tape: Tape, weight: Tensor, bias: Tensor | None, like: Tensor) -> None:
        self.tape, self.weight, self.bias, self.like = tape, weight, bias, like

    def of(self, part: Value) -> Value:
        if (moved := on_nodes(part, self._source)) is not None:
            return gather(self._dense(moved[0]), moved[1])
        is_one_vector, (after, before) = part.width == self.weight.size(1), self.weight.shape
        if is_one_vector and part.per_edge and (terms := as_products(part)):  # two maps in a row are one
            rows = torch.cat([self._tensor(row).to(self.like.dtype) for _, row in terms])
            return self._products([column for column, _ in terms], torch.nn.functional.linear(rows, self.weight))
        if is_wide(part):  # each of the few results is a sum within the row
            return self._plus_bias(
                fold_inner(repeat(part, after * before) * self.tape.watch.borrow(self.weight, None), after)
            )
        if is_one_vector and _widens(before, after):
            stored = self._stored(part)
            columns = [Value("column", (stored,), stored.length, 1, (at,)) for at in range(before)]
            return self._products(columns, self.weight.t().clone(memory_format=torch.contiguous_format))
        return self._dense(part)

    def _products(self, columns: Sequence[Value | None], rows: Tensor) -> Value:
        shared = [input_of(Operand(row)) for row in rows.split(1)]
        return self._plus_bias(sum_of_products(list(zip(columns, shared, strict=True))))

    def _plus_bias(self, value: Value) -> Value:
        return value if self.bias is None else value + self.tape.watch.borrow(self.bias, None)

    def _dense(self, value: Value) -> Value:
        if isinstance(value.detail, Operand) and self.weight.requires_grad and torch.is_grad_enabled():
            value.detail.own()  # backward reads it, where stock would read a copy
        x = self._tensor(value).to(self.like.dtype)
        mapped = self.tape.linear(x.reshape(-1, self.weight.size(1)), self.weight, self.bias)
        return input_of(Operand(mapped.view(x.size(0), -1)))

    def _tensor(self, value: Value) -> Tensor:
        return value.detail.tensor if isinstance(value.detail, Operand) else self.tape.evaluate([value], self.like)[0]

    def _stored(self, value: Value) -> Value:
        return value if value.op == "input" else input_of(Operand(self._tensor(value)))

    def _source(self, gathered: Value) -> Value:
        """Stock never reads the rows that no edge uses, and they may hold NaN. A used row stands in for them."""
        source, index = gathered.args[0], gathered.index
        assert isinstance(index, Index)
        if not index.unused.numel():
            return source
        x = self._tensor(source)
        copy = copy_of(x, x.dtype)
        copy.detach()[index.unused] = x.detach()[index.ids[:1]]  # their gradient is zero, so autograd need not know
        return input_of(Operand(copy))


@register("matmul", "__matmul__", starts=True)
def _matmul(tape: Tape, function: Function, input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(input, Tensor) or not isinstance(other, Tensor):
        raise Unfused
    if is_ordinary(other) and other.dim() == 2:
        return _linear(tape, function, input, other.t())
    if input.dim() < 2 or other.dim() not in (1, input.dim()):
        raise Unfused
    batch = "abcdefgh"[: input.dim() - 2]
    equation = f"{batch}ij,j->{batch}i" if other.dim() == 1 else f"{batch}ij,{batch}jk->{batch}ik"
    if input.size(-1) != other.size(0 if other.dim() == 1 else -2):  # einsum would broadcast
        raise Unfused
    return _einsum(tape, function, equation, input, other)


@register("mm", starts=True)
def _mm(tape: Tape, function: Function, input: Tensor, mat2: Tensor) -> Tensor:
    if not all(isinstance(x, Tensor) and x.dim() == 2 for x in (input, mat2)):
        raise Unfused
    return _matmul(tape, function, input, mat2)


@register("bmm")
def _bmm(tape: Tape, function: Function, input: Tensor, mat2: Tensor) -> Tensor:
    if (input.dim(), mat2.dim()) != (3, 3) or input.size(0) != mat2.size(0):
        raise Unfused
    return _matmul(tape, function, input, mat2)


@register(torch.einsum)
def _einsum(tape: Tape, function: Function, equation: str, a: Tensor, b: Tensor) -> Tensor:
    """Of two operands, one of which is as large as their product. Any other is quicker as a product of matrices."""
    if not isinstance(equation, str) or not (isinstance(a, Lazy) or isinstance(b, Lazy)) or a.dtype != b.dtype:
        raise Unfused
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    names = given.split(",")
    is_plain = all(set(each) <= set(given) and len(set(each)) == len(each) for each in (*names, wanted))
    if not (arrow and is_plain and "".join((*names, wanted)).isalpha() and list(map(len, names)) == [a.dim(), b.dim()]):
        raise Unfused
    sizes = sorted(zip("".join(names), (*a.shape, *b.shape), strict=True))  # a letter's last size is its greatest
    if math.prod(dict(sizes).values()) > max(a.numel(), b.numel()):
        raise Unfused
    larger = names[a.numel() < b.numel()]
    step, letters = steps_on(tape), "".join(dict.fromkeys(larger + "".join(names)))

    def aligned(x: Tensor, name: str) -> Tensor:
        ordered = step(Tensor.permute, x, [name.index(letter) for letter in letters if letter in name])
        return step(Tensor.__getitem__, ordered, tuple(slice(None) if letter in name else None for letter in letters))

    product = step(torch.mul, aligned(a, names[0]), aligned(b, names[1]))
    summed, left = (
        [at for at, letter in enumerate(letters) if letter not in wanted],
        [x for x in letters if x in wanted],
    )
    total = step(torch.sum, product, summed) if summed else product
    return step(Tensor.contiguous, step(Tensor.permute, total, [left.index(letter) for letter in wanted]))
