"""Which back end serves a call."""

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_ext.kernels.interface import Kernels
from pyg_ext.ops import admission

Route = Literal["auto", "messages", "reference", "fused"]
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_verdicts: dict[tuple[torch.device, torch.dtype], str | None] = {}
_warned: set[str] = set()


class _Choice(threading.local):
    def __init__(self) -> None:
        self.route: Route = "auto"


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


def is_fused(data: Tensor) -> bool:
    """Whether a call on `data` takes the kernels, rather than plain torch."""
    if _choice.route in ("messages", "reference"):
        return False
    if obstacle := kernel_obstacle(data):
        give_way(obstacle)
    return not obstacle


def kernels_for(data: Tensor) -> Kernels | None:
    """The fused back end, if a call on `data` takes it and runs now. A compiled call runs later."""
    if torch.compiler.is_compiling() or not is_fused(data):
        return None
    return load_kernels("cpu" if data.is_cpu else "cuda")


def kernel_obstacle(data: Tensor) -> str | None:
    """Why no kernel can run on `data` just now, if so."""
    if is_exporting():
        return "an exported program must run without this package"
    if torch.jit.is_tracing():
        return "torch.jit.trace would bake this graph into the model"
    if is_transformed():
        return "torch.func transforms and forward-mode derivatives need plain torch"
    if type(data) not in PLAIN_TYPES:
        return f"the kernels take plain tensors, not a {type(data).__name__}"
    if data.dtype not in _FLOATS:
        return f"the kernels take floating-point tensors, not {data.dtype}"
    return reason_for_stock(data)


def reason_for_stock(data: Tensor) -> str | None:
    """Why `data` has no kernels, in the cases where a layer then takes PyG's own route."""
    if _choice.route in ("messages", "reference"):
        return None  # nobody asks for kernels, so nothing is tested and nobody is warned
    if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():
        # Selective checkpointing replays torch's operations, our allocations too, and would miss what fills them.
        return "a dispatch mode, such as selective checkpointing, must see every operation"
    return device_obstacle(data.device, data.dtype if data.dtype in _FLOATS else torch.float32)


@torch.compiler.assume_constant_result
def device_obstacle(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why the kernels can't serve `dtype` on `device`, if so. Under `auto`, each reason is also a warning, once."""
    key = device, dtype
    if key not in _verdicts:
        _verdicts[key] = admission.inspect_device(device, dtype)
    obstacle = _verdicts[key]
    if obstacle and obstacle not in _warned and _choice.route == "auto" and device.type != "meta":
        _warned.add(obstacle)
        warnings.warn(f"pyg_ext runs PyG's own code, at its speed and memory: {obstacle}", stacklevel=2)
    return obstacle


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def load_kernels(device_type: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"pyg_ext.kernels.{device_type}"))
