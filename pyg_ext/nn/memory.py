"""How much memory a full-batch training step needs, and how much is left."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_CONTROL_GROUP = Path("/sys/fs/cgroup")  # a container's own, in version 2
_COPIES_IN_LOSS = 4  # the logits, their log-softmax, and the gradients of both
_STATISTICS_PER_HEAD = 4  # two node scores, and the softmax's shift and sum
_SCRATCH_PER_HEAD = 8


class LayerShape(NamedTuple):
    inputs: int
    outputs: int
    heads: int = 0  # 0 without attention
    values: int = 0  # the width of all heads together
    drops_values: bool = False


def graph_bytes(num_nodes: int, num_edges: int) -> int:
    """The cached structure: both directions, with self loops."""
    entries = num_edges + num_nodes
    return 2 * (8 * num_nodes + entries * (8 if entries < 2**31 else 12))


def peak_floats_per_node(
    layers: Sequence[LayerShape],
    *,
    drops_input: bool,
    residual: bool,
    kept_between: int,
    shares_output: bool,
    recompute: bool,
) -> int:
    """The most that is alive at once, beyond the input, in a step with a loss over all nodes.

    Args:
        layers: In order.
        drops_input: Whether the first layer gets a copy of the input.
        residual: Whether each layer has a residual projection.
        kept_between: How many tensors backward needs between two layers, the second one's input among them.
        shares_output: Whether one of those serves as an attention layer's copy of its output.
        recompute: Whether hidden attention layers keep only their input, and run again in backward.
    """
    kept = layers[0].inputs * drops_input
    peak = 0
    for depth, layer in enumerate(layers):
        is_last = depth == len(layers) - 1
        saved, working = _needs(layer, layer.inputs if depth else 0, residual)
        peak = max(peak, kept + working)
        if is_last or not layer.heads:
            kept += saved
        elif not recompute:
            kept += saved - layer.outputs * shares_output
        kept += layer.outputs * (_COPIES_IN_LOSS if is_last else kept_between)
    return max(peak, kept)


def _needs(layer: LayerShape, input_gradient: int, residual: bool) -> tuple[int, int]:
    """What a layer saves for backward, and the most that it holds at once, in either direction."""
    inputs, outputs, heads, values, drops_values = layer
    waiting = input_gradient * residual  # the residual's part of the gradient comes first
    if heads:
        saved = values * (2 + drops_values) + _STATISTICS_PER_HEAD * heads
        backward = max(saved + 2 * values + _SCRATCH_PER_HEAD * heads, values + input_gradient)
    elif inputs < outputs:  # it sums first, and projects the sums
        saved = inputs
        backward = saved + outputs + input_gradient
    else:
        saved = 0
        backward = outputs + max(outputs, input_gradient)
    return saved, max(backward + waiting, saved + 3 * outputs * residual)


def available_bytes(device: torch.device) -> int:
    """What this process can still allocate on `device`, under the machine's, its container's and its own limits."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(min([psutil.virtual_memory().available, *_room_under_limits()]), 0)


def _room_under_limits() -> Iterator[int]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - taken
    file = _CONTROL_GROUP / "memory.max"
    if file.exists() and (most := file.read_text().strip()) != "max":
        held = dict(line.split() for line in (_CONTROL_GROUP / "memory.stat").read_text().splitlines())
        yield int(most) - int(held["anon"]) - int(held["shmem"])  # cached files give way
