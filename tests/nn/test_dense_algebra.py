"""The layers against their formulas, written with dense matrices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import leaky_relu

import pyg_ext
from pyg_ext.nn import GATConv, GATv2Conv, GCNConv
from tests.nn.twins import ATTENTION, LAYERS, ROUTES, WIDTH, build, randomized, results
from tests.support import HEAD_SHAPES, SMALL_SHAPE, WIDTHS, assert_agree, graphs, random_edges, with_gradients

every_route = pytest.mark.parametrize("route", ROUTES)


def matrix(edge_index, nodes, weight=None):
    """Rows are targets, and duplicates add up."""
    weight = torch.ones(edge_index.size(1), device=edge_index.device) if weight is None else weight
    return weight.new_zeros(nodes, nodes).index_put((edge_index[1], edge_index[0]), weight, accumulate=True)


def with_unit_loops(adj):
    eye = torch.eye(adj.size(-1), device=adj.device)
    return adj * (1 - eye) + eye


def dense_gcn(layer, x, adj):
    degree = adj.sum(-1, keepdim=True)
    normalized = adj / (degree * degree.mT).sqrt() if layer.norm == "sym" else adj / degree
    return normalized @ x @ layer.lin.weight.T + layer.bias


def dense_attention(layer, x, counts):
    """The output, and the attention `[..., target, source, head]`."""

    def by_head(lin):
        return torch.nn.functional.linear(x, lin.weight, lin.bias).unflatten(-1, (layer.heads, -1))

    if isinstance(layer, GATv2Conv):
        h = by_head(layer.lin_l)
        scores = (leaky_relu(by_head(layer.lin_r).unsqueeze(-3) + h.unsqueeze(-4), 0.2) * layer.att).sum(-1)
    else:
        h = by_head(layer.lin)
        of_target, of_source = (h * layer.att_dst).sum(-1), (h * layer.att_src).sum(-1)
        scores = leaky_relu(of_target.unsqueeze(-2) + of_source.unsqueeze(-3), 0.2)
    attention = (scores + counts.log().unsqueeze(-1)).softmax(-2)
    heads = torch.einsum("...ijh,...jhc->...ihc", attention, h)
    return (heads.flatten(-2) if layer.concat else heads.mean(-2)) + layer.bias, attention


@every_route
@given(graphs(), st.sampled_from(WIDTHS), st.sampled_from(WIDTHS), st.sampled_from(["sym", "mean"]), st.booleans())
def test_gcn(device, route, graph, width, out, norm, weighted):
    edge_index, nodes, _ = graph
    layer = randomized(GCNConv(width, out, norm=norm)).to(device)
    x = torch.randn(nodes, width, device=device, requires_grad=True)
    edge_index, weights = edge_index.to(device), []
    if weighted:  # a loop would keep its weight
        edge_index = edge_index[:, edge_index[0] != edge_index[1]]
        weights = [torch.rand(edge_index.size(1), device=device, requires_grad=True)]
    expected = dense_gcn(layer, x, with_unit_loops(matrix(edge_index, nodes, *weights)))
    with pyg_ext.backend(route):
        actual = results(layer, x, edge_index, *weights)
    assert_agree(actual, with_gradients(expected, [x, *weights, *layer.parameters()]))


@every_route
@pytest.mark.parametrize("name", ATTENTION)
@given(graphs(), st.sampled_from(HEAD_SHAPES), st.booleans())
def test_attention(device, route, name, graph, shape, concat):
    edge_index, nodes = graph[0].to(device), graph[1]
    layer = randomized(build(pyg_ext.nn, name, WIDTH, shape, concat=concat)).to(device)
    x = torch.randn(nodes, WIDTH, device=device, requires_grad=True)
    expected = dense_attention(layer, x, with_unit_loops(matrix(edge_index, nodes)))
    with pyg_ext.backend(route):
        out, ((source, target), weights) = layer(x, edge_index, return_attention_weights=True)
    attention = torch.zeros_like(expected[1]).index_put((target, source), weights, accumulate=True)
    inputs = [x, *layer.parameters()]
    assert_agree(with_gradients((out, attention), inputs), with_gradients(expected, inputs))


@every_route
@pytest.mark.parametrize("norm", ["sym", "mean"])
def test_gcn_on_a_dense_batch(device, route, norm):
    layer = randomized(GCNConv(WIDTH, 7, norm=norm)).to(device)
    x = torch.randn(3, 9, WIDTH, device=device, requires_grad=True)
    adj = torch.rand(3, 9, 9, device=device) * (torch.rand(3, 9, 9, device=device) < 0.3)
    adj.requires_grad_()  # the zeros have a gradient too
    looped = torch.where(torch.diag_embed(adj.diagonal(dim1=1, dim2=2) == 0), 1.0, adj)
    with pyg_ext.backend(route):
        actual = results(layer, x, adj)
        assert_agree(layer(x, adj.detach()), actual[0])
    assert_agree(actual, with_gradients(dense_gcn(layer, x, looped), [x, adj, *layer.parameters()]))


@every_route
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_attention_on_a_dense_batch(device, route, name, dtype):
    layer = randomized(build(pyg_ext.nn, name)).to(device)
    x = torch.randn(3, 9, WIDTH, device=device, requires_grad=True)
    mask = torch.rand(3, 9, 9, device=device) < 0.3
    with pyg_ext.backend(route):
        actual = results(layer, x, (mask * 2.5).to(dtype), return_attention_weights=True)
    expected = dense_attention(layer, x, with_unit_loops(mask.float()))
    assert_agree(actual, with_gradients(expected, [x, *layer.parameters()]))


@pytest.mark.parametrize("name", ["GCNConv", *ATTENTION])
def test_a_dense_batch_gives_the_same_with_its_loops(name):
    layer, x = build(pyg_ext.nn, name), torch.randn(2, 9, WIDTH)
    adj = (torch.rand(1, 9, 9) < 0.3) * (1 - torch.eye(9))
    assert_agree(layer(x, adj), layer(x, (adj + torch.eye(9)).repeat(2, 1, 1)))


def test_a_dense_batch_takes_edge_features():
    layer, x, adj = build(pyg_ext.nn, "GATConv", edge_dim=7), torch.randn(2, 9, WIDTH), torch.rand(2, 9, 9) < 0.3
    features = torch.randn(2, 9, 9, 7)
    each = [layer(x[b], adj[b].nonzero().T.flip(0), features[b][adj[b]]) for b in range(2)]
    assert_agree(layer(x, adj, features), torch.stack(each))


@pytest.mark.parametrize("route", ["fused", "messages"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradcheck(device, route, name):
    options = {"edge_dim": 7, "dropout": 0.3} if name in ATTENTION else {}
    layer = randomized(build(pyg_ext.nn, name, 7, **options)).to(device, torch.float64)
    edge_index = random_edges(6, 20).unique(dim=1).to(device)
    shapes = {"GATConv": [(7,)], "GATv2Conv": [(7,)], "SAGEConv": [], "GINConv": []}.get(name, [()])
    per_edge = [torch.rand(edge_index.size(1), *shape, dtype=torch.float64, device=device) + 0.5 for shape in shapes]
    names, parameters = [key for key, _ in layer.named_parameters()], list(layer.parameters())

    def run(x, *rest):
        torch.manual_seed(1)  # the same dropout each time
        state = dict(zip(names, rest[len(per_edge) :], strict=True))
        with pyg_ext.backend(route):
            return torch.func.functional_call(layer, state, (x, edge_index, *rest[: len(per_edge)]))

    inputs = [x.requires_grad_() for x in (torch.randn(6, 7, dtype=torch.float64, device=device), *per_edge)]
    slack = 0.0 if device.type == "cpu" else 1e-12  # scatter has no fixed order on a GPU
    assert torch.autograd.gradcheck(run, [*inputs, *parameters], fast_mode=True, nondet_tol=slack)
    assert torch.autograd.gradgradcheck(run, [*inputs, *parameters], fast_mode=True, nondet_tol=slack)


@every_route
@pytest.mark.parametrize(("norm", "expected"), [("sym", [1, 2 / 2 + 1 / 2**0.5, 4]), ("mean", [1, 1.5, 4])])
def test_degrees_count_the_self_loop(route, norm, expected):
    layer = GCNConv(1, 1, norm=norm)
    torch.nn.init.ones_(layer.lin.weight)
    with pyg_ext.backend(route):
        out = layer(torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[0], [1]]))  # node 2 is isolated
    assert_agree(out.squeeze(1), torch.tensor(expected))


def single_heads(layer, x, edge_index):
    for head, weight in enumerate(layer.lin.weight.chunk(layer.heads)):
        single = GATConv(WIDTH, layer.out_channels, bias=False)
        vectors = {name: getattr(layer, name)[:, head : head + 1] for name in ("att_src", "att_dst")}
        single.load_state_dict({"lin.weight": weight, **vectors})
        with pyg_ext.backend("reference"):
            out = single(x, edge_index)
        yield out


@every_route
def test_concatenated_heads_each_have_the_full_width(route):
    layer, x, edge_index = build(pyg_ext.nn, "GATConv"), torch.randn(9, WIDTH), random_edges(9, 30)
    with pyg_ext.backend(route):
        out = layer(x, edge_index)
    assert out.shape == (9, SMALL_SHAPE[0] * SMALL_SHAPE[1])
    assert_agree(out, torch.cat(list(single_heads(layer, x, edge_index)), dim=1))


@every_route
def test_the_average_is_over_heads_not_features(route):
    layer, x, edge_index = GATConv(WIDTH, 8, heads=8, concat=False), torch.randn(9, WIDTH), random_edges(9, 30)
    with pyg_ext.backend(route):
        assert_agree(layer(x, edge_index), sum(single_heads(layer, x, edge_index)) / 8)


@every_route
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_dropout_comes_after_the_softmax(device, route, name):
    layer = build(pyg_ext.nn, name, dropout=0.25, bias=False).to(device)
    x, edge_index = torch.randn(200, WIDTH, device=device), random_edges(200, 4000).to(device)
    with pyg_ext.backend(route):
        out, ((source, target), dropped) = layer(x, edge_index, return_attention_weights=True)
        _, (_, whole) = layer.eval()(x, edge_index, return_attention_weights=True)
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_agree(dropped, whole * kept / 0.75)
    h = (layer.lin if name == "GATConv" else layer.lin_l)(x).unflatten(1, SMALL_SHAPE)
    assert_agree(out, torch.zeros_like(h).index_add(0, target, dropped.unsqueeze(2) * h[source]).flatten(1))


@every_route
def test_value_dropout_leaves_the_scores_alone(device, route):
    layer = build(pyg_ext.nn, "GATConv", value_dropout=0.25).to(device)
    x = torch.randn(400, WIDTH, device=device)
    edge_index = random_edges(20, 100).to(device)  # the other nodes hear only themselves
    with pyg_ext.backend(route):
        dropped, (_, weights) = layer(x, edge_index, return_attention_weights=True)
        whole, (_, expected_weights) = layer.eval()(x, edge_index, return_attention_weights=True)
    assert_agree(weights, expected_weights)
    kept = dropped[20:] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_agree(dropped[20:], whole[20:] * kept / 0.75)
