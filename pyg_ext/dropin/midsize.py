"""Gathers and scatters that are too small to repay an expression, such as a batch of molecules' or a global pool.

Each runs at once, on a kernel where torch is slow: it sorts for each sum, and takes five passes for a maximum's
gradient. A rule that returns None leaves the call to torch, and with it every error.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pyg_ext import internals
from pyg_ext.dropin.stand_ins import suits
from pyg_ext.fusion.capture.dense import precedes
from pyg_ext.fusion.capture.lazy import Function
from pyg_ext.fusion.capture.rules import is_ordinary
from pyg_ext.fusion.capture.tape import Tape
from pyg_ext.fusion.routing import defers
from pyg_ext.ops.base.structures import Edges
from pyg_ext.ops.graph.aggregation import extremes
from pyg_ext.ops.segment.unsorted import checked_ids, gather_rows, sum_rows

MIN_VALUES = 1 << 16
_MIN_WIDTH = 7
_MAX_SLICES = 8  # along the dimensions before the index's, each of which takes a launch
_SURELY_WIDE = 32  # narrower values may still lead into an expression of this width
_SIGNS = {"amax": 1, "amin": -1}


def _is_midsize(x: Tensor, dim: object, length: int) -> bool:
    """For `length` rows like those of `x` along `dim`."""
    shape = x.shape
    if type(dim) is not int or not -len(shape) <= dim < len(shape) - 1 or dim == -1:
        return False
    slices, width = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    if width < _MIN_WIDTH or slices > _MAX_SLICES or slices * length * width < MIN_VALUES or not suits(x):
        return False
    return not defers(x, length, max(slices * width, _SURELY_WIDE))


def _is_index(index: object) -> bool:
    return type(index) is Tensor and index.dtype in (torch.int64, torch.int32) and index.is_cpu and is_ordinary(index)


@precedes("index_select")
def _index_select(tape: Tape, function: Function, input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    trains = input.requires_grad and torch.is_grad_enabled()
    if not (trains or function is Tensor.__getitem__):  # which is slower even forward
        return None
    if not (_is_index(index) and index.dim() == 1 and input.is_contiguous() and _is_midsize(input, dim, len(index))):
        return None
    if (ids := checked_ids(index, input.size(dim))) is None:
        return None
    return gather_rows(input, dim % input.dim(), ids) if trains else input.index_select(dim, ids)


@precedes(Tensor.__getitem__)
def _getitem(tape: Tape, function: Function, input: Tensor, key: object) -> Tensor | None:
    return _index_select(tape, function, input, 0, key) if type(key) is Tensor and is_ordinary(input) else None


@precedes(functional.embedding)
def _embedding(tape: Tape, function: Function, input: Tensor, weight: Tensor, **options: object) -> Tensor | None:
    is_plain = options.get("padding_idx") is None and options.get("max_norm") is None and weight.dim() == 2
    if not is_plain or options.get("sparse") or options.get("scale_grad_by_freq"):
        return None
    return _index_select(tape, function, weight, 0, input)


def _ids_for(out: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor | None:
    """Those of a scatter of `src` into `out` by a vector `index`, if it is one for us."""
    if not (_is_index(index) and index.dim() == 1 and isinstance(src, Tensor) and _is_midsize(src, dim, len(index))):
        return None
    wanted = (*out.shape[:dim], len(index), *out.shape[dim + 1 :])
    if not (suits(out) and out.is_contiguous() and (out.dtype, out.dim(), wanted) == (src.dtype, src.dim(), src.shape)):
        return None
    return checked_ids(index, out.size(dim))


def _line_of(index: Tensor, dim: int, src: Tensor) -> Tensor | None:
    """The vector that `index` is a broadcast of, as PyG makes it."""
    if not (_is_index(index) and isinstance(src, Tensor) and index.shape == src.shape and index.numel() >= MIN_VALUES):
        return None
    if type(dim) is not int or not -index.dim() <= dim < index.dim() or index.dtype != torch.int64:
        return None
    others = (stride for at, stride in enumerate(index.stride()) if at != dim % index.dim() and index.size(at) > 1)
    return None if any(others) else index.as_strided((index.size(dim),), (index.stride(dim),))


@precedes("index_add", "index_add_")
def _index_add(tape: Tape, function: Function, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    if (ids := _ids_for(input, dim, index, source)) is None:
        return None
    total = sum_rows(source, dim % source.dim(), ids, input.size(dim))
    if not function.__name__.endswith("_"):
        return input + total
    tape.watch.release(input)
    return input.add_(total)


@precedes("scatter_add", "scatter_add_")
def _scatter_add(tape: Tape, function: Function, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor | None:
    line = _line_of(index, dim, src)
    return None if line is None else _index_add(tape, function, input, dim, line, src)


@precedes(Tensor.scatter_reduce_)
def _scatter_extremes(
    tape: Tape,
    function: Function,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor | None:
    """Into zeros, as PyG's maxima and minima are."""
    if reduce not in _SIGNS or include_self or input.requires_grad or (line := _line_of(index, dim, src)) is None:
        return None
    if not (src.requires_grad and torch.is_grad_enabled()) or dim % src.dim() or internals.version_of(input):
        return None
    if _ids_for(input, dim, line, src) is None or input.count_nonzero():
        return None
    edges = Edges(torch.stack([torch.arange(len(line), device="cpu"), line]), len(line), len(input))
    tape.watch.release(input)
    return input.copy_(extremes(edges, src.flatten(1), None, _SIGNS[reduce]).view_as(input))
