"""Every layer of PyG that passes messages, with its main options, and the route that it must take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

from tests.support import random_edges

NODES, TARGETS, EDGES, WIDTH, HEADS, TYPES = 150, 110, 20_000, 32, 4, 3
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]
# These need a compiled companion of PyG's.
CANNOT_RUN = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv"}


def arguments(names):
    """The inputs that `names` lists, for a graph that is large enough to be captured by default."""
    generator = torch.Generator().manual_seed(0)

    def leaf(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()

    edges, across = random_edges(NODES, EDGES), random_edges(NODES, EDGES, TARGETS)
    makers = {
        "x": lambda: leaf(NODES, WIDTH),
        "batched": lambda: leaf(2, NODES, WIDTH),
        "history": lambda: leaf(NODES, 2, WIDTH),
        "pair": lambda: (leaf(NODES, WIDTH), leaf(TARGETS, WIDTH)),
        "pos": lambda: leaf(NODES, 3),
        "edges": lambda: edges,
        "other_edges": lambda: random_edges(NODES, EDGES, seed=1),
        "across": lambda: across,
        "EdgeIndex": lambda: EdgeIndex(edges, sparse_size=(NODES, NODES)),
        "sorted_EdgeIndex": lambda: EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col")[0],
        "mesh": lambda: edges[:, : 4 * NODES],
        "weight": lambda: (leaf(EDGES).detach().abs() + 0.1).requires_grad_(),
        "attr3": lambda: leaf(EDGES, 3),
        "attr16": lambda: leaf(EDGES, 16).detach(),
        "types": lambda: torch.randint(TYPES, (EDGES,), generator=generator),
        "node_types": lambda: torch.randint(TYPES, (NODES,), generator=generator),
        "typed_x": lambda: {"a": leaf(NODES, WIDTH), "b": leaf(TARGETS, WIDTH)},
        "typed_edges": lambda: dict(zip(METADATA[1], (across, across.flip(0)), strict=True)),
        "None": lambda: None,
    }
    return [makers[name]() for name in names.split()]


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: str = "x edges"
    route: str = "fused"  # or "stops"; or "stock", if it makes its tensors for each edge without a gather


def mlp(before, after=WIDTH):
    return nn.Sequential(nn.Linear(before, WIDTH), nn.ReLU(), nn.Linear(WIDTH, after))


def pna(**options):
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification"]
    return pyg.PNAConv(W, W, aggregators, scalers, torch.arange(9), **options)


W, C = WIDTH, WIDTH // HEADS
# The first word of a name is the class. Its first case is tested by default.
CASES = {
    "AGNNConv": Case(pyg.AGNNConv),
    "APPNP": Case(lambda: pyg.APPNP(2, 0.1), "x edges weight"),
    "APPNP batched": Case(lambda: pyg.APPNP(2, 0.1), "batched edges"),
    "APPNP sorted": Case(lambda: pyg.APPNP(2, 0.1), "x sorted_EdgeIndex"),
    "APPNP EdgeIndex": Case(lambda: pyg.APPNP(2, 0.1), "x EdgeIndex"),
    "ARMAConv": Case(lambda: pyg.ARMAConv(W, W, num_stacks=2, num_layers=2)),
    "CGConv": Case(lambda: pyg.CGConv(W, dim=3), "x edges attr3"),
    "CGConv bipartite": Case(lambda: pyg.CGConv((W, W), dim=16, batch_norm=True, aggr="max"), "pair across attr16"),
    "ChebConv": Case(lambda: pyg.ChebConv(W, W, 3), "x edges weight"),
    "ClusterGCNConv": Case(lambda: pyg.ClusterGCNConv(W, W, diag_lambda=0.5)),
    "DNAConv": Case(lambda: pyg.DNAConv(W, heads=2, groups=2), "history edges", "stops"),
    "EdgeConv": Case(lambda: pyg.EdgeConv(mlp(2 * W))),
    "EGConv": Case(lambda: pyg.EGConv(W, 2 * W, ["symnorm", "max", "std"])),
    "FAConv": Case(lambda: pyg.FAConv(W), "x x edges"),
    "FastRGCNConv": Case(lambda: pyg.FastRGCNConv(W, 8, TYPES), "x edges types"),
    "FastRGCNConv blocks": Case(lambda: pyg.FastRGCNConv(W, 8, TYPES, num_blocks=2), "x edges types"),
    "FeaStConv": Case(lambda: pyg.FeaStConv(W, W, heads=HEADS)),
    "FiLMConv": Case(lambda: pyg.FiLMConv(W, W)),
    "FiLMConv typed": Case(lambda: pyg.FiLMConv(W, 3 * W, TYPES), "pair across types"),
    "GATConv": Case(lambda: pyg.GATConv(W, C, HEADS, edge_dim=3), "x edges attr3"),
    "GATConv max": Case(lambda: pyg.GATConv(W, C, HEADS, aggr="max")),
    "GATv2Conv": Case(lambda: pyg.GATv2Conv(W, C, HEADS), "pair across"),
    "GATv2Conv max": Case(lambda: pyg.GATv2Conv(W, C, HEADS, aggr="max")),
    "GCN2Conv": Case(lambda: pyg.GCN2Conv(W, 0.1, 0.5, 2, shared_weights=False), "x x edges"),
    "GCNConv": Case(lambda: pyg.GCNConv(W, W), "x edges weight"),
    "GENConv": Case(lambda: pyg.GENConv(W, W, learn_t=True, edge_dim=3), "x edges attr3"),
    "GENConv power": Case(lambda: pyg.GENConv(W, W, aggr="powermean", p=1.5, msg_norm=True), "pair across"),
    "GENConv sorted": Case(lambda: pyg.GENConv(W, W), "x sorted_EdgeIndex", "stops"),  # its softmax goes by `ptr`
    "GENConv 16": Case(lambda: pyg.GENConv(W, W, edge_dim=16), "x edges attr16"),
    "GINConv": Case(lambda: pyg.GINConv(mlp(W), train_eps=True)),
    "GINEConv": Case(lambda: pyg.GINEConv(mlp(W), edge_dim=16), "pair across attr16"),
    "GMMConv": Case(lambda: pyg.GMMConv(W, W, 3, kernel_size=4), "x edges attr3"),
    "GMMConv separate": Case(lambda: pyg.GMMConv(W, 2, 3, 2, separate_gaussians=True), "x edges attr3", "stock"),
    "GatedGraphConv": Case(lambda: pyg.GatedGraphConv(W, 2), "x edges weight"),
    "GeneralConv": Case(lambda: pyg.GeneralConv(W, W, 3, heads=2, attention=True), "x edges attr3"),
    "GeneralConv dot": Case(
        lambda: pyg.GeneralConv(W, W, 16, directed_msg=False, attention=True, attention_type="dot_product"),
        "x edges attr16",
    ),
    "GraphConv": Case(lambda: pyg.GraphConv(W, W, "mean"), "pair across weight"),
    "HANConv": Case(lambda: pyg.HANConv(W, W, METADATA, HEADS), "typed_x typed_edges"),
    "HEATConv": Case(lambda: pyg.HEATConv(W, W, TYPES, TYPES, 5, 3, 6, heads=2), "x edges node_types types attr3"),
    "HGTConv": Case(lambda: pyg.HGTConv(W, W, METADATA, HEADS), "typed_x typed_edges"),
    "HypergraphConv": Case(lambda: pyg.HypergraphConv(W, C, True, heads=HEADS), "x edges None x"),
    "HypergraphConv plain": Case(lambda: pyg.HypergraphConv(W, W), "x across"),
    "LEConv": Case(lambda: pyg.LEConv(W, W), "pair across weight"),
    "LGConv": Case(pyg.LGConv),
    "MFConv": Case(lambda: pyg.MFConv(W, W, 3)),
    "MeshCNNConv": Case(lambda: pyg.MeshCNNConv(W, W), "x mesh", "stock"),
    "MixHopConv": Case(lambda: pyg.MixHopConv(W, W)),
    "NNConv": Case(lambda: pyg.NNConv(W, 2, mlp(3, 2 * W)), "x edges attr3"),
    "PDNConv": Case(lambda: pyg.PDNConv(W, W, 3, 8), "x edges attr3"),
    "PNAConv": Case(pna),
    "PNAConv sorted": Case(pna, "x sorted_EdgeIndex"),
    "PNAConv towers": Case(lambda: pna(towers=2, edge_dim=3), "x edges attr3"),
    "PNAConv divided": Case(lambda: pna(towers=2, divide_input=True)),
    "PNAConv deep": Case(lambda: pna(pre_layers=2)),
    "PPFConv": Case(lambda: pyg.PPFConv(mlp(W + 4)), "x pos pos edges"),
    "PointGNNConv": Case(lambda: pyg.PointGNNConv(mlp(W, 3), mlp(W + 3), mlp(W)), "x pos edges"),
    "PointNetConv": Case(lambda: pyg.PointNetConv(mlp(W + 3)), "x pos edges"),
    "PointTransformerConv": Case(lambda: pyg.PointTransformerConv(W, W, attn_nn=mlp(W)), "x pos edges"),
    "RGATConv": Case(lambda: pyg.RGATConv(W, 4, TYPES, heads=2), "x edges types"),
    "RGCNConv": Case(lambda: pyg.RGCNConv(W, W, TYPES, num_bases=2), "x edges types"),
    "ResGatedGraphConv": Case(lambda: pyg.ResGatedGraphConv(W, W, edge_dim=3), "pair across attr3"),
    "ResGatedGraphConv EdgeIndex": Case(lambda: pyg.ResGatedGraphConv(W, W), "x EdgeIndex"),
    "ResGatedGraphConv sorted": Case(lambda: pyg.ResGatedGraphConv(W, W), "x sorted_EdgeIndex"),
    "SAGEConv": Case(lambda: pyg.SAGEConv(W, W, ["mean", "max", "std"])),
    "SGConv": Case(lambda: pyg.SGConv(W, W, 2)),
    "SSGConv": Case(lambda: pyg.SSGConv(W, W, 0.1, 2)),
    "SignedConv": Case(lambda: pyg.SignedConv(W, W, first_aggr=True), "x edges other_edges"),
    "SimpleConv": Case(lambda: pyg.SimpleConv("min", "cat"), "x edges weight"),
    "SuperGATConv": Case(lambda: pyg.SuperGATConv(W, C, HEADS).eval()),
    "SuperGATConv training": Case(lambda: pyg.SuperGATConv(W, C, HEADS, attention_type="SD"), "x edges other_edges"),
    "TAGConv": Case(lambda: pyg.TAGConv(W, W, 2)),
    "TransformerConv": Case(lambda: pyg.TransformerConv(W, C, HEADS, edge_dim=3), "x edges attr3"),
    "TransformerConv 16": Case(
        lambda: pyg.TransformerConv(W, C, HEADS, concat=False, beta=True, edge_dim=16), "pair across attr16"
    ),
    "TransformerConv EdgeIndex": Case(lambda: pyg.TransformerConv(W, C, HEADS), "x EdgeIndex"),
    "TransformerConv sorted": Case(lambda: pyg.TransformerConv(W, C, HEADS), "x sorted_EdgeIndex"),
    "WLConvContinuous": Case(pyg.WLConvContinuous, "x edges weight"),
}
