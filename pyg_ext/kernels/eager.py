"""Runs a `Program` in plain torch, for any device, derivative and transform. It builds tensors of edges × width."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_ext.kernels.program import REDUCERS, Axes, Operands, Place, Program
from pyg_ext.kernels.reference import noise

# Any other function is torch's of the same name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "where": lambda condition, chosen, otherwise: torch.where(condition != 0, chosen, otherwise),
    "softplus": lambda x: torch.logaddexp(x, x.new_zeros(())),
}


def run_program(program: Program, operands: Operands, like: Tensor) -> list[Tensor]:
    tensors, numbers, rows, columns, num_edges, lengths = operands
    dtype, device = like.dtype, like.device
    count = num_edges if rows is None else rows.num_entries
    places = {number: column[:count].long() for number, column in enumerate(columns)}
    places[Place.SHARED] = torch.zeros(count, dtype=torch.long, device=device)
    ids = None if rows is None else rows.edge
    places[Place.EDGE] = torch.arange(count, device=device) if ids is None else ids[:count].long()
    if rows is not None:
        places[Place.ROW] = torch.repeat_interleave(rows.ptr.diff(), output_size=count)

    values: list[Tensor] = []
    for op, axes, args, source, place, constant, (column, _) in program.steps:
        shape = (count, program.heads if axes & Axes.HEADS else 1, program.channels if axes & Axes.CHANNELS else 1)
        given = [values[arg] for arg in args]
        if op == "load":
            value = tensors[source].index_select(0, places[place]).reshape(shape)
        elif op == "column":
            value = tensors[source][:, column].index_select(0, places[place]).reshape(shape)
        elif op in ("constant", "number"):
            value = torch.full((), constant if op == "constant" else numbers[source], dtype=dtype, device=device)
        elif op == "noise":
            across = torch.arange(shape[1] * shape[2], device=device)
            value = noise(tensors[source].flatten(), places[Place.EDGE].unsqueeze(1), across).view(shape)
        elif op == "fold":
            value = given[0].sum_to_size(shape)
        else:
            value = given[0] if op == "broadcast" else (_FUNCTIONS.get(op) or getattr(torch, op))(*given)
        values.append(value.to(dtype).expand(shape))

    results = []
    for (step, place, reducer, empty), length in zip(program.outputs, lengths, strict=True):
        value, index = values[step].reshape(count, values[step].size(1) * values[step].size(2)), places[place]
        start = value.new_zeros(length, value.size(1))
        if empty is not None:
            fill = program.steps[empty]
            start = start + (fill.constant if fill.op == "constant" else numbers[fill.source])
        results.append(reduce_into(start, index, value, reducer or "sum"))
    return results


def reduce_into(start: Tensor, index: Tensor, value: Tensor, reducer: str) -> Tensor:
    """`start` is zeros for a sum. For any other reducer, it is what a row without edges gets."""
    if reducer == "sum":
        return start.index_add(0, index, value)
    wide = index[:, None].expand_as(value)
    return start.scatter_reduce(0, wide, value, REDUCERS[reducer].in_torch, include_self=False)
