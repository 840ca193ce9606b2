"""Validation of indices. The kernels check no bounds, so everything they index with passes through here."""

import torch
from torch import Tensor

MAX_NODES = 2**31 - 1
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_node_count(count: int, what: str = "nodes") -> None:
    if not 0 <= count <= MAX_NODES:
        raise ValueError(f"Got {count} {what}, but the number must be between 0 and {MAX_NODES} (2**31 - 1)")


def check_integers(index: Tensor, name: str) -> None:
    if not isinstance(index, Tensor):
        raise TypeError(f"'{name}' must be a tensor, but is a {type(index).__name__}")
    if index.dtype not in _INTEGERS:
        raise ValueError(f"'{name}' must hold integers, but is {index.dtype}; pass {name}.long()")


def check_edge_index(edge_index: Tensor) -> None:
    """Checks what is known without reading the indices."""
    check_integers(edge_index, "edge_index")
    if len(shape := edge_index.shape) != 2 or shape[0] != 2:
        transposed = edge_index.dim() == 2 and edge_index.size(1) == 2
        hint = "; pass edge_index.t()" if transposed else ""
        raise ValueError(f"'edge_index' must have shape [2, E], but has {list(edge_index.shape)}{hint}")


def check_ids(ids: Tensor, count: int, name: str, what: str) -> None:
    """Checks that each of `ids` names one of `count` things."""
    if ids.numel() == 0:
        return
    least, greatest = map(int, torch.aminmax(ids))
    if least < 0 or greatest >= count:
        raise IndexError(
            f"'{name}' holds {least if least < 0 else greatest}, but there are {count} {what}: "
            f"every value must be at least 0 and below {count}"
        )


def check_edge_range(edge_index: Tensor, num_sources: int, num_targets: int, source_row: int = 0) -> None:
    if num_sources == num_targets:
        check_ids(edge_index, num_sources, "edge_index", "nodes")
    else:
        check_ids(edge_index[source_row], num_sources, "edge_index", "source nodes")
        check_ids(edge_index[1 - source_row], num_targets, "edge_index", "target nodes")


def check_ptr(ptr: Tensor, length: int) -> None:
    """Checks that `ptr` cuts `length` elements into consecutive segments."""
    first, last = int(ptr[0]), int(ptr[-1])
    if first != 0:
        raise ValueError(f"'ptr' must start at 0, but starts at {first}")
    falls = ptr[1:] < ptr[:-1]
    if falls.any():
        at = int(falls.nonzero()[0]) + 1
        raise ValueError(f"'ptr' must never fall, but goes from {int(ptr[at - 1])} to {int(ptr[at])} at ptr[{at}]")
    if last != length:
        raise ValueError(f"'ptr' must end at the number of elements, {length}, but ends at {last}")
