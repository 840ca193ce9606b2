"""The `index` or `ptr` argument of a segment operation, checked against its data."""

from torch import Tensor

from pyg_ext.ops.base.structures import Groups, Offsets, Structure


def segments(
    data: Tensor,
    index: Tensor | None,
    ptr: Tensor | None,
    count: int | None,
    dim: int = 0,
    name: str = "index",
    kind: type[Groups] = Groups,
) -> Structure:
    """`dim` of `data` in `count` segments: by `ptr` if it is given, and otherwise by `index`, called `name`."""
    groups = None if index is None else kind(index, data.size(dim), count, name)
    chosen = groups if ptr is None else Offsets(ptr, data.size(dim))
    if chosen is None:
        raise ValueError(f"Pass '{name}' or 'ptr', to say which elements belong together")
    chosen.check_device(data)
    return chosen
