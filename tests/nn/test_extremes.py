"""Maxima and minima over neighbours, against stock PyG."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyg_ext
from tests.nn.twins import NODES, ROOTED, WIDTH, assert_same, results, sample, twins
from tests.support import assert_agree, graphs, random_edges, torch_threads

each_extreme = pytest.mark.parametrize("aggr", ["max", "min"])


@each_extreme
@pytest.mark.parametrize("name", ROOTED)
@given(graph=graphs(bipartite=True), width=st.sampled_from([7, 150]))
def test_ties_and_zeros_share_the_gradient_as_in_pyg(name, aggr, graph, width):
    edge_index, *counts = graph
    x = tuple(torch.randint(-2, 3, (count, width)).float().requires_grad_() for count in counts)
    assert_same(*twins(name, width, aggr=aggr), x, edge_index)


@each_extreme
def test_nan_and_infinity(aggr):
    x, edge_index = torch.randn(40, WIDTH), random_edges(40, 60)
    x[torch.rand(x.shape) < 0.1], x[3], x[4] = torch.nan, torch.inf, -torch.inf
    ours, stock = twins("GINConv", aggr=aggr)
    ours.nn = stock.nn = torch.nn.Identity()
    with pyg_ext.backend("fused"):
        found = results(ours, x.requires_grad_(), edge_index)
    torch.testing.assert_close(found, results(stock, x, edge_index), equal_nan=True)


def test_hubs_on_several_threads():
    edge_index = random_edges(500, 60_000)
    edge_index[1, :35_000], edge_index[0, 25_000:] = 7, 9
    with torch_threads(5):
        x = torch.randn(500, WIDTH, requires_grad=True)
        assert_same(*twins("SAGEConv", aggr="max"), x, edge_index, routes=["fused"], tolerance=2e-4)


def test_leading_dimensions():
    x = torch.randn(2, NODES, 8, requires_grad=True)
    assert_same(*twins("SAGEConv", 8, aggr="max"), x, sample()[1])


def test_second_derivatives():
    x, edge_index = sample()
    weight = torch.randn(edge_index.size(1), requires_grad=True)

    def curvature(layer, *weights):
        (slope,) = torch.autograd.grad(layer(x, edge_index, *weights).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *weights])

    assert_agree(*map(curvature, twins("SAGEConv", aggr="max")))
    assert_agree(*[curvature(layer, weight) for layer in twins("GraphConv", aggr="max")])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(compiler):
    ours, stock = twins("SAGEConv", aggr="min")
    assert_same(torch.compile(ours, backend=compiler, fullgraph=True), stock, *sample(), routes=["fused"])


@each_extreme
@pytest.mark.parametrize("leading", [(), (2,)])
def test_weights(aggr, leading):
    x, edge_index = torch.randint(-2, 3, (*leading, NODES, WIDTH)).float().requires_grad_(), sample()[1]
    weight = torch.randint(-2, 3, edge_index.shape[1:]).float().requires_grad_()
    assert_same(*twins("GraphConv", aggr=aggr), x, edge_index, weight)
