"""Starts workers and talks to them. A worker that fails takes nothing else with it."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module, util
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]


class Interpreter:
    """A Python environment with its imports paid for once."""

    def __init__(
        self,
        python: str,
        threads: int,
        variables: tuple[tuple[str, str], ...] = (),
        imports: tuple[str, ...] = (),
        start: tuple[str, ...] = ("-m", f"{__package__}.worker"),
    ) -> None:
        self.requests, theirs = socket.socketpair()
        environment = os.environ | {
            **dict(variables),
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # No pool of compilers that outlives a worker.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The usual check makes CUDA unusable after a fork.
        }
        with theirs:
            self.process = subprocess.Popen(
                [python, *start, str(theirs.fileno()), *imports],
                cwd=REPOSITORY,
                env=environment,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
            )

    def close(self) -> None:
        self.requests.close()
        self.process.wait()


def fork_workers(requests: socket.socket, imports: list[str], serve: Callable[[Connection], None]) -> None:
    """What an `Interpreter` runs: `serve`, in a new process for each `Worker`."""
    import torch

    if util.find_spec("torch_geometric") and not torch.version.cuda:  # Its import starts CUDA, which no fork survives.
        for name in ("torch_geometric", *imports):
            import_module(name)
    gc.freeze()  # Or else each worker's first collection copies every page that it shares.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sockets := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                serve(Connection(sockets[0]))
            finally:
                os._exit(0)
        os.close(sockets[0])


class Worker:
    """A process that answers requests. After a failure, every answer is None."""

    def __init__(self, interpreter: Interpreter, timeout: float) -> None:
        self.timeout = timeout
        self.failure: dict[str, str] = {}
        self.pid: int | None = None
        self.connection, theirs = Pipe()
        with theirs, contextlib.suppress(OSError):  # A dead interpreter shows as a missing answer.
            socket.send_fds(interpreter.requests, [b"."], [theirs.fileno()])
        self.pid = self._answer()

    def ask(self, request: str, *arguments: Any) -> Any:
        if self.failure:
            return None
        with contextlib.suppress(OSError):  # So does a dead worker.
            self.connection.send((request, arguments))
        return self._answer()

    def _answer(self) -> Any:
        status, answer = "failed", f"no answer in {self.timeout:g} s"
        try:
            if self.connection.poll(self.timeout):
                status, answer = self.connection.recv()
        except (EOFError, OSError):
            answer, self.pid = "its process died", None
        if status == "ok":
            return answer
        self.failure = {"status": status, "reason": answer}
        self.close()
        return None

    def close(self) -> None:
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.connection.poll(10)  # Its end closes once it has given its memory back.
        self.pid = None
        self.connection.close()
