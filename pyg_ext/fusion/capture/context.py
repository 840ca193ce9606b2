"""The state of torch that deferred work must find again."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import torch

from pyg_ext import internals

Result = TypeVar("Result")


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

    def run(self, work: Callable[[], Result]) -> Result:
        now = Context.current()
        if now == self and not (internals.is_transformed() or internals.has_dispatch_mode()):
            with torch.set_grad_enabled(not self.is_inference):
                return work()
        with internals.only_hooks(self.hooks), torch.inference_mode(self.is_inference), ExitStack() as stack:
            if now.stream is not None and self.stream not in (None, now.stream):
                stack.callback(now.stream.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            return work()
