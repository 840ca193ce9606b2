"""The `index` or `indptr` of a call, checked against its data."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pyg_ext import internals
from pyg_ext.fusion.plan.index import ByVersion, is_recording_graph
from pyg_ext.fusion.routing import load_kernels, may_capture
from pyg_ext.graph import check_ids, check_integers, derive
from pyg_ext.graph.checks import MAX_NODES
from pyg_ext.scatter.utils import aligned

Fact = TypeVar("Fact")
_MIN_REMEMBERED = 1 << 15  # fewer elements get their groups from `indptr` as quickly as from the cache


class Grouping(NamedTuple):
    """Sends the elements along `dim` to `size` groups. `ids` has the data's rank, and size 1 where it broadcasts."""

    ids: Tensor
    dim: int
    size: int
    ptr: Tensor | None = None  # the offsets, if the groups are consecutive and the same in all columns

    @property
    def length(self) -> int:
        return self.ids.size(self.dim)

    @property
    def line(self) -> Tensor | None:
        """The ids as a vector, if all columns share them."""
        return self.ids.view(-1) if self.ids.numel() == self.length > 0 else None

    def shape_for(self, x: Tensor, count: int) -> tuple[int, ...]:
        shape = x.shape
        return (*shape[: self.dim], count, *shape[self.dim + 1 :])

    def check(self) -> None:
        check_ids(self.ids, self.size, "index", "groups")


def by_index(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Grouping:
    """For a reduction of `src`. The size of `out` takes precedence."""
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"'dim' is {dim}, but 'src' has {src.dim()} dimensions")
    dim %= src.dim()
    ids = _fitted(index, "index", src, src.shape, dim)
    if out is not None:
        size = out.size(dim) if out.dim() == src.dim() else 0
    elif dim_size is None:
        size = max(int(ids.max()) + 1, 0) if ids.numel() else 0
    else:
        size = (
            dim_size if isinstance(dim_size, int | torch.SymInt) or torch.jit.is_tracing() else operator.index(dim_size)
        )
        if size < 0:
            raise ValueError(f"'dim_size' must be at least 0, but is {size}")
    return _checked_early(Grouping(ids, dim, size), src, out, size)


def for_gather(src: Tensor, index: Tensor, out: Tensor | None) -> Grouping:
    """For a gather from `src`, along the last dimension of `index`."""
    dim = last_dim(src, index, "index")
    ids = _fitted(index, "index", src, (*src.shape[:dim], index.size(dim), *src.shape[dim + 1 :]), dim)
    return _checked_early(Grouping(ids, dim, src.size(dim)), src, out, index.size(dim))


def by_offsets(src: Tensor, indptr: Tensor, length: int | None) -> tuple[Grouping, bool]:
    """Also whether all of `length` elements are in a segment. If not, the others form a further, last group.

    Without `length`, the elements end where the segments do.
    """
    dim = last_dim(src, indptr, "indptr")
    ptr = _fitted(indptr, "indptr", src, (*src.shape[:dim], indptr.size(dim)), dim)
    size = max(ptr.size(dim) - 1, 0)
    if length is None:
        length = int(ptr[..., -1].max()) if ptr.numel() else 0
    is_shared = ptr.numel() == size + 1
    if is_shared and (ids := _expanded(ptr.view(-1), length)) is not None:
        is_whole, ids = True, ids.view(*[1] * dim, length)
    elif not ptr.numel():
        is_whole, ids = not length, ptr.new_full((*ptr.shape[:dim], length), size)
    else:
        is_whole = _is_readable(ptr) and _once(ptr, ("offsets", length), lambda: _covers(ptr, length))
        elements = torch.arange(length, device=ptr.device).expand(*ptr.shape[:dim], length).contiguous()
        ids = torch.searchsorted(ptr.long().contiguous(), elements, right=True).sub(1) % (size + 1)
    ids = ids.view(*ids.shape, *[1] * (src.dim() - dim - 1))
    return Grouping(ids, dim, size + (not is_whole), ptr if is_whole and size and dim == 0 else None), is_whole


def last_dim(src: Tensor, index: Tensor, name: str) -> int:
    check_integers(index, name)
    if not 0 < index.dim() <= src.dim():
        raise ValueError(f"'{name}' must have from 1 to {src.dim()} dimensions, as 'src' has, but has {index.dim()}")
    return index.dim() - 1


def check_out(out: Tensor | None, shape: Sequence[int]) -> None:
    if out is not None and out.shape != shape:
        raise ValueError(f"'out' must have shape {list(shape)}, but has {list(out.shape)}")


def _fitted(index: Tensor, name: str, src: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """`index` with the rank of `shape`, whole along `dim`, and of size 1 along the others where it repeats."""
    check_integers(index, name)
    if index.device != src.device:
        raise ValueError(f"'{name}' is on {index.device}, but 'src' is on {src.device}; pass {name}.to('{src.device}')")
    plain = internals.unwrapped_index(index)
    ids = aligned(plain if plain.element_size() >= 4 else plain.long(), len(shape), dim)
    if index.shape == (shape[dim],) and 0 not in shape:
        return ids
    if ids.dim() != len(shape) or any(own not in (1, size) for own, size in zip(ids.shape, shape, strict=True)):
        raise ValueError(
            f"'{name}' of shape {list(index.shape)} does not fit 'src' of shape {list(src.shape)} along dimension {dim}"
        )
    ids = ids.expand(*shape)
    if 0 in shape:
        return ids
    return ids[tuple([slice(None if step or at == dim else 1) for at, step in enumerate(ids.stride())])]


def _checked_early(grouping: Grouping, src: Tensor, out: Tensor | None, count: int) -> Grouping:
    """A CPU finds a bad id as it goes. A GPU would stop for good, and not say which it was."""
    if out is not None:
        check_out(out, grouping.shape_for(src, count))
    if not src.is_cpu and _is_readable(grouping.ids):
        _once(grouping.ids, ("ids", grouping.size), grouping.check)
    return grouping


def _is_readable(index: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or index.is_meta:
        return False
    return internals.has_memory(index) and not is_recording_graph(index.device)


def _once(index: Tensor, question: Hashable, answer: Callable[[], Fact]) -> Fact:
    """On a GPU each look at an index makes the host wait, so it is repeated only after an edit."""
    return answer() if index.is_cpu or index.is_inference() else derive(index, question, answer, ByVersion())


def _covers(ptr: Tensor, length: int) -> bool:
    """Checks offsets, and says whether they leave no element out."""
    steps = ptr.diff()
    if steps.numel() and int(steps.min()) < 0:
        *line, at = (steps < 0).nonzero()[0].tolist()
        before, after = ptr[tuple(line)][at : at + 2].tolist()
        raise ValueError(f"'indptr' must never fall, but goes from {before} to {after} at indptr{[*line, at + 1]}")
    firsts, lasts = (ptr.select(-1, at).flatten().tolist() for at in (0, -1))
    if min(firsts) < 0 or max(lasts) > length:
        value = min(firsts) if min(firsts) < 0 else max(lasts)
        raise IndexError(
            f"'indptr' holds {value}, but there are {length} elements: each offset must be from 0 to {length}"
        )
    return max(firsts) == 0 and min(lasts) == length


def _expanded(ptr: Tensor, length: int) -> Tensor | None:
    """Each element's segment, if a kernel can tell, and the offsets are valid and leave no element out."""
    if not (ptr.is_cpu and _is_readable(ptr) and may_capture() and ptr.numel() <= MAX_NODES and length >= 0):
        return None
    from pyg_ext.kernels.cpu.segment.ids import segment_ids

    def build() -> Tensor | None:
        with torch.inference_mode(False):  # a later call may save it for backward
            return segment_ids(ptr, length)

    if length < _MIN_REMEMBERED:
        return segment_ids(ptr, length)
    return derive(ptr, (_expanded, length), build, load_kernels("cpu"))
