"""The elementwise functions and the reducers that every back end has, and their derivatives."""

import math
from collections.abc import Callable, Sequence

from pyg_ext.fusion.expression.values import Value, apply, gather, linear, matmul, outer, reduce, where, wins

# From the gradient of the result, the result and the arguments, to the gradient of each argument.
Derivative = Callable[..., Sequence[Value | None]]


def _of_extreme(grad: Value, a: Value, b: Value, a_loses: Value, b_loses: Value) -> tuple[Value, Value]:
    shared = where(apply("eq", a, b), grad * 0.5, grad)
    return where(a_loses, 0, shared), where(b_loses, 0, shared)


DERIVATIVES: dict[str, Derivative | None] = {
    "add": lambda grad, y, a, b: (grad, grad),
    "sub": lambda grad, y, a, b: (grad, -grad),
    "mul": lambda grad, y, a, b: (grad * b, grad * a),
    "div": lambda grad, y, a, b: (grad / b, -(grad / b * y)),
    "addcmul": lambda grad, y, total, a, b: (grad, grad * b, grad * a),
    "neg": lambda grad, y, x: (-grad,),
    "abs": lambda grad, y, x: (grad * ((x > 0) - (x < 0)),),
    "detach": None,
    "lt": None,
    "le": None,
    "eq": None,
    "where": lambda grad, y, condition, a, b: (None, where(condition, grad, 0), where(condition, 0, grad)),
    "maximum": lambda grad, y, a, b: _of_extreme(grad, a, b, a < b, b < a),
    "minimum": lambda grad, y, a, b: _of_extreme(grad, a, b, b < a, a < b),
    "sqrt": lambda grad, y, x: (grad / (y * 2),),
    "pow": lambda grad, y, x, exponent: (grad * (exponent * apply("pow", x, exponent - 1)), None),  # not a whole one
    "exp": lambda grad, y, x: (grad * y,),
    "expm1": lambda grad, y, x: (grad * (y + 1),),
    "log": lambda grad, y, x: (grad / x,),
    "log1p": lambda grad, y, x: (grad / (x + 1),),
    "sigmoid": lambda grad, y, x: (grad * ((1 - y) * y),),
    "softplus": lambda grad, y, x: (grad * apply("sigmoid", x),),
    "tanh": lambda grad, y, x: (grad * (1 - y * y),),
    "erf": lambda grad, y, x: (grad * (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
}


# Those of a product are products too.
PRODUCT_DERIVATIVES: dict[str, Derivative] = {
    "linear": lambda grad, shape, x, weight: (matmul(grad, weight, shape), outer(grad, x, shape)),
    "matmul": lambda grad, shape, x, weight: (linear(grad, weight, shape), outer(x, grad, shape)),
    "outer": lambda grad, shape, left, right: (linear(right, grad, shape), matmul(left, grad, shape)),
}


def _of_winner(grad: Value, y: Value, x: Value, empty: Value, *counted: Value) -> Sequence[Value | None]:
    ties = (counted[0] if counted else reduce("sum", wins(x, y), y.index)) + apply("eq", empty, y)
    return wins(x, y) * gather(grad / ties, y.index), None, *[None] * len(counted)


REDUCER_DERIVATIVES: dict[str, Derivative] = {
    "sum": lambda grad, y, x: (gather(grad, y.index),),
    "max": _of_winner,
    "min": _of_winner,
}
