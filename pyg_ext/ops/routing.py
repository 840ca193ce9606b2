"""Which back end serves a call."""

import functools
import importlib
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_ext.kernels.interface import Kernels

Route = Literal["auto", "messages", "reference", "fused"]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class _Choice(threading.local):
    route: Route = "auto"


_choice = _Choice()


@contextmanager
def backend(name: Route) -> Iterator[None]:
    """Forces a route for the calls that this thread makes inside the block.

    - `"auto"`: the fused kernels wherever they give the right answer.
    - `"messages"`: layers call `propagate`, and no kernel of ours runs.
    - `"reference"`: the fused route's operations, in plain torch.
    - `"fused"`: the kernels, or an error that says why they can't serve the call.
    """
    if name not in get_args(Route):
        raise ValueError(f"Unknown backend {name!r}; choose one of {', '.join(get_args(Route))}")
    previous, _choice.route = _choice.route, name
    try:
        yield
    finally:
        _choice.route = previous


def current_route() -> Route:
    return _choice.route


def give_way(obstacle: str) -> None:
    """Lets a call leave the fused route, unless the user has forced that route."""
    if _choice.route == "fused":
        raise RuntimeError(f"backend('fused') can't serve this call: {obstacle}")


def kernels_for(data: Tensor) -> Kernels | None:
    """The fused back end for a call on `data`, or None if it takes plain torch."""
    if _choice.route in ("messages", "reference"):
        return None
    if obstacle := kernel_obstacle(data):
        give_way(obstacle)
        return None
    return load_kernels(data.device.type)


def kernel_obstacle(data: Tensor) -> str | None:
    """Why no kernel can run on `data` just now, if so."""
    if torch.compiler.is_compiling():
        return "the call is being compiled or exported"
    if torch.jit.is_tracing():
        return "torch.jit.trace would bake this graph into the model"
    if is_transformed():
        return "torch.func transforms and forward-mode derivatives need plain torch"
    if type(data) not in _PLAIN_TYPES:
        return f"the kernels take plain tensors, not a {type(data).__name__}"
    if data.dtype not in _FLOATS:
        return f"the kernels take floating-point tensors, not {data.dtype}"
    if not data.is_cpu and not (data.is_cuda and _has_triton()):
        return f"the kernels need a CPU, or CUDA with Triton, and the data is on {data.device}"
    return None


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def load_kernels(device_type: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"pyg_ext.kernels.{device_type}"))


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
