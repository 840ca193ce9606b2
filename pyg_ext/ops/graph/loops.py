"""The weights and features of added self loops. Results are indexed by edge id: the input's edges, then the loops."""

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from pyg_ext.fusion.routing import kernels_for
from pyg_ext.ops.base.facts import remember
from pyg_ext.ops.base.structures import Edges
from pyg_ext.ops.graph.aggregation import aggregate


def existing_loop_weights(edges: Edges, weight: Tensor, default: float) -> Tensor:
    """For each node, the weight of its last loop in the input, or `default` if it has none."""
    edges.check_device(weight)
    defaults = weight.new_full((edges.num_targets,), default)
    if _has_no_loops(edges, weight):
        return defaults
    chosen = remember(edges, weight, "last loops", lambda: _last_loops(edges))
    found = torch.cat([weight, defaults]).index_select(0, chosen)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return found
    # PyG gives the last loop's gradient to the earlier ones too. This adds zeros that carry it.
    source, target = (end.long() for end in edges.ends())
    is_earlier = (source == target) & (chosen[source] != torch.arange(source.size(0), device=source.device))
    return found.index_add(0, source, torch.where(is_earlier, weight - weight.detach(), 0))


def _has_no_loops(edges: Edges, like: Tensor) -> bool:
    """Whether the input is known to have none."""
    kernels = kernels_for(like) if like.is_floating_point() else None
    return kernels is not None and edges.graph(kernels).by_target.num_entries == edges.num_edge_ids


def _last_loops(edges: Edges) -> Tensor:
    """The id of each node's last loop in the input, or of its new one if it has none."""
    source, target = edges.index.long()
    old, new = torch.arange(edges.num_edge_ids, device=source.device).split([source.size(0), edges.num_targets])
    last = torch.full_like(new, -1).scatter_reduce(0, target, torch.where(source == target, old, -1), "amax")
    return torch.where(last < 0, new, last)


def with_loop_features(edges: Edges, features: Tensor, fill: float | Tensor | str | None, group_row: int) -> Tensor:
    """Appends the loops' rows to `features [E, ...]`.

    `fill` is their value, or names a reduction over the other edges that have the node in `edges.index[group_row]`.
    """
    if edges.num_loops is None:
        return features
    shape = (edges.num_loops, *features.shape[1:])
    if isinstance(fill, str):
        loops = _reduce_by_node(edges, features, fill, group_row)[: edges.num_loops]
    elif isinstance(fill, Tensor):
        loops = fill.to(features).expand(shape)
    else:
        loops = features.new_full(shape, 1 if fill is None else fill)
    if not _has_no_loops(edges, features):
        # PyG drops the input's loops before it projects the features, so a NaN there must reach no gradient.
        is_loop = edges.index[0] == edges.index[1]
        features = features.masked_fill(is_loop.view(-1, *[1] * (features.dim() - 1)), 0)
    return torch.cat([features, loops])


def _reduce_by_node(edges: Edges, features: Tensor, reduce: str, group_row: int) -> Tensor:
    spare = max(edges.num_sources, edges.num_targets)  # takes the input's loops, so no shape depends on the data

    def edge_to_node() -> Tensor:
        index = edges.index.long()
        node = torch.where(index[0] == index[1], spare, index[group_row])
        return torch.stack([torch.arange(node.size(0), device=node.device), node])

    if not features.is_floating_point() or features.dim() != 2 or reduce not in ("add", "sum", "mean"):
        edges.check_if_readable()
        return scatter(features, edge_to_node()[1], 0, spare + 1, reduce)
    # Unlike `scatter`, this sums in a fixed order on a GPU.
    index = remember(edges, features, ("edge to node", group_row), edge_to_node)
    return aggregate(features, index, reduce=reduce, num_targets=spare + 1)
