"""The elementwise functions and reducers of generated kernels, as Triton source.

They use only what Triton's interpreter has too, which leaves out CUDA's own mathematical library.
"""

import triton
import triton.language as tl

from pyg_ext.kernels.cuda.language.tiles import sum_steps

# `{0}` is the first argument. Each may name `dtype`, and the functions of this file.
FUNCTIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "divide({0}, {1})",
    "addcmul": "tl.fma({1}, {2}, {0})",
    "detach": "{0}",
    "neg": "{0} * -1.0",  # Triton's own subtracts from zero, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "lt": "({0} < {1}).to(dtype)",
    "le": "({0} <= {1}).to(dtype)",
    "eq": "({0} == {1}).to(dtype)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sqrt": "square_root({0})",
    "pow": "tl.exp(tl.log(tl.where({0} == float('-inf'), -{0}, {0})) * {1})",
    "exp": "tl.exp({0})",
    "expm1": "expm1({0})",
    "log": "tl.log({0})",
    "log1p": "log1p({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "softplus": "tl.where({0} < 0, 0.0, {0}) + log1p(tl.exp(-tl.abs({0})))",
    "tanh": "tanh({0})",
    "erf": "tl.erf({0})",
}
# Each reducer, over the edges that a thread takes at once.
OVER_STEPS = {
    "sum": "sum_steps({0})",
    "max": "keep_nan({0}, tl.max({0}, 1, keep_dims=True))",
    "min": "keep_nan({0}, tl.min({0}, 1, keep_dims=True))",
}


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded as torch's is. In float32, Triton's operator is approximate, and so is its `sqrt`."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near zero, dividing by the logarithm cancels the rounding error of the power."""
    power = tl.exp(x)
    return tl.where(power == 1, x, tl.where(tl.abs(x) < 1, (power - 1) * (x / tl.log(power)), power - 1))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Likewise for the rounding error of `1 + x`."""
    whole = 1 + x
    return tl.where(whole == 1, x, tl.log(whole) * tl.where(tl.abs(x) < 1, x / (whole - 1), 1.0))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    less_one = expm1(tl.abs(x) * -2.0)
    return divide(less_one, less_one + 2) * tl.where(x < 0, 1.0, -1.0)


@triton.jit
def keep_nan(x: tl.tensor, extreme: tl.tensor) -> tl.tensor:
    """Triton's maximum skips NaN, and torch's does not."""
    found = sum_steps(tl.where(x != x, x, 0.0))
    return tl.where(found != found, found, extreme)
