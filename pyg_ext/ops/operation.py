"""Joins a kernel, its backward and its plain-torch twin into one differentiable operation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_ext.fusion.capture.mode import is_capturing, paused
from pyg_ext.fusion.routing import PLAIN_TYPES, is_fused, is_transformed, kernels_for
from pyg_ext.fusion.saving import check_saved, signature_of
from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels.interface import Kernels
from pyg_ext.ops.compiling import OPERATIONS, run_compiled
from pyg_ext.ops.structures import Structure

Tensors = Sequence[Tensor | None]


class Operation(ABC):
    """Subclasses are dataclasses of plain options. Tensors are passed to `__call__`, the main one first.

    An operation without a structure gets None for `edges` and `graph`.
    """

    def __init_subclass__(cls) -> None:
        OPERATIONS[cls.__name__] = cls

    @abstractmethod
    def reference(self, edges: EdgeList, *inputs: Any) -> tuple[Tensor, ...]:
        """The outputs, in plain torch."""

    @abstractmethod
    def forward(
        self, kernels: Kernels, graph: Graph, for_backward: bool, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], Tensors]:
        """The outputs, and what backward needs besides the inputs. An output that users see is never both."""

    @abstractmethod
    def backward(
        self, kernels: Kernels, graph: Graph, needed: Sequence[bool], grads: Any, saved: Any, *inputs: Any
    ) -> Tensors:
        """A gradient for each input that is `needed`. With several outputs, some of `grads` may be None."""

    def unread(self, needed: Sequence[bool], *inputs: Any) -> tuple[int, ...]:
        """Positions of the inputs whose values no needed derivative depends on. They are not kept alive."""
        return ()

    def __call__(self, structure: Structure | None, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        """The outputs have the dtype of the first input."""
        if not torch.compiler.is_compiling() and is_capturing():
            with paused(inputs):
                return self(structure, *inputs)
        main = inputs[0]
        assert main is not None
        if structure is not None:
            structure.check_device(main)
        dtype, deciding = main.dtype, _deciding_input(main, inputs)
        kernels = kernels_for(deciding)
        is_static = structure is None or structure.has_static_rows
        compiled = torch.compiler.is_compiling() and is_fused(deciding) and is_static
        if kernels is None and not compiled:
            edges: Any = structure and structure.listed()
            return self.narrowed(self.reference(edges, *_widened(inputs)), dtype)

        if main.is_cpu:
            inputs = _widened(inputs)
        for_backward = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        if kernels is None:
            return self.narrowed(run_compiled(self, structure, for_backward, inputs), dtype)
        inputs = spelled_out(inputs)
        graph: Any = structure and structure.graph(kernels)
        if for_backward:
            return self.narrowed(_Fused.apply(self, kernels, graph, *inputs), dtype)
        return self.narrowed(self.forward(kernels, graph, False, *inputs)[0], dtype)

    def narrowed(self, outputs: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
        return tuple([x if x.dtype == dtype else x.to(dtype) for x in outputs])


def _deciding_input(main: Tensor, inputs: Tensors) -> Tensor:
    """The kernels read raw memory, so one tensor subclass among the inputs decides the route for all."""
    device, deciding = main.device, main
    for x in inputs:
        if x is not None:
            if x.device != device:
                raise ValueError(f"Got tensors on {device} and on {x.device}; move them all to one device with .to()")
            if type(x) not in PLAIN_TYPES:
                deciding = x
    return deciding


def _widened(inputs: Tensors) -> tuple[Tensor | None, ...]:
    """Brings floating inputs to the dtype that sums are made in."""
    main: Any = inputs[0]
    dtype = torch.float64 if main.dtype == torch.float64 else torch.float32
    return tuple([x if x is None or x.dtype == dtype or not x.is_floating_point() else x.to(dtype) for x in inputs])


def spelled_out(tensors: Tensors) -> tuple[Any, ...]:
    """The kernels read raw memory. But the gradient of `sgn` has none, and `conj().imag` leaves out its minus sign."""
    return tuple([x.clone() if x is not None and (x._is_zerotensor() or x.is_neg()) else x for x in tensors])


def suits_kernels(tensors: Tensors) -> bool:
    """Whether a kernel can serve a backward pass that reads `tensors`. It can be neither differentiated nor batched."""
    if torch.is_grad_enabled() or is_transformed():
        return False
    return all(x is None or (type(x) in PLAIN_TYPES and torch._C._has_storage(x)) for x in tensors)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, kernels: Kernels, graph: Graph, *inputs: Any) -> tuple[Tensor, ...]:
        outputs, saved = operation.forward(kernels, graph, True, *inputs)
        unread = operation.unread(ctx.needs_input_grad[3:], *inputs)
        ctx.call = operation, kernels, graph, len(inputs)
        ctx.blanks = {at: (inputs[at].shape, inputs[at].dtype) for at in unread if inputs[at] is not None}
        ctx.set_materialize_grads(False)
        kept = *[None if at in unread else x for at, x in enumerate(inputs)], *saved
        ctx.signature = signature_of(kept)
        ctx.save_for_backward(*kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        operation, kernels, graph, num_inputs = ctx.call
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.call  # as torch frees the saved tensors, or each loss that a user keeps would keep its graph
        check_saved(tensors, ctx.signature)
        tensors = spelled_out(tensors)
        inputs, saved = list(tensors[:num_inputs]), tensors[num_inputs:]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (3 + num_inputs)
        grads = tuple([grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads])
        if not suits_kernels((*grads, *tensors)):
            for at, (shape, dtype) in ctx.blanks.items():
                inputs[at] = torch.zeros(shape, dtype=dtype, device=given[0].device, requires_grad=needed[at])
            return None, None, None, *_reference_backward(operation, graph, needed, grads, inputs)
        return None, None, None, *operation.backward(kernels, graph, needed, spelled_out(grads), saved, *inputs)


def _reference_backward(
    operation: Operation, graph: Graph | None, needed: Sequence[bool], grads: Tensors, inputs: Tensors
) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, so that inputs that are one tensor, or come from one another, each get only their own part.
        inputs = [x if x is None else x.view_as(x) for x in inputs]
        edges: Any = graph and graph.listed()
        outputs = operation.reference(edges, *_widened(inputs))
    used = [(out, grad.to(out.dtype)) for out, grad in zip(outputs, grads, strict=True) if grad is not None]
    used = [(out, grad) for out, grad in used if out.requires_grad]
    if not used:
        return [None] * len(inputs)
    wanted: Any = [x for x, need in zip(inputs, needed, strict=True) if need]
    ends, seeds = zip(*used, strict=True)
    found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]
