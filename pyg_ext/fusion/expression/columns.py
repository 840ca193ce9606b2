"""Picks, moves and sums the columns of a value, without storing a wide one.

No kernel concatenates. So a concatenation is kept as its parts, and work on it is done on each part.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from pyg_ext.fusion.expression.rewrites import BY_ELEMENT, is_wide
from pyg_ext.fusion.expression.values import Value, fold_inner, fold_outer, gather, join, repeat, spread, take

Resize = Callable[[Value, int], Value]


class Part(NamedTuple):
    value: Value
    places: tuple[int, ...]  # of its columns, in the whole


def parts_of(value: Value) -> list[Part]:
    """Those of a concatenation, which may be interleaved. Any other value is its own only part."""
    if value.op == "join":
        starts = accumulate((arg.width for arg in value.args), initial=0)
        return [
            Part(part, tuple([start + place for place in places]))
            for arg, start in zip(value.args, starts, strict=False)
            for part, places in parts_of(arg)
        ]
    if value.op in ("copy", "take") and value.args[0].length == value.length:
        parts = parts_of(value.args[0])
        if len(parts) > 1 and value.op == "copy":
            return parts
        if len(parts) > 1 and sorted(value.columns) == list(range(value.args[0].width)):
            moved = _argsort(value.columns)
            return [Part(part, tuple([moved[place] for place in places])) for part, places in parts]
    return [Part(value, tuple(range(value.width)))]


def assemble(parts: Sequence[Part]) -> Value:
    whole, order = join([part.value for part in parts]), _argsort([at for part in parts for at in part.places])
    return whole if order == tuple(range(whole.width)) else take(whole, order)


def _argsort(keys: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def by_parts(formula: Callable[..., Value], operands: Sequence[object]) -> Value:
    """`formula`, which treats each column alike, applied to each part of a concatenation among `operands`."""
    for operand in operands:
        if isinstance(operand, Value) and len(parts := parts_of(operand)) > 1:
            pieces = [[select(x, part.places) if isinstance(x, Value) else x for x in operands] for part in parts]
            return assemble(
                [Part(by_parts(formula, each), part.places) for each, part in zip(pieces, parts, strict=True)]
            )
    return formula(*operands)


def select(value: Value, columns: tuple[int, ...], known: dict[object, Value] | None = None) -> Value:
    """`take`, as a broadcast where it is one. Otherwise it moves towards the nodes, where there is less to copy."""
    if len(columns) == value.width and columns == tuple(range(value.width)):
        return value
    known = {} if known is None else known
    if (value, columns) not in known:
        known[value, columns] = _select(value, columns, known)
    return known[value, columns]


def _select(value: Value, columns: tuple[int, ...], known: dict[object, Value]) -> Value:
    op, args, parts, pattern = value.op, value.args, parts_of(value), _broadcast_in(columns)
    if len(parts) > 1 and (is_wide(value) or not pattern):
        return assemble(list(_selected_parts(parts, columns, known)))
    if pattern:
        return pattern[0](select(value, pattern[1], known), len(columns))
    if op == "number":
        return Value(op, (), 1, len(columns), value.detail)
    if op == "take":
        return select(args[0], tuple([value.columns[column] for column in columns]), known)
    if op in ("spread", "repeat"):
        count, narrow = value.width // args[0].width, args[0].width
        return select(args[0], tuple(c // count if op == "spread" else c % narrow for c in columns), known)
    if op == "gather" and is_wide(value):
        return gather(select(args[0], columns, known), value.index)
    if op in BY_ELEMENT and is_wide(value):
        return Value(op, [select(arg, columns, known) for arg in args], value.length, len(columns))
    return take(value, columns)


def _selected_parts(parts: Sequence[Part], columns: tuple[int, ...], known: dict[object, Value]) -> Iterable[Part]:
    for value, places in parts:
        own = {place: column for column, place in enumerate(places)}
        if wanted := tuple([at for at, place in enumerate(columns) if place in own]):
            yield Part(select(value, tuple([own[columns[at]] for at in wanted]), known), wanted)


@functools.lru_cache(maxsize=1024)
def _broadcast_in(columns: tuple[int, ...]) -> tuple[Resize, tuple[int, ...]] | None:
    """The broadcast that makes `columns` from fewer, and those."""
    for count in reversed(range(2, len(columns) + 1)):
        if len(columns) % count == 0:
            if columns == tuple(column for column in columns[::count] for _ in range(count)):
                return spread, columns[::count]
            if columns == columns[: len(columns) // count] * count:
                return repeat, columns[: len(columns) // count]
    return None


def sum_columns(value: Value, targets: tuple[int, ...]) -> Value:
    """Adds each column into the one that `targets` names for it. Each of those gets equally many."""
    parts = parts_of(value)
    owns = [tuple([targets[place] for place in part.places]) for part in parts]
    groups = [tuple(sorted(set(own))) for own in owns]
    is_even = all(len(set(Counter(own).values())) == 1 for own in owns)
    if not is_even or sum(map(len, set(groups))) != len(set(targets)):
        return _fold(value, targets)
    sums: dict[tuple[int, ...], Value] = {}
    for part, own, group in zip(parts, owns, groups, strict=True):
        term = _fold(part.value, own)
        sums[group] = sums[group] + term if group in sums else term
    return assemble([Part(total, group) for group, total in sums.items()])


def _fold(value: Value, targets: tuple[int, ...]) -> Value:
    distinct = tuple(sorted(set(targets)))
    if targets == distinct * (len(targets) // len(distinct)):
        return fold_outer(value, len(distinct))
    return fold_inner(select(value, _argsort(targets)), len(distinct))
