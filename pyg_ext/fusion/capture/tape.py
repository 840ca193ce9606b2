"""The lazy tensors of one captured call, and how they become ordinary."""

import contextlib
import functools
import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext import internals
from pyg_ext.fusion.capture.lazy import Attach, Function, Lazy, Recording, lazy_tensors, new_lazy
from pyg_ext.fusion.capture.memory import Watch
from pyg_ext.fusion.evaluation import Tap, prepare
from pyg_ext.fusion.expression import Value, constant_of, detach, walk
from pyg_ext.fusion.index import Index
from pyg_ext.fusion.operands import Operand, copy_of
from pyg_ext.fusion.rewrites import WIDE, is_wide, select
from pyg_ext.fusion.routing import expression_obstacle, give_way

# A stop is blamed on the first line outside these.
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(internals.__file__) + os.sep,
    contextlib.__file__,
)
_RECENT_INDICES = 16


class Unfused(Exception):
    """A rule does not understand its arguments, so the operation runs as stock."""


@dataclass
class Log:
    """What happened in one layer. Both are ordered sets."""

    fused: dict[str, None] = field(default_factory=dict)
    stops: dict[str, None] = field(default_factory=dict)
    skipped: str | None = None  # why the call was not captured
    # The next call finds these again, even if it makes their tensors anew.
    indices: deque[Index] = field(default_factory=lambda: deque(maxlen=_RECENT_INDICES))


class Context(NamedTuple):
    """Work is only deferred within one of these. A checkpoint must save the same tensors when it runs again."""

    hooks: internals.Hooks | None
    is_outside_function: bool
    is_inference: bool
    stream: torch.cuda.Stream | None

    @classmethod
    def current(cls) -> "Context":
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        return cls(
            internals.saved_tensors_hooks(),
            internals.is_forward_grad_enabled(),
            torch.is_inference_mode_enabled(),
            stream,
        )


class Tape:
    def __init__(self, linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> None:
        self.linear = linear
        self.context, self.watch, self.log = Context.current(), Watch(), Log()
        self.edge_counts: set[int] = set()  # of the gathers so far
        self._holders: dict[Value, weakref.ref[Lazy]] = {}  # in order of age; views have none
        self._results: weakref.WeakKeyDictionary[Value, Value] = weakref.WeakKeyDictionary()

    def extends(self, lazy: Lazy) -> bool:
        """Whether the expression of `lazy` is this tape's, and still says what the tensor holds."""
        root = lazy if lazy.recording.base is None else lazy.recording.base
        return root.recording.owner is self and root.recording.pending.data is None

    def check(self, value: Value, device: torch.device) -> None:
        """Raises `Unfused` unless the kernels of `device` may compute `value`."""
        if obstacle := expression_obstacle(value, device):
            if is_wide(value) or (value.width >= WIDE and any(part.op in ("max", "min") for part in walk([value]))):
                self.log.stops[f"the operation at {_users_line()} is more than a weighted sum, and {obstacle}"] = None
            raise Unfused

    def wrap(self, value: Value, shape: Sequence[int], axis: int, dtype: torch.dtype, device: torch.device) -> Lazy:
        """A new contiguous tensor. Its value is one that no other tensor has."""
        self.check(value, device)
        value = value if torch.is_grad_enabled() else detach(value)
        is_join = value.op == "join" and value.length == shape[axis]  # rules look for those at the top
        value = Value(value.op if is_join else "copy", value.args if is_join else (value,), shape[axis], value.width)
        lazy = new_lazy(Recording(self, value, axis), twin_of(tuple(shape)), dtype, device)
        self._hold(lazy)
        return lazy

    def rebind(self, tensor: Tensor, new: Lazy) -> None:
        """After an operation in place: `tensor` becomes `new`, and its views follow."""
        views = live_views(tensor) if isinstance(tensor, Lazy) else []
        if isinstance(tensor, Lazy):
            self._release(tensor)
        self._release(new)
        internals.swap_contents(tensor, new)
        lazy = cast(Lazy, tensor)
        lazy.recording = new.__dict__.pop("recording")
        self._hold(lazy)
        for view in views:
            old = view.recording
            fresh = self.view(lazy, view, old.axis, old.columns, old.replay, old.is_detached)
            internals.swap_contents(view, fresh)
            view.recording = fresh.recording
        lazy.recording.views = [weakref.ref(view) for view in views]

    def view(
        self, base: Lazy, like: Tensor, axis: int, columns: tuple[int, ...] | None, replay: Function, is_detached: bool
    ) -> Lazy:
        value = base.recording.value if columns is None else select(base.recording.value, columns)
        recording = Recording(
            self, detach(value) if is_detached else value, axis, base=base, columns=columns, is_detached=is_detached
        )
        recording.replay = replay  # type: ignore[assignment]
        view = new_lazy(recording, like, base.dtype, base.device)
        base.recording.views.append(weakref.ref(view))
        return view

    def run_as_stock(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        for lazy in lazy_tensors((args, kwargs)):
            lazy.recording.owner.materialize([lazy], function)
        self.watch.before(function, args, kwargs)
        return function(*args, **kwargs)

    def finish(self) -> None:
        """Whatever the user can still reach becomes ordinary."""
        while self._holders:
            self.materialize([cast(Lazy, next(iter(self._holders.values()))())])

    def materialize(self, tensors: Sequence[Lazy], cause: Function | None = None) -> None:
        """`cause` is the operation that needs the data. Without one, the user keeps it."""
        with self._as_recorded():
            for lazy in tensors:
                if type(lazy) is Lazy:
                    root = lazy if lazy.recording.base is None else lazy.recording.base
                    self._report(root.recording.value, cause)
                    self._materialize(root)

    def evaluate(self, values: Sequence[Value], like: Tensor) -> Sequence[Tensor]:
        """The matrices of `values`. Tensors that the user can reach stay on the path of their gradients."""
        with self._as_recorded():
            for earlier in self._held_under(values):
                if type(earlier) is Lazy and not _stays_lazy(earlier):
                    self._materialize(earlier)
            wide = [lazy for lazy in self._held_under(values) if lazy.recording.value.requires_grad]
            taps = {lazy.recording.value: self._tap(lazy) for lazy in wide}
            return prepare(values, like, self._results, taps)()

    def compute(self, lazy: Lazy) -> Tensor:
        """The data of a tensor that must stay lazy, because native code holds it."""
        recording = lazy.recording
        with self._as_recorded():
            self._keep_expression(lazy)
            with torch.no_grad():
                if recording.base is not None:
                    return recording.replay(self.compute(recording.base))
                if recording.pending.data is None:
                    (matrix,) = prepare([recording.value], _like(lazy), self._results)()
                    recording.pending.data = _shaped(matrix, lazy)
                return recording.pending.data

    def _materialize(self, root: Lazy) -> None:
        recording = root.recording
        pending, filling = recording.pending, constant_of(recording.value)
        if pending.data is not None or pending.tap is not None:  # gradients are on their way to its node already
            data = self.compute(root)
            if pending.tap is not None:
                pending.tap.is_kept = True
            self._settle(root, Attach.apply(root, data, _unchanged) if root.requires_grad else data.detach())
        elif filling is not None:
            self._settle(root, torch.full(root.shape, filling, dtype=root.dtype, device=root.device))
        else:
            for earlier in self._held_under([recording.value]):
                if type(earlier) is Lazy and type(root) is Lazy and not _stays_lazy(earlier):
                    self._materialize(earlier)
            if type(root) is Lazy:
                group = [root, *self._siblings(root)]
                like = max(map(_like, group), key=Tensor.element_size)
                for lazy, matrix in zip(
                    group, self.evaluate([each.recording.value for each in group], like), strict=True
                ):
                    self._settle(lazy, _shaped(matrix, lazy))

    def _siblings(self, root: Lazy) -> list[Lazy]:
        """Other reductions of the same gathers, which can share its passes."""
        value = root.recording.value
        gathers = {part for part in walk([value], self._results) if part.op == "gather" and part not in self._results}
        found = []
        for other in [] if value.per_edge or not gathers else list(self._holders):
            lazy = self._holders[other]() if other in self._holders else None
            if lazy is not None and other is not value and not other.per_edge and lazy.recording.pending.data is None:
                is_free = all(map(_stays_lazy, self._held_under([other])))
                if is_free and not gathers.isdisjoint(walk([other], self._results)):
                    found.append(lazy)
        return found

    def _held_under(self, values: Sequence[Value]) -> list[Lazy]:
        parts = walk(values, self._results)
        held = (self._holders[part]() for part in parts if part in self._holders and part not in values)
        return [lazy for lazy in held if lazy is not None]

    def _tap(self, lazy: Lazy) -> Tap:
        pending, value, shape, axis = lazy.recording.pending, lazy.recording.value, lazy.shape, lazy.recording.axis
        if pending.tap is None:
            blank = _like(lazy).new_zeros(()).expand(value.length, value.width)
            pending.tap = Tap(Attach.apply(lazy, blank, functools.partial(_from_matrix, shape=shape, axis=axis)))
        return pending.tap

    def _keep_expression(self, lazy: Lazy) -> None:
        recording = lazy.recording
        if recording.value.requires_grad and recording.pending.expression is None:
            recording.pending.expression, recording.pending.like = recording.value, _like(lazy)
            recording.pending.axis = recording.axis
            for part in walk([recording.value]):
                if isinstance(part.detail, Operand) and not part.detail.is_wide:
                    part.detail.own()

    def _settle(self, root: Lazy, real: Tensor) -> None:
        recording, views = root.recording, live_views(root)
        self._release(root)
        _become(root, real)
        for view in views:
            _become(view, view.recording.replay(root))
        if any(recording.value in walk([other], self._results) for other in list(self._holders)):
            data = root if root.is_floating_point() else root.float()
            self._results[recording.value] = self.watch.borrow(data, recording.axis, is_wide(recording.value))

    def _hold(self, lazy: Lazy) -> None:
        value = lazy.recording.value
        self._holders[value] = weakref.ref(lazy, functools.partial(self._holders.pop, value))

    def _release(self, lazy: Lazy) -> None:
        self._holders.pop(lazy.recording.value, None)

    def _report(self, value: Value, cause: Function | None) -> None:
        if cause is not None and is_wide(value):
            name = getattr(cause, "__qualname__" if isinstance(cause, type) else "__name__", type(cause).__name__)
            stop = f"'{name}' at {_users_line()} needs a tensor of edges × {value.width}"
            self.log.stops[stop] = None
            give_way(stop)
        elif value.per_edge:
            self.log.fused[f"edges × {value.width} that are kept"] = None

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        context, now = self.context, Context.current()
        with ExitStack() as stack:
            stack.enter_context(internals.without_overrides())
            if now != context or internals.is_transformed() or internals.has_dispatch_mode():
                stack.enter_context(internals.only_hooks(context.hooks))
                stack.enter_context(torch.inference_mode(context.is_inference))
                if now.stream is not None and context.stream not in (None, now.stream):
                    stack.callback(now.stream.wait_stream, context.stream)
                    stack.enter_context(torch.cuda.stream(context.stream))
            stack.enter_context(torch.set_grad_enabled(not context.is_inference))
            yield


def live_views(lazy: Lazy) -> list[Lazy]:
    return [view for reference in lazy.recording.views if (view := reference()) is not None]


@functools.lru_cache(maxsize=256)
def twin_of(shape: tuple[int, ...]) -> Tensor:
    """A contiguous tensor without data."""
    with torch.inference_mode(False):
        return torch.empty(shape, device="meta")


def _stays_lazy(lazy: Lazy) -> bool:
    return is_wide(lazy.recording.value) or constant_of(lazy.recording.value) is not None


def _become(lazy: Lazy, real: Tensor) -> None:
    del lazy.recording
    internals.swap_contents(lazy, real)


def _like(lazy: Lazy) -> Tensor:
    return torch.empty(0, dtype=lazy.dtype if lazy.is_floating_point() else torch.float32, device=lazy.device)


def _unchanged(grad: Tensor) -> Tensor:
    return grad


def _from_matrix(matrix: Tensor, shape: torch.Size, axis: int) -> Tensor:
    return matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)


def _shaped(matrix: Tensor, lazy: Lazy) -> Tensor:
    """A new tensor, which is no view."""
    axis = lazy.recording.axis
    if matrix.dtype == lazy.dtype and math.prod(lazy.shape[:axis]) == 1:
        return internals.untracked_view(matrix, lazy.shape)
    shaped = _from_matrix(matrix, lazy.shape, axis)
    return copy_of(shaped, lazy.dtype)


def _users_line() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
