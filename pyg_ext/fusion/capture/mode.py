"""The mode that sees each of torch's functions while a captured call runs."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyg_ext import internals
from pyg_ext.fusion.capture import elementwise, indexing, linear, shapes  # noqa: F401 (they fill the table of rules)
from pyg_ext.fusion.capture.lazy import Function, Internal, Lazy, is_metadata, lazy_tensors, materialize
from pyg_ext.fusion.capture.rules import RULES, STARTERS
from pyg_ext.fusion.capture.tape import Context, Tape, Unfused
from pyg_ext.fusion.routing import may_capture

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class _Active(threading.local):
    tape: Tape | None = None


_active = _Active()


class _Mode(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs, tape = kwargs or {}, self.tape
        if torch.compiler.is_compiling() or is_metadata(func):
            return func(*args, **kwargs)
        has_lazy = Lazy in types
        if func in (RULES if has_lazy else STARTERS) and self._records(types, args if has_lazy else (), kwargs):
            try:
                with internals.without_subclasses():
                    return RULES[func](tape, func, *args, **kwargs)
            except (Unfused, TypeError):  # the second for arguments that no rule has, such as `out`
                pass
        if has_lazy:
            return tape.run_as_stock(func, args, kwargs)
        tape.watch.before(func, args, kwargs)
        return func(*args, **kwargs)

    def _records(self, types: Sequence[type], args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        tape = self.tape
        return (
            _active.tape is tape
            and all(kind in (Lazy, Tensor, torch.nn.Parameter) for kind in types)
            and all(tape.extends(lazy) for lazy in lazy_tensors((args, kwargs)))
            and Context.current() == tape.context
            and may_capture()
        )


def is_capturing() -> bool:
    return _active.tape is not None


def active_tape() -> Tape | None:
    """That of this thread's captured call, if what runs now may join it."""
    tape = _active.tape
    return tape if tape is not None and tape.context == Context.current() else None


@contextmanager
def capture(project: Linear) -> Iterator[Tape]:
    """Fuses what runs inside the block. Afterwards every tensor is an ordinary one.

    `project` stands in for `torch.nn.functional.linear`.
    """
    _guard_functions()
    outer, tape = _active.tape, Tape(project)
    try:
        _active.tape = tape
        with _Mode(tape):
            yield tape
            tape.finish()
    finally:
        _active.tape = outer


@contextmanager
def paused(*nested: object) -> Iterator[None]:
    """For our own operations, which write to none of their arguments, and which the mode would only slow down."""
    materialize(nested)
    outer, _active.tape = _active.tape, None
    try:
        with internals.without_top_mode(_Mode):
            yield
    finally:
        _active.tape = outer


def _guard_functions() -> None:
    """An autograd function is given its arguments unseen by any mode, and may return them or write to them."""
    base = internals.FunctionBase
    if "apply" in vars(base):
        return

    def apply(cls: type, *args: object, **kwargs: object) -> object:
        if _active.tape is not None and not issubclass(cls, Internal):
            materialize(args, kwargs, cause=cls)
        return super(base, cls).apply(*args, **kwargs)  # type: ignore[arg-type]

    base.apply = classmethod(apply)  # type: ignore[assignment]
