import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import leaky_relu
from torch_geometric.utils import scatter, softmax

import pyg_ext
from pyg_ext.ops import graph_attention
from tests.support import HEAD_SHAPES, SMALL_SHAPE, assert_agree, graphs, random_edges, with_gradients

every_route = pytest.mark.parametrize("route", ["fused", "reference"])


def leaves(sources, targets, edges, shape=SMALL_SHAPE, **kind):
    shapes = [(sources, *shape), (sources, shape[0]), (targets, shape[0]), (edges, shape[0])]
    return [torch.randn(shape, **kind).requires_grad_() for shape in shapes]


def weighted_sum(value, weights, edge_index, targets):
    return scatter(weights.unsqueeze(2) * value[edge_index[0]], edge_index[1], 0, targets)


@every_route
@given(graphs(bipartite=True), st.sampled_from(HEAD_SHAPES), st.sampled_from([0.2, -0.5]), st.booleans())
def test_against_pyg_softmax(device, route, graph, shape, slope, with_edge):
    edge_index, sources, targets = graph[0].to(device), *graph[1:]
    value, source, target, edge = inputs = leaves(sources, targets, edge_index.size(1), shape, device=device)
    scores = source[edge_index[0]] + target[edge_index[1]] + edge * with_edge
    weights = softmax(leaky_relu(scores, slope), edge_index[1], num_nodes=targets)
    expected = weighted_sum(value, weights, edge_index, targets), weights
    edge = edge if with_edge else None
    with pyg_ext.backend(route):
        actual = graph_attention(value, source, target, edge_index, edge, slope, return_weights=True)
    assert_agree(with_gradients(actual, inputs), with_gradients(expected, inputs))


def test_gradcheck_with_dropout(device):
    edge_index = random_edges(6, 20, 4).to(device)

    def run(value, source, target, edge):
        torch.manual_seed(1)
        with pyg_ext.backend("fused"):
            return graph_attention(value, source, target, edge_index, edge, dropout=0.3, return_weights=True)

    inputs = leaves(6, 4, 20, dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True, nondet_tol=1e-12)


@every_route
def test_dropout_applies_only_in_training(device, route):
    edge_index, (value, source, target, _) = random_edges(50, 4000).to(device), leaves(50, 50, 0, device=device)
    with pyg_ext.backend(route):
        out, dropped = graph_attention(value, source, target, edge_index, dropout=0.6, return_weights=True)
        _, whole = graph_attention(value, source, target, edge_index, dropout=0.6, training=False, return_weights=True)
    assert (whole > 0).all()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.6, abs=0.02)
    assert_agree([dropped, out], [whole * (dropped != 0) / 0.4, weighted_sum(value, dropped, edge_index, 50)])


@every_route
def test_a_target_whose_edges_are_all_hidden_gets_zeros(device, route):
    edge_index = torch.tensor([[0, 1, 0, 1], [0, 0, 1, 1]], device=device)
    value, source, target, _ = leaves(2, 2, 0, device=device)
    hidden = torch.tensor([-torch.inf, -torch.inf, -torch.inf, 1e4], device=device).unsqueeze(1).expand(4, 3)
    with pyg_ext.backend(route):
        out = graph_attention(value, source, target, edge_index, hidden)
    expected = torch.stack([torch.zeros_like(value[0]), value[1]])
    assert_agree(with_gradients(out, [value, source, target]), with_gradients(expected, [value, source, target]))


@every_route
@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"value": torch.ones(4, 15)}, ValueError, r"'value' must have shape \[sources, heads, channels\]"),
        ({"score_src": torch.ones(3, 3)}, ValueError, r"'score_src' must have shape \[sources=4, heads=3\]"),
        ({"score_dst": torch.ones(4, 1)}, ValueError, r"'score_dst' must have shape \[targets, heads=3\]"),
        ({"score_dst": torch.ones(2, 3)}, IndexError, "holds 2, but there are 2 target nodes"),
        ({"score_dst": None}, TypeError, "'score_dst' must be a tensor"),
        ({"score_edge": torch.ones(2, 3)}, ValueError, r"'score_edge' must have shape \[edges=3, heads=3\]"),
        ({"score_src": torch.ones(4, 3, device="meta")}, ValueError, "'score_src' is on meta"),
        ({"edge_index": torch.tensor([[0, 1], [1, 2], [2, 3]])}, ValueError, r"edge_index.t\(\)"),
        ({"dropout": 1.5}, ValueError, "'dropout' is a probability"),
    ],
)
def test_bad_input(route, change, error, text):
    value, source, target, _ = leaves(4, 4, 0)
    edge_index = torch.tensor([[0, 1, 3], [1, 2, 2]])
    arguments = {"value": value, "score_src": source, "score_dst": target, "edge_index": edge_index, **change}
    with pyg_ext.backend(route), pytest.raises(error, match=text):
        graph_attention(**arguments)
