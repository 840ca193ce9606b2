"""Pairs of layers, ours and PyG's, with the same parameters."""

import torch
from torch_geometric import nn as pyg

import pyg_ext
from tests.support import SMALL_SHAPE, assert_agree, random_edges, with_gradients

ROUTES = ("auto", "fused", "reference", "messages")  # `auto` has a way of its own with tiny graphs
ATTENTION = ("GATConv", "GATv2Conv")
NORMALIZED = ("GCNConv", "LGConv")
ROOTED = ("SAGEConv", "GINConv", "GraphConv")
LAYERS = (*NORMALIZED, *ATTENTION, *ROOTED)
NODES, EDGES, WIDTH = 12, 60, 16


def build(library, name, width=WIDTH, out=None, **options):
    kind = getattr(library, name)
    if name == "LGConv":
        return kind(**options)
    if name in ATTENTION:
        heads, channels = out or SMALL_SHAPE
        return kind(width, channels, heads, **options)
    if name == "GINConv":
        return kind(torch.nn.Linear(width, out or 7), **options)
    return kind(width, out or 7, **options)


def randomized(layer):
    """Biases start at zero, where a wrong one would not show."""
    with torch.no_grad():
        for parameter in layer.parameters():
            if parameter.dim() == 1:
                parameter.normal_()
    return layer


def twins(name, *args, **options):
    stock = randomized(build(pyg, name, *args, **options))
    ours = build(pyg_ext.nn, name, *args, **options)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def sample(width=WIDTH, dtype=torch.float32):
    return torch.randn(NODES, width, dtype=dtype, requires_grad=True), random_edges(NODES, EDGES)


def flattened(nested):
    if isinstance(nested, (tuple, list)):
        return [leaf for part in nested for leaf in flattened(part)]
    return [nested] if isinstance(nested, torch.Tensor) else []


def results(layer, *args, leaves=(), **kwargs):
    """The dense outputs, then the gradients of `leaves`, of the dense arguments and of the parameters."""
    outputs = [
        out.detach().to_dense() if out.layout != torch.strided else out for out in flattened(layer(*args, **kwargs))
    ]
    inputs = [x for x in flattened([args, list(kwargs.values())]) if x.requires_grad and x.layout == torch.strided]
    return with_gradients(outputs, [*leaves, *inputs, *layer.parameters()])


def assert_same(ours, stock, *args, routes=ROUTES, tolerance=None, **kwargs):
    expected = results(stock, *args, **kwargs)
    for route in routes:
        with pyg_ext.backend(route):
            actual = results(ours, *args, **kwargs)
        assert [x.dtype for x in actual] == [x.dtype for x in expected]
        assert_agree(actual, expected, tolerance)
