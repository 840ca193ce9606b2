"""Keeps the fused kernels under `torch.compile`, as two opaque torch operators that serve every `Operation`.

They take the index tensor and look the graph up when they run, so a new graph needs no new program.
"""

import dataclasses
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from pyg_ext.fusion import routing
from pyg_ext.fusion.plan.saving import Signature, check_saved, signature_of
from pyg_ext.graph import Csr, Graph
from pyg_ext.kernels import shapes
from pyg_ext.kernels.interface import Kernels
from pyg_ext.ops.base.structures import Edges, Groups, Offsets, Padded, Structure

OPERATIONS: dict[str, Any] = {}
_STRUCTURES: dict[str, Any] = {kind.__name__: kind for kind in (Edges, Groups, Offsets, Padded)}
_NO_SIZE = -1  # stands for None in a list of sizes
_CALL = "str operation, float[] options, str structure, Tensor? index, SymInt[] sizes, Tensor?[] inputs"
_GRADIENTS = "bool[] needed, Tensor[] grads, Tensor[] saved, str saved_kinds, SymInt[] saved_sizes"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # they wait for the device, and keep tensors in the cache

torch.library.define("pyg_ext::forward", f"({_CALL}, bool[] needed) -> (Tensor[], Tensor[])", tags=_TAGS)
torch.library.define("pyg_ext::backward", f"({_CALL}, {_GRADIENTS}) -> Tensor[]", tags=_TAGS)


def run_compiled(
    operation: Any, structure: Structure | None, needed: list[bool], inputs: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    values = [getattr(operation, field.name) for field in dataclasses.fields(operation)]
    options = [guard_scalar(float(value.value if isinstance(value, Enum) else value)) for value in values]
    where: Any = "", None, []
    if structure is not None:
        sizes = [_NO_SIZE if size is None else size for size in structure.sizes]
        where = type(structure).__name__, structure.index, sizes
    return _run(type(operation).__name__, options, *where, list(inputs), needed)


def _rebuild(name: str, options: list[float], kind: str, index: Tensor | None, sizes: list[int]) -> tuple[Any, Any]:
    fields: Any = dataclasses.fields(OPERATIONS[name])
    operation = OPERATIONS[name](*(field.type(option) for field, option in zip(fields, options, strict=True)))
    if index is None:
        return operation, None
    return operation, _STRUCTURES[kind](index, *(None if size == _NO_SIZE else size for size in sizes))


def _named(operation: Any, needed: Sequence[bool], inputs: Sequence[Tensor | None]) -> tuple[list[str], Any]:
    return [name for name, flag in zip(operation.names, needed, strict=True) if flag], operation.inputs(*inputs)


def _graph(structure: Structure | None, kernels: Kernels) -> Graph | None:
    if structure is None:
        return None
    # Inductor rewrites its buffers without raising their versions. Given a new alias, the cache compares contents.
    structure.index = structure.index.data
    return structure.graph(kernels)


def _packed(outputs: Sequence[Tensor], saved: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
    """A list of results can't hold None, so an empty boolean tensor stands for it."""
    return list(outputs), [outputs[0].new_empty(0, dtype=torch.bool) if x is None else x for x in saved]


@torch.library.impl("pyg_ext::forward", ("cpu", "cuda"))
def _forward(*call: Any) -> tuple[list[Tensor], list[Tensor]]:
    (operation, structure), (inputs, needed) = _rebuild(*call[:5]), call[5:]
    kernels = routing.load_kernels(inputs[0].device.type)
    return _packed(*operation.forward(kernels, _graph(structure, kernels), *_named(operation, needed, inputs)))


@torch.library.register_fake("pyg_ext::forward")
def _forward_shapes(*call: Any) -> tuple[list[Tensor], list[Tensor]]:
    (operation, structure), (inputs, needed) = _rebuild(*call[:5]), call[5:]
    graph = None
    if structure is not None:
        rows = Csr(structure.index.new_empty(structure.num_rows + 1), structure.index, None, structure.num_edge_ids)
        sources = getattr(structure, "num_sources", 0)
        transposed = Csr(structure.index.new_empty(sources + 1), structure.index, None, structure.num_edge_ids)
        graph = Graph(rows, transposed, structure.num_edge_ids)
    return _packed(*operation.forward(shapes, graph, *_named(operation, needed, inputs)))


@torch.library.impl("pyg_ext::backward", ("cpu", "cuda"))
def _backward(*call: Any) -> list[Tensor]:
    inputs, needed, grads, saved, *signature = call[5:]
    check_saved([call[3], *inputs, *saved], Signature(*signature))
    operation, structure = _rebuild(*call[:5])
    kernels = routing.load_kernels(inputs[0].device.type)
    saved = [None if x.dtype == torch.bool else x for x in saved]
    names, inputs = _named(operation, needed, inputs)
    found = operation.backward(kernels, _graph(structure, kernels), names, grads, saved, inputs)
    results = [found[name].to(x.dtype).contiguous().view(x.shape) for name in names for x in [getattr(inputs, name)]]
    # Inductor relies on alignment, and on no two results sharing memory.
    addresses = [grad.data_ptr() for grad in (*grads, *results)]
    return [grad.clone() if grad.storage_offset() or addresses.count(grad.data_ptr()) > 1 else grad for grad in results]


@torch.library.register_fake("pyg_ext::backward")
def _backward_shapes(*call: Any) -> list[Tensor]:
    inputs, needed = call[5:7]
    return [x.new_empty(x.shape) for x, need in zip(inputs, needed, strict=True) if need]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = torch.ops.pyg_ext.forward(*call, inputs, ctx.needs_input_grad[1:])
        name, options, kind, index, sizes = call
        ctx.call, ctx.num_inputs = (name, options, kind, sizes), len(inputs)
        ctx.signature = signature_of([index, *inputs, *saved])
        ctx.save_for_backward(index, *inputs, *saved)  # backward looks the graph up again, so an edit must raise
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (index, *tensors), needed, (*names, sizes) = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.call
        inputs, saved = tensors[: ctx.num_inputs], tensors[ctx.num_inputs :]
        found = iter(torch.ops.pyg_ext.backward(*names, index, sizes, inputs, needed, grads, saved, *ctx.signature))
        return None, *[next(found) if need else None for need in needed]


@torch.compiler.allow_in_graph
def _run(*call: Any) -> tuple[Tensor, ...]:
    inputs, needed = call[5:]
    return _Differentiable.apply(call[:5], *inputs) if any(needed) else tuple(torch.ops.pyg_ext.forward(*call)[0])
