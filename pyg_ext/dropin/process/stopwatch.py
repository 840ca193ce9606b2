"""Times each layer's calls for `pyg-ext run --report`, and prints the table as the process ends."""

import atexit
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from pyg_ext.dropin.process.patches import Patches
from pyg_ext.dropin.process.table import Row, table


@dataclass
class _Call:
    module: Module
    listed: float = 0  # the seconds within it that have rows of their own


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []


class Stopwatch:
    """It imports PyG only once there is a module to watch."""

    def __init__(self, patches: Patches, is_script: bool) -> None:
        self.patches, self.is_script, self.pid = patches, is_script, os.getpid()
        self.names: dict[int, str] = {}
        self.rows: dict[tuple[str, str], Row] = {}  # by name and class, so the models of repeated runs add up
        self.timed: set[type] = set()
        self.calls = _Calls()
        atexit.register(self.print)

    def watch(self, model: Module) -> None:
        while isinstance(model, (DataParallel, DistributedDataParallel)):
            model = model.module
        for name, module in model.named_modules(prefix=type(model).__name__):
            self._watch(module, name)

    def _watch(self, module: Module, name: str) -> None:
        from pyg_ext.dropin.captured import Captured
        from pyg_ext.nn.layer import Layer

        if not isinstance(module, (Captured, Layer)):
            return
        self.names[id(module)], kind = name, type(module)
        if kind not in self.timed:
            self.timed.add(kind)
            own = vars(kind) if isinstance(module, Captured) else {}
            public = [name for name, value in own.items() if inspect.isfunction(value) and not name.startswith("_")]
            for method in ("__call__", *public):
                self.patches.set(kind, method, self._timed(kind, method))

    def forget(self, key: int) -> None:
        self.names.pop(key, None)

    def print(self) -> None:
        is_speaker = os.getpid() == self.pid and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
        if is_speaker and (self.rows or self.is_script):
            print(f"\n{table(list(self.rows.values()))}", file=sys.stderr)

    def _timed(self, kind: type[Module], name: str) -> Callable[..., object]:
        own = vars(kind).get(name)

        @functools.wraps(getattr(kind, name))
        def call(module: Module, /, *args: object, **kwargs: object) -> object:
            method = own or getattr(Module, name)  # looked up now, since torch.fx patches `__call__`
            if torch.compiler.is_compiling() or id(module) not in self.names:
                return method(module, *args, **kwargs)
            return self._time(module, functools.partial(method, module, *args, **kwargs))

        return call

    def _time(self, module: Module, run: Callable[[], object]) -> object:
        from torch_geometric.nn import MessagePassing

        from pyg_ext import internals
        from pyg_ext.dropin.report import outcome_of
        from pyg_ext.fusion.capture.lazy import lazy_tensors, materialize

        stack = self.calls.stack
        if (stack and stack[-1].module is module) or internals.is_dynamo_watching():
            return run()
        stack.append(call := _Call(module))
        try:
            start = _now()
            result = run()
            if isinstance(module, MessagePassing):  # or its last sum would be charged to whoever reads it
                materialize([lazy for lazy in lazy_tensors(result) if not lazy.recording.value.per_edge])
            seconds = _now() - start
        finally:
            stack.pop()
        outcome = outcome_of(module, self.names.get(id(module), ""))
        has_row = outcome is not None or (not stack and call.listed > 0)
        if has_row:
            key = self.names.get(id(module), ""), type(module).__name__
            self.rows.setdefault(key, Row(*key)).add(seconds - call.listed, outcome)
        if stack:
            stack[-1].listed += seconds if has_row else call.listed
        return result


def _now() -> float:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return time.perf_counter()
