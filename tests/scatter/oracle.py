"""torch-scatter's rules, one group at a time, and its functions behind one signature."""

import math

import torch

from pyg_ext import scatter as ours

REDUCTIONS = ("sum", "mean", "mul", "min", "max", "std", "logsumexp")
NORMALIZATIONS = ("softmax", "log_softmax")


def of_group(name, x):
    if name == "std":
        squares = (x - x.sum() / max(len(x), 1)).square().sum()
        return (squares / (max(len(x) - 1, 1) + 1e-6)).sqrt() if squares else x.sum() * 0
    if not len(x) or name in ("sum", "mul"):
        return x.prod() if name == "mul" else x.sum()
    return x.mean() if name == "mean" else x.logsumexp(0)


def of_line(name, x, ids, size):
    members = [(ids == group).nonzero().squeeze(1) for group in range(size)]
    if name in NORMALIZATIONS:
        parts = torch.cat([getattr(x[at], name)(0) for at in members])
        return [parts[torch.cat(members).argsort()]]
    if name not in ("min", "max"):
        return [torch.stack([of_group(name, x[at]) for at in members])]
    signed = (x if name == "max" else -x).tolist()
    rivals = [[at for at in own.tolist() if signed[at] > -torch.finfo(x.dtype).max] for own in members]
    first = torch.tensor([max(own, key=signed.__getitem__, default=len(x)) for own in rivals])
    return [torch.cat([x, x.new_zeros(1)])[first], first]


def expected(name, src, index, dim, size):
    """`index` has the shape of `src`."""
    lines, ids = (x.movedim(dim, -1) for x in (src, index))
    flat = (x.reshape(math.prod(lines.shape[:-1]), src.size(dim)) for x in (lines, ids))
    results = zip(*[of_line(name, *line, size) for line in zip(*flat, strict=True)], strict=True)
    return [torch.stack(parts).view(*lines.shape[:-1], len(parts[0])).movedim(-1, dim) for parts in results]


def call(name, src, index, dim, size, library=ours, **options):
    return listed(getattr(library, f"scatter_{name}")(src, index, dim, dim_size=size, **options))


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]
