"""Runs a script unchanged, and holds it after an optimiser step until the next request comes.

It needs only torch, so that the stock side never imports pyg_ext.
"""

import gc
import os
import random
import runpy
import socket
import sys
import time
from collections.abc import Callable
from importlib import util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.optim.optimizer import register_optimizer_step_post_hook

from experiments.benchmark.processes import fork_workers

from .program import Program

# Slow imports that many scripts share. Our kernels are not among them: they must load in the process that runs them.
_SHARED = ("torch._dynamo", "sklearn.metrics", "pandas", "numba")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class _Off(float):
    """A rate of dropout, set to zero. Copies of a module keep it."""

    rate: float


def _keep_all(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return input


class DropoutSwitch:
    """Turns dropout off, and later on again without a trace, so that it is timed as users run it."""

    def __init__(self) -> None:
        def assign(module: Module, name: str, value: object, original: Callable = Module.__setattr__) -> None:
            is_rate = "drop" in name or (name == "p" and "Dropout" in type(module).__name__)
            if is_rate and type(value) is float and 0 < value <= 1:
                value, rate = _Off(), value
                value.rate = rate
            original(module, name, value)

        # The functions keep their identity, by which both scripts and pyg_ext know them.
        self.codes = {function: function.__code__ for function in (getattr(functional, name) for name in _DROPOUTS)}
        for function in self.codes:
            function.__code__ = _keep_all.__code__
        self.patch = mock.patch.object(Module, "__setattr__", assign)
        self.patch.start()

    def turn_on(self) -> None:
        self.patch.stop()
        for function, code in self.codes.items():
            function.__code__ = code
        for state in (vars(each) for each in gc.get_objects() if issubclass(type(each), Module)):
            state.update({name: value.rate for name, value in state.items() if type(value) is _Off})


class Observer:
    """The first request is for `count` losses with dropout off, and each later one for the seconds of `count` steps."""

    def __init__(self, connection: Connection, count: int) -> None:
        def backward(loss: Tensor, *args: object, original: Callable = Tensor.backward, **kwargs: object) -> None:
            self.loss += float(loss.detach().sum())
            original(loss, *args, **kwargs)

        self.connection, self.count = connection, count
        self.found: list[float] = []
        self.steps, self.loss, self.start = 0, 0.0, 0.0
        self.dropout: DropoutSwitch | None = DropoutSwitch()
        self.backward = mock.patch.object(Tensor, "backward", backward)
        self.backward.start()
        register_optimizer_step_post_hook(self.after_step)

    def after_step(self, *_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.found.append(self.loss if self.dropout else time.perf_counter() - self.start)
        self.steps, self.loss = self.steps + 1, 0.0
        if len(self.found) == self.count:
            self.connection.send(("ok", self.found))
            try:
                _, (self.count,) = self.connection.recv()
            except EOFError:
                os._exit(0)
            self.found = []
            if self.dropout:
                self.dropout.turn_on()
                self.backward.stop()
                self.dropout = None
        if not self.dropout:  # the sides draw their masks in different ways, and must still shuffle alike
            _seed(self.steps)
        self.start = time.perf_counter()


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _refuse_network() -> None:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise OSError("the benchmark lets no script use the network; put its data in place first")

    def connect(self: socket.socket, address: str, original: Callable = socket.socket.connect) -> None:
        return original(self, address) if self.family == socket.AF_UNIX else refuse()  # workers share tensors so

    socket.getaddrinfo, socket.socket.connect = refuse, connect
    sys.modules["outdated"] = None  # or `import ogb` asks for its latest version


def _run(connection: Connection, folder: Path, program: Program, count: int, log: Path, dtype: str) -> None:
    for number, (path, mode) in enumerate([(os.devnull, "r"), (log, "a"), (log, "a")]):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    script = folder / program.script
    os.chdir(folder / program.cwd)
    os.environ.update(program.environment)
    sys.argv = [str(script), *program.arguments]
    sys.path[:1] = [str(script.parent), *filter(None, program.environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.path.append(str(Path(__file__).parents[3]))
    _refuse_network()
    _seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    observer = Observer(connection, count)
    runpy.run_path(str(script), run_name="__main__")
    raise RuntimeError(f"it ended after {observer.steps} optimiser steps")


def serve(connection: Connection) -> None:
    connection.send(("ok", os.getpid()))
    _, arguments = connection.recv()
    try:
        _run(connection, *arguments)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        connection.send(("failed", f"{type(error).__name__}: {error}".splitlines()[0]))


if __name__ == "__main__":
    shared = [name for name in _SHARED if util.find_spec(name.partition(".")[0])]
    fork_workers(socket.socket(fileno=int(sys.argv[1])), shared, serve)
