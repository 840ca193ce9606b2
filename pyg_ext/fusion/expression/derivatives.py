"""Reverse-mode derivatives of an expression. They are expressions too, so they fuse, and have derivatives."""

from collections.abc import Container, Mapping, Sequence
from itertools import accumulate

from pyg_ext.fusion.expression import values
from pyg_ext.fusion.expression.functions import DERIVATIVES, PRODUCT_DERIVATIVES, REDUCER_DERIVATIVES
from pyg_ext.fusion.expression.values import Value, join, number, reduce, stretch, take, total, walk

_OPPOSITES = {"spread": "fold_inner", "repeat": "fold_outer", "fold_inner": "spread", "fold_outer": "repeat"}


def gradients(seeds: Sequence[tuple[Value, Value]], kept: Container[Value] = ()) -> Mapping[Value, Value]:
    """The gradient of each input that has one, given pairs of a value and its gradient.

    `kept` holds the second arguments of those taps that take their gradient.
    """
    found: dict[Value, Value] = {}
    columns: dict[Value, dict[int, Value]] = {}  # of an input, which are joined once all are known

    def add(value: Value, grad: Value) -> None:
        grad = total(grad) if value.length == 1 else stretch(grad, value.length)
        found[value] = found[value] + grad if value in found else grad

    for value, grad in seeds:
        add(value, grad)
    for value in reversed(walk(value for value, _ in seeds)):
        if value in found and value.args and value.requires_grad:
            grad = found.pop(value)
            if value.op == "tap":
                add(value.args[value.args[1] in kept], grad)
                continue
            if value.op == "column":
                parts, at = columns.setdefault(value.args[0], {}), value.columns[0]
                parts[at] = parts[at] + grad if at in parts else grad
                continue
            for arg, part in zip(value.args, _of_arguments(value, grad), strict=True):
                if part is not None and arg.requires_grad:
                    add(arg, part)
    for value, parts in columns.items():
        add(value, join([parts.get(at, number(0)) for at in range(value.width)]))
    return {value: grad for value, grad in found.items() if value.requires_grad}


def _of_arguments(value: Value, grad: Value) -> Sequence[Value | None]:
    op, first = value.op, value.args[0]
    if derivative := DERIVATIVES.get(op):
        return derivative(grad, value, *value.args)
    if op in ("copy", "total"):
        return (grad,)
    if op == "known":
        return grad, None
    if derivative := PRODUCT_DERIVATIVES.get(op):
        return derivative(grad, value.matrix_shape, *value.args)
    if op in _OPPOSITES:
        return (getattr(values, _OPPOSITES[op])(grad, first.width),)
    if op == "gather":
        return (reduce("sum", grad, value.index),)
    if derivative := REDUCER_DERIVATIVES.get(op):
        return derivative(grad, value, *value.args)
    if op == "join":
        stops = accumulate(part.width for part in value.args)
        return [take(grad, tuple(range(stop - part.width, stop))) for part, stop in zip(value.args, stops, strict=True)]
    if op == "take":
        return (Value("put", (grad,), grad.length, first.width, value.columns),)
    assert op == "put", op
    return (take(grad, value.columns),)
