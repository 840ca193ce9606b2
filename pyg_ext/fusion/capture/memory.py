"""Watches the memory that expressions have borrowed, and copies it before it is written to."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, UntypedStorage

from pyg_ext import internals
from pyg_ext.fusion.capture.lazy import Function, as_matrix, tensors_in
from pyg_ext.fusion.expression import Value
from pyg_ext.fusion.index import Index, index_of
from pyg_ext.fusion.operands import Operand, input_of
from pyg_ext.fusion.routing import load_kernels

Entry = TypeVar("Entry")
_MAX_COPIED_AT_ONCE = 4096  # values; torch writes to small tensors unseen, as to a norm's running statistics
# These write, or hand out an address through which anybody may.
_WRITERS = {
    *("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ifloordiv__"),
    *("__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
    *("numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"),
}


class Watch:
    """It refers to nothing strongly but the indices, so it keeps no activation alive."""

    def __init__(self) -> None:
        self.inputs: dict[
            weakref.ref[UntypedStorage],
            dict[Hashable, tuple[weakref.ref[Tensor], weakref.ref[Value], weakref.ref[Operand]]],
        ] = {}
        self.indices: dict[weakref.ref[UntypedStorage], dict[Hashable, Index | None]] = {}

    def borrow(self, tensor: Tensor, axis: int | None, is_wide: bool = False) -> Value:
        """`tensor` as an input, with its rows along `axis`, or as one shared row."""
        storage, trains = tensor.untyped_storage(), tensor.requires_grad and torch.is_grad_enabled()
        known = self._of(self.inputs, storage)
        key = id(tensor), axis, trains, _version(tensor)
        # Memory that can't be resized is NumPy's or another process's too, and may change at any moment.
        is_private = storage.resizable()
        if key in known and is_private and known[key][0]() is tensor and (value := known[key][1]()) is not None:
            return value
        source = tensor if trains else tensor.detach()
        operand = Operand(source.reshape(1, -1) if axis is None else as_matrix(source, axis), True, is_wide)
        if operand.tensor.untyped_storage() is not storage:
            operand.borrowed = False
        elif tensor.numel() <= _MAX_COPIED_AT_ONCE or not (is_private or is_wide):
            operand.own()
        value = input_of(operand)
        if key in known and (earlier := known[key][2]()) is not None:
            known[key, id(earlier)] = known[key]  # backward still needs it
        known[key] = weakref.ref(tensor), weakref.ref(value), weakref.ref(operand)
        return value

    def index(self, ids: Tensor, num_rows: int) -> Index | None:
        storage = ids.untyped_storage()
        known = self._of(self.indices, storage) if storage.resizable() else {}
        key = ids.storage_offset(), ids.shape, ids.stride(), ids.dtype, num_rows, _version(ids)
        if key not in known:
            known[key] = index_of(ids, num_rows, load_kernels(ids.device.type))
        return known[key]

    def before(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Called before each operation that runs as stock."""
        if not (self.inputs or self.indices):
            return
        if _writes(function) or kwargs.get("inplace") or kwargs.get("max_norm") is not None:
            is_named = isinstance(function, internals.OPERATORS) or not args or "max_norm" in kwargs
            self.release((args, kwargs) if is_named else args[0])
        elif "out" in kwargs:
            self.release(kwargs["out"])

    def release(self, nested: object) -> None:
        with internals.without_overrides():
            for tensor in tensors_in(nested):
                tensor = internals.unwrapped_index(tensor)
                if tensor.layout == torch.strided and internals.has_memory(tensor):
                    storage = weakref.ref(tensor.untyped_storage())
                    self.indices.pop(storage, None)
                    for _, _, reference in self.inputs.pop(storage, {}).values():
                        if (operand := reference()) is not None:
                            operand.own()

    @staticmethod
    def _of(
        entries: dict[weakref.ref[UntypedStorage], dict[Hashable, Entry]], storage: UntypedStorage
    ) -> dict[Hashable, Entry]:
        return entries.setdefault(weakref.ref(storage, entries.pop), {})


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


@functools.lru_cache(maxsize=4096)
def _writes(function: Function) -> bool:
    name = getattr(function, "__name__", "")
    return (
        name in _WRITERS
        or (name.endswith("_") and not name.endswith("__"))
        or isinstance(function, internals.OPERATORS)
    )
