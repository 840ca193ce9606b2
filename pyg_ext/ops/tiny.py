"""Sums over so few edges that building a graph for the kernels would take longer than the work."""

import torch
from torch import Tensor

from pyg_ext.kernels.interface import Message
from pyg_ext.ops.routing import current_route, kernel_obstacle
from pyg_ext.ops.structures import Edges

_MAX_VALUES = 24_000  # edges × width, counting an edge's indices as four values, except at width 1
_MAX_NORMALIZED_EDGES = 256  # a built graph knows its degrees, so it pays sooner


def is_tiny(edges: Edges, x: Tensor, is_normalized: bool) -> bool:
    """Whether `auto` serves this call on `x [N, F]` with the functions here."""
    return (
        x.is_cpu
        and edges.num_loops is None
        and x.dim() == 2
        and not torch.compiler.is_compiling()
        and edges.num_edge_ids * (1 if x.size(1) == 1 else x.size(1) + 4) <= _MAX_VALUES
        and (not is_normalized or edges.num_edge_ids <= _MAX_NORMALIZED_EDGES)
        and x.dtype in (torch.float32, torch.float64)
        and current_route() == "auto"
        and kernel_obstacle(x) is None
    )


def tiny_sum(edges: Edges, message: Message, averages: bool, bias: Tensor | None) -> Tensor:
    """`sum_messages` without edge features, or the mean."""
    x, weight, source_scale, target_scale, _ = message
    edges.check_device(x)
    edges.check_sources(x)
    if not edges.num_targets * x.size(1):  # torch checks no bounds for an empty result
        edges.check_if_readable()
    source, target = edges.ends()
    if source.dtype != torch.int64:
        source, target = source.long(), target.long()
    x = x if source_scale is None else x * source_scale.unsqueeze(1)
    try:
        sent = x.index_select(0, source)
        sent = sent if weight is None else sent * weight.unsqueeze(1)
        out = sent.new_zeros(edges.num_targets, x.size(1)).index_add_(0, target, sent)
    except (IndexError, RuntimeError):  # torch checks the bounds, but names no cause
        edges.check_if_readable()
        raise
    if averages:
        out = out / torch.bincount(target, minlength=edges.num_targets).clamp_(min=1).unsqueeze(1)
    out = out if target_scale is None else out * target_scale.unsqueeze(1)
    return out if bias is None else out + bias


def tiny_degree(edges: Edges, like: Tensor, weight: Tensor | None) -> Tensor:
    """`in_degree`."""
    edges.check_device(like)
    edges.check_if_readable()
    weight = like.new_ones(edges.num_edge_ids) if weight is None else weight.to(like.dtype)
    return like.new_zeros(edges.num_targets).index_add_(0, edges.index[1 - edges.source_row].long(), weight)
