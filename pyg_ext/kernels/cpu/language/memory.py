"""Allocates the kernels' results. Faulting in new pages costs more than most kernels do."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from pyg_ext.graph import Csr

_HUGE_PAGE_BYTES = 2 << 20
_CPU = torch.device("cpu")

if sys.platform == "linux":
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """`torch.empty`. Linux is asked to back a large tensor with huge pages, which take far fewer faults."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if tensor.nbytes >= _HUGE_PAGE_BYTES and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE  # advice must start on a page
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def empty_like(like: Tensor, *shape: int) -> Tensor:
    return empty(like.dtype, *shape)


def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return empty(dtype, *shape).zero_()


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else empty(tensor.dtype, *tensor.shape).copy_(tensor.detach())


def per_edge(rows: Csr, dtype: torch.dtype, num_ids: int, *shape: int) -> Tensor:
    """Room for one result an edge id, zeroed if a walk over `rows` will skip some."""
    return (empty if rows.num_entries == num_ids else zeros)(dtype, num_ids, *shape)
