"""Sums over so few edges that building a graph for the kernels would take longer than the work."""

import torch
from torch import Tensor

from pyg_ext.fusion.routing import current_route, kernel_obstacle
from pyg_ext.kernels.interface import Message
from pyg_ext.ops.structures import Edges

_MAX_VALUES = 24_000  # edges × width, counting an edge's indices as four values, except at width 1
_MAX_NORMALIZED_EDGES = 256  # a built graph knows its degrees, so it pays sooner
_MIN_SOURCES_PER_EDGE = 8


def is_tiny(edges: Edges, x: Tensor, is_normalized: bool) -> bool:
    """Whether `auto` serves this call on `x [..., N, F]` with the functions here."""
    return _may_skip_kernels(edges, x) and (
        _has_few_edges(edges)
        or (
            x.dim() == 2
            and edges.num_edge_ids * (1 if x.size(1) == 1 else x.size(1) + 4) <= _MAX_VALUES
            and (not is_normalized or edges.num_edge_ids <= _MAX_NORMALIZED_EDGES)
            and x.element_size() >= 4
        )
    )


def reads_few_rows(edges: Edges, x: Tensor) -> bool:
    """Whether `auto` had better gather rows of `x`. The kernels sort by source, and may convert or copy all of it."""
    return _may_skip_kernels(edges, x) and _has_few_edges(edges)


def _has_few_edges(edges: Edges) -> bool:
    return edges.num_edge_ids * _MIN_SOURCES_PER_EDGE < edges.num_sources


def _may_skip_kernels(edges: Edges, x: Tensor) -> bool:
    return (
        x.is_cpu
        and edges.num_loops is None
        and not torch.compiler.is_compiling()
        and current_route() == "auto"
        and kernel_obstacle(x) is None
    )


def tiny_sum(edges: Edges, message: Message, averages: bool, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`sum_messages`, or the mean, of `message.x [..., N, F]` as `dtype`. It reads only the rows that edges name."""
    x, weight, source_scale, target_scale, edge_attr = message
    edges.check_device(x)
    edges.check_sources(x, -2)
    if not edges.num_targets * x.numel():  # torch checks no bounds for an empty result
        edges.check_if_readable()
    source, target = edges.ends()
    if source.dtype != torch.int64:
        source, target = source.long(), target.long()
    exact = torch.promote_types(dtype, torch.float32)
    try:
        sent = x.index_select(-2, source).to(exact)
        sent = sent if edge_attr is None else (sent + edge_attr.to(exact)).relu()
        for scale, end in ((source_scale, source), (target_scale, target)):
            if scale is not None:
                weight = scale.index_select(0, end) if weight is None else weight * scale.index_select(0, end)
        sent = sent if weight is None else sent * weight.to(exact).unsqueeze(1)
        if edges.num_edge_ids * _MIN_SOURCES_PER_EDGE < edges.num_targets:
            # Only the targets that have edges are summed, divided and rounded.
            used, target = target.unique(return_inverse=True)
            sums = _sum_rows(sent, target, used.size(0), averages).to(dtype)
            out = sums.new_zeros(*x.shape[:-2], edges.num_targets, x.size(-1)).index_add_(-2, used, sums)
        else:
            out = _sum_rows(sent, target, edges.num_targets, averages)
    except (IndexError, RuntimeError):  # torch checks the bounds, but names no cause
        edges.check_if_readable()
        raise
    return (out if bias is None else out + bias).to(dtype)


def _sum_rows(sent: Tensor, target: Tensor, count: int, averages: bool) -> Tensor:
    out = sent.new_zeros(*sent.shape[:-2], count, sent.size(-1))
    if sent.numel() <= _MAX_VALUES:
        out.index_add_(-2, target, sent)
    else:  # slower to start, but quicker by the edge
        out.scatter_add_(-2, target.unsqueeze(1).expand_as(sent), sent)
    return out / torch.bincount(target, minlength=count).clamp_(min=1).unsqueeze(1) if averages else out


def tiny_degree(edges: Edges, like: Tensor, weight: Tensor | None) -> Tensor:
    """`in_degree`."""
    edges.check_device(like)
    edges.check_if_readable()
    degree = like.new_zeros(edges.num_targets, dtype=torch.promote_types(like.dtype, torch.float32))
    weight = degree.new_ones(edges.num_edge_ids) if weight is None else weight.to(degree.dtype)
    return degree.index_add_(0, edges.index[1 - edges.source_row].long(), weight)
