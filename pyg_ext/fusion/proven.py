"""The expressions that need no generated kernel: sums of gathered rows, each times a number. See `kernels.proven`."""

from pyg_ext.fusion.expression import Value, constant_of, walk

_ON_NODES = ("input", "number", "copy", "detach", "add", "mul", "div")  # a mean takes the last three


def is_proven(value: Value) -> bool:
    """Whether the hand-written GPU kernels compute `value` and its gradients, with torch for what is small."""
    return all(map(_is_allowed, walk([value])))


def _is_allowed(value: Value) -> bool:
    op = value.op
    if op == "spread":
        return value.args[0].width == 1
    if op == "sum":  # or a count. Summing a tensor that exists already would save no memory
        return value.args[0].per_edge or value.width == 1
    if not value.per_edge:
        return op in _ON_NODES or (op in ("lt", "where") and value.width == 1)
    if op in ("mul", "div"):
        scales = value.args if op == "mul" else value.args[1:]
        return any(arg.op == "spread" or constant_of(arg) is not None for arg in scales)
    return op in ("gather", "copy", "detach", "neg")
