"""Allocates the kernels' results. Faulting in new pages costs more than most kernels do."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from pyg_ext.graph import Csr

MAX_SPARE_BYTES = 256 << 20
_MIN_BLOCK_BYTES = 1 << 20  # malloc keeps smaller ones well enough
_ALIGNMENT = 64
_CPU = torch.device("cpu")

# Blocks whose tensors have died, the latest last. Any thread may add one at any moment, so each step is atomic.
spare: dict[int, np.ndarray] = {}


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """`torch.empty`. A large tensor can't be resized: it has a dead one's block, or NumPy's huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_BLOCK_BYTES:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    block = _take(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    lent = block[start : start + size].view(str(dtype).removeprefix("torch.")).reshape(shape)
    if block.nbytes <= MAX_SPARE_BYTES:
        weakref.finalize(lent, _give_back, block).atexit = False
    return torch.from_numpy(lent)


def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return empty(dtype, *shape).zero_()


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else empty(tensor.dtype, *tensor.shape).copy_(tensor.detach())


def per_edge(rows: Csr, dtype: torch.dtype, num_ids: int, *shape: int) -> Tensor:
    """Room for one result an edge id, zeroed if a walk over `rows` will skip some."""
    return (empty if rows.num_entries == num_ids else zeros)(dtype, num_ids, *shape)


def _take(size: int) -> np.ndarray:
    if (block := _remove(size, size + size // 8)) is not None:
        return block
    # A new block takes the place of spare ones, which keeps the peak low. Far larger ones are too dear to lose.
    freed = 0
    while freed < size and (block := _remove(0, 4 * size)) is not None:
        freed += block.nbytes
    return np.empty(size, np.uint8)


def _remove(least: int, most: int) -> np.ndarray | None:
    for key, block in reversed(spare.copy().items()):
        if least <= block.nbytes <= most and spare.pop(key, None) is not None:
            return block
    return None


@torch.compiler.disable  # a tensor may die in the middle of a compiled function
def _give_back(block: np.ndarray) -> None:
    spare[id(block)], kept = block, 0
    for key, each in reversed(spare.copy().items()):
        kept += each.nbytes
        if kept > MAX_SPARE_BYTES:
            spare.pop(key, None)
