"""Gives a module a subclass of its own class, whose calls are captured.

Hooks or methods on the instance would not do: `DataParallel` copies those with the wrong `self`, and a hook that ends
the capture is not run after a Ctrl-C.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import SupportsIndex, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import MessagePassing

from pyg_ext.fusion.capture.mode import active_tape, capture
from pyg_ext.fusion.capture.tape import Log, Tape
from pyg_ext.fusion.routing import capture_obstacle
from pyg_ext.ops.projection import linear

Method = Callable[..., object]
_MAX_NESTING = 3  # of the containers that are searched for a large tensor
_MAX_ITEMS = 64  # of one list

_LOG = "_pyg_ext_log"


class _Latest:
    """The log of a module's latest call, and the tape that it was on. Copies and pickles leave it out."""

    def __init__(self) -> None:
        self.log: Log | None = None
        self.tape: Callable[[], Tape | None] = lambda: None


def is_captured(module: Module) -> bool:
    return "_uncaptured" in vars(type(module))


def latest_log(module: Module) -> Log | None:
    latest = vars(module).get(_LOG)
    return latest.log if isinstance(latest, _Latest) else None


@functools.cache
def captured_class(base: type[Module]) -> type[Module]:
    """It has the name of `base`. Besides a call, it captures the public methods of a user's model, such as `decode`."""

    def reduce(self: Module, protocol: SupportsIndex) -> tuple[object, ...]:
        maker, arguments, state, *rest = cast(tuple[Method, tuple[object, ...], object], base.__reduce_ex__(self, 2))
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != _LOG}
        return _rebuild, (base, maker, tuple(None if each is type(self) else each for each in arguments)), state, *rest

    namespace: dict[str, object] = {name: _captured(base, name) for name in ("__call__", *_public_methods(base))}
    namespace.update(_uncaptured=base, __reduce_ex__=reduce, __slots__=(), __doc__=base.__doc__)
    namespace.update(__module__=base.__module__, __qualname__=base.__qualname__)
    return type(base)(base.__name__, (base,), namespace)  # type: ignore[misc]


def _rebuild(base: type[Module], maker: Method, arguments: tuple[object, ...]) -> Module:
    module = cast(Module, maker(*(base if each is None else each for each in arguments)))
    module.__class__ = captured_class(base)
    return module


def _public_methods(base: type[Module]) -> Iterator[str]:
    if issubclass(base, MessagePassing):
        return
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        is_public = inspect.isfunction(method) and not name.startswith("_") and not hasattr(Module, name)
        if is_public and method.__module__ == base.__module__ and not inspect.isgeneratorfunction(method):
            yield name


def _captured(base: type[Module], name: str) -> Method:
    @functools.wraps(getattr(base, name))
    def call(self: Module, /, *args: object, **kwargs: object) -> object:
        method = getattr(base, name)  # looked up now, since torch.fx patches `__call__`
        if torch.compiler.is_compiling():
            return method(self, *args, **kwargs)
        if (tape := active_tape()) is not None:
            return _logged(tape, method, self, args, kwargs)
        longest = max(map(_longest, (args, kwargs, self._buffers, self._parameters, *_tensors_of(self))))
        if obstacle := capture_obstacle(longest):
            if name == "__call__":
                _latest(self).log = Log(skipped=obstacle)
            return method(self, *args, **kwargs)
        with capture(linear) as tape:
            return _logged(tape, method, self, args, kwargs, ends=True)

    return call


def _logged(
    tape: Tape, method: Method, module: Module, args: tuple[object, ...], kwargs: dict[str, object], ends: bool = False
) -> object:
    latest, outer = _latest(module), tape.log
    previous = latest.log  # its indices must live until this call has looked for them
    if previous is None or latest.tape() is not tape:
        latest.log, latest.tape = Log(), weakref.ref(tape)
    tape.log = cast(Log, latest.log)
    try:
        result = method(module, *args, **kwargs)
        if ends:
            tape.finish()
        return result
    finally:
        tape.log = outer


def _latest(module: Module) -> _Latest:
    latest = vars(module).get(_LOG)
    if not isinstance(latest, _Latest):
        latest = vars(module)[_LOG] = _Latest()
    return latest


def _tensors_of(module: Module) -> list[object]:
    return [value for value in vars(module).values() if isinstance(value, (Tensor, Data, HeteroData))]


def _longest(nested: object, depth: int = 0) -> int:
    """The most edges or nodes that `nested` can hold."""
    if isinstance(nested, Tensor):
        return 0 if nested.is_nested else max(nested.shape, default=0)
    if isinstance(nested, (Data, HeteroData)):
        nested = [value for store in nested.stores for value in store.values()]
    elif isinstance(nested, Mapping):
        nested = list(nested.values())
    if not isinstance(nested, (tuple, list)) or depth > _MAX_NESTING:
        return 0
    return max([_longest(item, depth + 1) for item in nested[:_MAX_ITEMS]], default=0)
