"""A tensor that is an expression until somebody needs its data."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, SupportsIndex

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils._pytree import tree_map_only

from pyg_ext import internals
from pyg_ext.fusion.evaluation import Tap, backward, prepare
from pyg_ext.fusion.expression import Value, walk
from pyg_ext.fusion.operands import Operand

Function = Callable[..., object]
_METADATA = {
    *(getattr(Tensor, name) for name in ("size", "dim", "ndimension", "numel", "nelement", "stride", "__len__")),
    *(getattr(Tensor, name) for name in ("is_floating_point", "is_complex", "is_contiguous", "element_size")),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad")),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested")),
    Tensor.get_device,
    torch.numel,
    torch.is_floating_point,
    torch.is_complex,
}


class Owner(Protocol):
    def materialize(self, tensors: Sequence["Lazy"], cause: Function | None = None) -> None: ...

    def compute(self, lazy: "Lazy") -> Tensor: ...

    def run_as_stock(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object: ...


@dataclass(eq=False)
class Pending:
    """What a lazy tensor's node in autograd knows. It holds the expression only once a gradient may come that way."""

    expression: Value | None = None
    like: Tensor | None = None
    axis: int = 0
    data: Tensor | None = None  # what native code has been given, which it may have written to
    tap: Tap | None = None


@dataclass(eq=False)
class Recording:
    """`axis` is the dimension of the edges or nodes. The others, in their order, are the columns of `value`."""

    owner: Owner
    value: Value
    axis: int
    pending: Pending = field(default_factory=Pending)
    views: list["weakref.ref[Lazy]"] = field(default_factory=list)
    # Of a view: the tensor that is no view, and how its data and its value give this one's.
    base: "Lazy | None" = None
    replay: Callable[[Tensor], Tensor] = torch.clone
    columns: tuple[int, ...] | None = None
    is_detached: bool = False


class Lazy(Tensor):
    recording: Recording
    becomes_plain = True  # which is all that the kernels need to know

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_metadata(func):
            with internals.without_subclasses():
                return func(*args, **kwargs)
        return next(lazy_tensors((args, kwargs))).recording.owner.run_as_stock(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        """Only native code gets here, such as TorchScript. Autograd has already tied its result to `_Defer`."""
        args, kwargs = tree_map_only(Lazy, lambda lazy: lazy.recording.owner.compute(lazy), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        materialize(self)
        return self.__reduce_ex__(protocol)


def is_metadata(function: Function) -> bool:
    return function in _METADATA


def tensors_in(nested: object) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, (tuple, list, dict)):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(item)


def lazy_tensors(nested: object) -> Iterator[Lazy]:
    return (tensor for tensor in tensors_in(nested) if type(tensor) is Lazy)  # type: ignore[misc]


def materialize(*nested: object, cause: Function | None = None) -> None:
    """Makes each lazy tensor among the arguments an ordinary one, in place."""
    for lazy in lazy_tensors(nested):
        lazy.recording.owner.materialize([lazy], cause)


def new_lazy(recording: Recording, like: Tensor, dtype: torch.dtype, device: torch.device) -> Lazy:
    """It has the sizes and strides of `like`."""
    make = lambda: internals.without_memory(Lazy, like, dtype, device)  # noqa: E731
    if recording.value.requires_grad:
        with torch.enable_grad():
            lazy = _Defer.apply(make, recording.pending, *[each.tensor for each in _trained(recording.value)])
    else:
        lazy = make()
    lazy.recording = recording
    return lazy


def _trained(value: Value) -> list[Operand]:
    inputs = (part.detail for part in walk([value]) if part.requires_grad and not part.args)
    return list(dict.fromkeys(operand for operand in inputs if isinstance(operand, Operand)))


def as_matrix(tensor: Tensor, axis: int) -> Tensor:
    return (tensor.movedim(axis, 0) if axis else tensor).reshape(tensor.size(axis), -1)


class Internal(torch.autograd.Function):
    """One of ours, which may be given a lazy tensor as it is."""


class _Defer(Internal):
    """Gives a lazy tensor a true place in autograd. Fused gradients pass it by."""

    @staticmethod
    def forward(ctx: FunctionCtx, make: Callable[[], Tensor], pending: Pending, *inputs: Tensor) -> Tensor:
        ctx.pending, ctx.count = pending, len(inputs)  # type: ignore[attr-defined]
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        pending: Pending = ctx.pending  # type: ignore[attr-defined]
        if grad is None:
            return (None,) * (2 + ctx.count)  # type: ignore[attr-defined]
        if pending.expression is None or pending.like is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True")
        with torch.enable_grad():
            call = prepare([pending.expression], pending.like, recomputes=True)
        saved = [call.operands[at].tensor for at in call.plan.saved_at]
        grads = backward(call.plan, call.bindings, saved, [as_matrix(grad, pending.axis)])
        found, trained = dict(zip(call.operands, grads, strict=True)), _trained(pending.expression)
        if not internals.keeps_graph():
            pending.expression = None
        return None, None, *[found[operand] for operand in trained]


class Attach(Internal):
    """Gives `data` the place in autograd that `tensor` has, whatever their shapes."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, data: Tensor, to_tensor: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.to_tensor = to_tensor  # type: ignore[attr-defined]
        ctx.set_materialize_grads(False)
        return data.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if grad is None else ctx.to_tensor(grad), None, None  # type: ignore[attr-defined]
