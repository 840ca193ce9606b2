"""Edge expressions: a formula over edges and nodes, as data.

A `Value` stands for a matrix `[length, width]`, with a row for each edge, for each node, or one that all share. Shapes
within a row are forgotten, so a view costs nothing, and a broadcast is an operation of its own.

| `op` | Gives |
| --- | --- |
| `input`, `number`, `variable` | A tensor; a number; a number that is known only when the plan runs |
| `gather` | The rows that the index `detail` names |
| `sum`, `max`, `min` | The reduction of the rows that the index `detail` sends to each row |
| `total` | The sum of all rows |
| `spread`, `repeat` | Each column several times; the whole row several times |
| `fold_inner`, `fold_outer` | The sums that undo those two |
| `join`, `take`, `put` | Rows side by side; the columns `detail`; their sum into those columns |
| `linear`, `matmul` | `x Wᵀ` and `x W`, for a shared row that holds a matrix `W` of the shape `detail` |
| `outer` | `aᵀ b`, as such a row |
| `column` | One column of an input |
| `noise` | Whole numbers below 2**24, drawn from a seed |
| `copy` | The argument, perhaps for more rows |
| `tap` | Its first argument. The second takes the gradient instead, if the user turns out to keep this value |
| `known` | Its first argument, whose result is the second. It is differentiated, but not computed again |
| `wins` | Whether its arguments are equal: a candidate, and the maximum or minimum that `detail` names |
| `ties` | How many candidates win in each row. As a third argument of the reduction, they are counted with it |
| Any other | That function of `functions.DERIVATIVES`, element by element |
"""

from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter
from typing import Protocol, cast

from pyg_ext.kernels.program import REDUCERS

_WITHOUT_GRADIENT = ("detach", "lt", "le", "eq", "wins", "ties", "noise")
PRODUCTS = ("linear", "matmul", "outer")
_ARGS = attrgetter("args")


class IndexLike(Protocol):
    """Sends each of `length` edges to one of `num_rows` rows."""

    @property
    def length(self) -> int: ...

    @property
    def num_rows(self) -> int: ...


class Value:
    __slots__ = (
        "__weakref__",
        "args",
        "depth",
        "detail",
        "in_network",
        "length",
        "op",
        "per_edge",
        "requires_grad",
        "trained",
        "width",
    )

    def __init__(
        self, op: str, args: Sequence["Value"], length: int, width: int, detail: object = None, trained: bool = False
    ) -> None:
        self.op, self.args, self.length, self.width, self.detail = op, tuple(args), length, width, detail
        self.depth: int = 1 + max([arg.depth for arg in args], default=0)
        self.requires_grad: bool = trained or (op not in _WITHOUT_GRADIENT and any(arg.requires_grad for arg in args))
        # The `detail` of each input that the gradient reaches.
        self.trained: tuple[object, ...] = (detail,) if trained else ()
        for arg in args if self.requires_grad else ():
            self.trained = tuple(dict.fromkeys(self.trained + arg.trained)) if self.trained else arg.trained
        row_wise = () if self.is_reduction or op in ("gather", "known") else args
        # Whether its rows come from a product of matrices, which is too costly to compute at each use.
        self.in_network: bool = op in ("linear", "matmul") or any(arg.in_network for arg in row_wise)
        self.per_edge: bool = op in ("gather", "column", "linear") or any(arg.per_edge for arg in row_wise)

    @property
    def is_reduction(self) -> bool:
        return self.op in REDUCERS or self.op in ("total", "outer", "ties")

    @property
    def index(self) -> IndexLike:
        return cast(IndexLike, self.detail)

    @property
    def columns(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.detail)

    @property
    def contest(self) -> tuple[str, IndexLike]:
        """The reducer and the index of `wins` or `ties`."""
        return cast(tuple[str, IndexLike], self.detail)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return cast(tuple[int, int], self.detail)

    def with_args(self, args: Sequence["Value"]) -> "Value":
        return self if tuple(args) == self.args else Value(self.op, args, self.length, self.width, self.detail)

    def __add__(self, other: "Value | float") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return apply("mul", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("div", other, self)

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __lt__(self, other: "Value | float") -> "Value":
        return apply("lt", self, other)

    def __le__(self, other: "Value | float") -> "Value":
        return apply("le", self, other)

    def __gt__(self, other: "Value | float") -> "Value":
        return apply("lt", other, self)

    def __ge__(self, other: "Value | float") -> "Value":
        return apply("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


def placeholder(position: object, length: int, width: int, trained: bool = False) -> Value:
    """An input that holds no tensor."""
    return Value("input", (), length, width, position, trained)


def number(value: float, width: int = 1) -> Value:
    return Value("number", (), 1, width, float(value))


def constant_of(value: Value) -> float | None:
    """The number that fills `value`, if it is one."""
    while value.op in ("copy", "detach", "spread", "repeat"):
        value = value.args[0]
    return cast(float, value.detail) if value.op == "number" else None


def apply(function: str, *operands: Value | float) -> Value:
    """Numbers, single columns and shared rows broadcast. Comparisons give 0 or 1."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    length, width = max([value.length for value in values]), max([value.width for value in values])
    args = [spread(operand, width) if isinstance(operand, Value) else number(operand, width) for operand in operands]
    return Value(function, args, length, width)


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    return apply("where", condition, chosen, otherwise)


def detach(value: Value) -> Value:
    return apply("detach", value) if value.requires_grad else value


def stretch(value: Value, length: int) -> Value:
    """A shared row, for each of `length` rows."""
    return value if value.length == length else Value("copy", (value,), length, value.width)


def _resize(op: str) -> Callable[[Value, int], Value]:
    return lambda value, width: value if value.width == width else Value(op, (value,), value.length, width)


spread, fold_inner = _resize("spread"), _resize("fold_inner")


def repeat(value: Value, width: int) -> Value:
    return _resize("spread" if value.width == 1 else "repeat")(value, width)


def fold_outer(value: Value, width: int) -> Value:
    return _resize("fold_inner" if width == 1 else "fold_outer")(value, width)


def gather(value: Value, index: IndexLike) -> Value:
    return Value("gather", (value,), index.length, value.width, index)


def reduce(reducer: str, value: Value, index: IndexLike, empty: float = 0.0) -> Value:
    """A maximum or a minimum is `empty` without edges. As in torch, it also ties with that number for the gradient."""
    if value.op == "join":
        return join([reduce(reducer, part, index, empty) for part in value.args])
    args = (value,) if reducer == "sum" else (value, number(empty, value.width))
    return Value(reducer, args, index.num_rows, value.width, index)


def wins(candidates: Value, extreme: Value) -> Value:
    index = extreme.index
    return Value("wins", (candidates, gather(extreme, index)), index.length, extreme.width, (extreme.op, index))


def total(value: Value) -> Value:
    return value if value.length == 1 else Value("total", (value,), 1, value.width)


def linear(value: Value, weight: Value, shape: tuple[int, int]) -> Value:
    """As in the other two products, a row of `value` may hold several vectors."""
    return Value("linear", (value, weight), value.length, value.width // shape[1] * shape[0], shape)


def matmul(value: Value, weight: Value, shape: tuple[int, int]) -> Value:
    return Value("matmul", (value, weight), value.length, value.width // shape[0] * shape[1], shape)


def outer(left: Value, right: Value, shape: tuple[int, int]) -> Value:
    return Value("outer", (left, right), 1, shape[0] * shape[1], shape)


def known(value: Value, result: Value) -> Value:
    return Value("known", (value, result), value.length, value.width)


def join(parts: Sequence[Value]) -> Value:
    length = max(part.length for part in parts)
    flat = [stretch(piece, length) for part in parts for piece in (part.args if part.op == "join" else (part,))]
    return flat[0] if len(flat) == 1 else Value("join", flat, length, sum(part.width for part in flat))


def take(value: Value, columns: tuple[int, ...]) -> Value:
    return Value("take", (value,), value.length, len(columns), columns)


def dropout(value: Value, seed: Value, probability: float) -> Value:
    kept = Value("noise", (seed,), value.length, value.width) >= round(probability * 2**24)
    return value * (kept * (1 / (1 - probability) if probability < 1 else 0))


def walk(
    roots: Iterable[Value], leaves: Container[Value] = (), args_of: Callable[[Value], Sequence[Value]] = _ARGS
) -> list[Value]:
    """The values under `roots`, each after its arguments. What lies under `leaves` is left out."""
    found: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, is_ready = stack.pop()
        if is_ready or not value.args or value in leaves:
            found.setdefault(value)
        elif value not in found:
            stack.append((value, True))
            stack += [(arg, False) for arg in reversed(args_of(value))]
    return list(found)
