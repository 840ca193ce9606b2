"""Checks what backward gets back. Hooks on saved tensors, or a write to `.data`, can put anything in its place."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Signature(NamedTuple):
    """What a kernel relies on, for each tensor in turn. Both parts fit the schema of a torch operator."""

    kinds: str  # the dtypes, layouts and devices
    sizes: list[int]  # the number of dimensions, then the shape


def signature_of(tensors: Sequence[Tensor | None]) -> Signature:
    given = [x for x in tensors if x is not None]
    kinds = ";".join([_kind(x.dtype, x.layout, x.device) for x in given])
    return Signature(kinds, [size for x in given for size in (x.dim(), *x.shape)])


@functools.cache
def _kind(dtype: torch.dtype, layout: torch.layout, device: torch.device) -> str:
    return f"{dtype} {layout} on {device}"


def check_saved(tensors: Sequence[Tensor | None], saved_as: Signature) -> None:
    found = signature_of(tensors)
    if found == saved_as:
        return
    pairs = zip(saved_as.kinds.split(";"), found.kinds.split(";"), strict=False)
    change = next((f"as {new}, but was saved as {old}" for old, new in pairs if old != new), "with another shape")
    raise RuntimeError(
        f"A tensor that was saved for backward came back {change}. An unpack hook must restore the dtype, device "
        "and shape, and `.data` must not be replaced before backward"
    )
