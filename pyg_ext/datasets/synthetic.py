"""Generated graphs that look like real ones: a few hubs, and neighbours that tend to share a class."""

import torch
from torch_geometric.data import Data

# The node of popularity rank r is drawn in proportion to 1 / sqrt(r): degrees follow a power law of exponent 3.
_SKEW = 2


def synthetic_graph(
    num_nodes: int,
    num_edges: int,
    num_features: int = 64,
    num_classes: int = 8,
    homophily: float = 0.6,
    seed: int = 0,
) -> Data:
    """An undirected graph whose labels are hard to learn from a node's features, and easy with its neighbours'.

    Time and memory are linear in the size of the result. Node ids carry no locality.

    Args:
        num_nodes: The number of nodes, split 60/20/20 into training, validation and test.
        num_edges: The number of columns of `edge_index`, which holds each edge in both directions.
            Edges are drawn independently, so a few repeat or are loops.
        num_features: The width of `x`: a faint class centre plus unit Gaussian noise.
        num_classes: The number of classes, all of the same size to within one node.
        homophily: The share of edges that are drawn within a class; the others ignore classes.
        seed: The same seed gives the same graph. torch's global generator is not touched.
    """
    if not 1 <= num_classes <= num_nodes:
        raise ValueError(f"num_classes must be from 1 to num_nodes ({num_nodes}), got {num_classes}")
    if num_edges < 0 or num_edges % 2:
        raise ValueError(f"num_edges counts both directions, so it must be even and >= 0, got {num_edges}")
    if num_features < 1:
        raise ValueError(f"num_features must be at least 1, got {num_features}")
    if not 0 <= homophily <= 1:
        raise ValueError(f"homophily must be from 0 to 1, got {homophily}")
    generator = torch.Generator().manual_seed(seed)

    # Edges are drawn between popularity ranks, and rank r has class r % num_classes.
    ends = torch.rand(2, num_edges // 2, dtype=torch.float64, generator=generator)
    ends = ends.pow_(_SKEW).mul_(num_nodes).long()
    source, target = ends
    classmate = target - target % num_classes + source % num_classes
    classmate[classmate >= num_nodes] -= num_classes
    ends[1] = torch.where(torch.rand(len(target), generator=generator) < homophily, classmate, target)

    node_of_rank = torch.randperm(num_nodes, generator=generator)
    ends = node_of_rank[ends]
    y = torch.empty_like(node_of_rank)
    y[node_of_rank] = torch.arange(num_nodes) % num_classes

    centres = torch.randn(num_classes, num_features, generator=generator) / num_features**0.5
    x = torch.randn(num_nodes, num_features, generator=generator).add_(centres[y])
    fifth = torch.randperm(num_nodes, generator=generator) % 5
    return Data(
        x=x,
        edge_index=torch.cat([ends, ends.flip(0)], dim=1),
        y=y,
        train_mask=fifth < 3,
        val_mask=fifth == 3,
        test_mask=fifth == 4,
    )
