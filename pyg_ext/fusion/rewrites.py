"""Rewrites of an expression that keep its numbers and save work, the same for every device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby

from pyg_ext.fusion.expression import (
    IndexLike,
    Value,
    apply,
    gather,
    join,
    number,
    reduce,
    repeat,
    spread,
    take,
    walk,
    where,
)
from pyg_ext.fusion.functions import DERIVATIVES

WIDE = 16  # from this width on, a value for each edge is worth not storing: it fills a cache line
_BY_ELEMENT = {*DERIVATIVES, "copy"}
_BY_ROW = {*_BY_ELEMENT, "spread", "repeat", "fold_inner", "fold_outer", "join", "take"}


def is_wide(value: Value) -> bool:
    return value.per_edge and value.width >= WIDE


def simplify(roots: Sequence[Value], replaced: Mapping[Value, Value], keeps_taps: bool) -> list[Value]:
    """Makes equal values one, drops what does nothing, and puts in the values of `replaced`."""
    new = dict(replaced)
    seen: dict[tuple[object, ...], Value] = {}
    for value in walk(roots, new):
        if value not in new:
            args = tuple(new[arg] for arg in value.args)
            is_idle = value.op in ("copy",) + ("tap",) * (not keeps_taps) and args[0].length == value.length
            key = value.op, args, value.length, value.width, repr(value.detail)  # which tells 0.0 from -0.0
            new[value] = args[0] if is_idle else seen.setdefault(key, value.with_args(args))
    return [new[root] for root in roots]


def normalize_last(roots: Sequence[Value]) -> list[Value]:
    """Turns `Σ (p / s) v` into `(Σ p v) / s`, where `s` is a reduction by the same index, such as a softmax's sum.

    The two sums then share a pass, and so do their gradients.
    """
    new: dict[Value, Value] = {}
    for old in walk(roots):
        value = new[old] = old.with_args([new[arg] for arg in old.args])
        if value.op == "sum" and (found := _without_divisor(value.args[0], value.index)):
            is_empty = reduce("sum", number(1), value.index) <= 0
            rest, divisor, widen = found
            new[old] = reduce("sum", rest, value.index) / widen(where(is_empty, 1, divisor))
    return [new[root] for root in roots]


def _without_divisor(value: Value, index: IndexLike) -> tuple[Value, Value, Callable[[Value], Value]] | None:
    """The rest of a product, one of its divisors on the nodes, and what gives that the product's width."""
    if value.op == "div":
        divisor, widths = value.args[1], []
        while divisor.op == "spread":
            divisor, widths = divisor.args[0], [divisor.width]
        parts = [part for part in walk([divisor], _Gathers()) if not part.args or part.op == "gather"]
        is_reduced = all(part.op in ("number", "variable") or _is_reduced(part, index) for part in parts)
        if is_reduced and (moved := on_nodes(divisor)) and value.args[0].length == value.length:
            return value.args[0], moved[0], lambda part: spread(part, value.width if widths else part.width)
    if value.op not in ("mul", "div", "spread", "repeat"):
        return None
    for position, arg in enumerate(value.args[: 1 + (value.op == "mul")]):
        if found := _without_divisor(arg, index):
            rest = value.with_args([*value.args[:position], found[0], *value.args[position + 1 :]])
            resize, widen = repeat if value.op == "repeat" else spread, found[2]
            return rest, found[1], lambda part: resize(widen(part), value.width)  # noqa: B023 (the loop ends here)
    return None


def _is_reduced(value: Value, index: IndexLike) -> bool:
    return value.op == "gather" and any(
        part.op == "sum" and part.index == value.index == index for part in walk([value])
    )


class _Gathers:
    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value.op == "gather"


def on_nodes(
    value: Value, source: Callable[[Value], Value] = lambda value: value.args[0]
) -> tuple[Value, IndexLike] | None:
    """What `value` gathers, and by which index, if it depends on one end alone. `source` stands in for each gather."""
    parts = walk([value], _Gathers())
    indices = {part.index for part in parts if part.op == "gather"}
    if len(indices) != 1 or any(part.length > 1 and part.op not in _BY_ROW and part.op != "gather" for part in parts):
        return None
    index, new = indices.pop(), dict[Value, Value]()
    for part in parts:
        if part.op == "gather" or part.length == 1:
            new[part] = source(part) if part.op == "gather" else part
        else:
            new[part] = Value(part.op, [new[arg] for arg in part.args], index.num_rows, part.width, part.detail)
    return new[value], index


def select(value: Value, columns: tuple[int, ...], known: dict[object, Value] | None = None) -> Value:
    """`take`, as a broadcast where it is one. Otherwise it moves towards the nodes, where there is less to copy."""
    if len(columns) == value.width and columns == tuple(range(value.width)):
        return value
    known = {} if known is None else known
    if (value, columns) not in known:
        known[value, columns] = _select(value, columns, known)
    return known[value, columns]


def _select(value: Value, columns: tuple[int, ...], known: dict[object, Value]) -> Value:
    if pattern := _broadcast_in(columns):
        return pattern[0](select(value, pattern[1], known), len(columns))
    op, args = value.op, value.args
    if op == "number":
        return Value(op, (), 1, len(columns), value.detail)
    if op == "join":
        starts = [0, *accumulate(part.width for part in args)]
        owners = [(number, column) for number, part in enumerate(args) for column in range(part.width)]
        runs = groupby(columns, lambda column: owners[column][0])
        return join([select(args[at], tuple(column - starts[at] for column in run), known) for at, run in runs])
    if op in ("spread", "repeat"):
        count, narrow = value.width // args[0].width, args[0].width
        return select(args[0], tuple(c // count if op == "spread" else c % narrow for c in columns), known)
    if op == "gather" and is_wide(value):
        return gather(take(args[0], columns), value.index)
    if op in _BY_ELEMENT and is_wide(value):
        return Value(op, [select(arg, columns, known) for arg in args], value.length, len(columns))
    return take(value, columns)


@functools.lru_cache(maxsize=1024)
def _broadcast_in(columns: tuple[int, ...]) -> tuple[Callable[[Value, int], Value], tuple[int, ...]] | None:
    """The broadcast that makes `columns` from fewer, and those."""
    for count in reversed(range(2, len(columns) + 1)):
        if len(columns) % count == 0:
            if columns == tuple(column for column in columns[::count] for _ in range(count)):
                return spread, columns[::count]
            if columns == columns[: len(columns) // count] * count:
                return repeat, columns[: len(columns) // count]
    return None


def by_parts(formula: Callable[..., Value], operands: Sequence[Value | float]) -> Value:
    """An elementwise `formula`, applied to each part of a concatenation, which then need not be stored."""
    joined = next((value for value in operands if isinstance(value, Value) and value.op == "join"), None)
    if joined is None:
        return formula(*operands)
    results, start = [], 0
    for part in joined.args:
        columns, start = tuple(range(start, start + part.width)), start + part.width
        pieces = [select(each, columns) if isinstance(each, Value) else each for each in operands]
        results.append(by_parts(formula, pieces))
    return join(results)


def product_by_columns(rows: Value, weights: Sequence[Value]) -> Value:
    """A narrow input times a matrix, given by its rows, without a tensor for the result."""
    columns = [Value("column", (rows,), rows.length, 1, (at,)) for at in range(rows.width)]
    terms = zip(columns[1:], weights[1:], strict=True)
    return functools.reduce(lambda so_far, term: apply("addcmul", so_far, *term), terms, columns[0] * weights[0])
