"""Outputs and gradients against PyG's own layers, quirks included."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

import pyg_ext
from tests.nn.twins import (
    ATTENTION,
    EDGES,
    LAYERS,
    NODES,
    NORMALIZED,
    ROOTED,
    ROUTES,
    WIDTH,
    assert_same,
    build,
    results,
    sample,
    twins,
)
from tests.support import HEAD_SHAPES, WIDTHS, assert_agree, graphs, random_edges

pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR", "ignore:The usage of `scatter")
every_layer = pytest.mark.parametrize("name", LAYERS)

flag = st.booleans()
ATTENTION_OPTIONS = {
    "concat": flag,
    "negative_slope": st.sampled_from([0.2, 0.0, -0.5, 1.5]),
    "add_self_loops": flag,
    "edge_dim": st.sampled_from([None, 1, 7]),
    "fill_value": st.sampled_from(["mean", "add", "max", 0.5, torch.tensor([2.0])]),
    "bias": flag,
    "residual": flag,
}
OPTIONS = {
    "GCNConv": {"improved": flag, "add_self_loops": st.sampled_from([None, False]), "normalize": flag, "bias": flag},
    "LGConv": {"normalize": flag},
    "GATConv": ATTENTION_OPTIONS,
    "GATv2Conv": {**ATTENTION_OPTIONS, "share_weights": flag},
    "SAGEConv": {"normalize": flag, "root_weight": flag, "project": flag, "bias": flag},
    "GINConv": {"eps": st.just(0.3), "train_eps": flag},
    "GraphConv": {"bias": flag},
}


@every_layer
@given(data=st.data())
def test_any_graph_shape_and_options(device, name, data):
    draw = data.draw
    is_pair = name not in NORMALIZED and draw(flag)
    edge_index, sources, targets = draw(graphs(bipartite=is_pair))
    options = draw(st.fixed_dictionaries({**OPTIONS[name], "aggr": st.sampled_from(["add", "mean", "max"])}))
    if sources == targets and draw(flag):
        options["flow"] = "target_to_source"
    width = draw(st.sampled_from(WIDTHS[1:]))
    # Each option of attention compiles for each shape. The dense algebra's tests cover the other shapes.
    out = draw(st.sampled_from(HEAD_SHAPES[:2] if name in ATTENTION else WIDTHS[1:]))
    has_two_widths = name in (*ATTENTION, "SAGEConv", "GraphConv") and draw(flag)
    ours, stock = twins(name, (width, width) if has_two_widths else width, out, **options)

    def leaf(*shape):
        return (torch.rand(*shape, device=device) + 0.1).requires_grad_()

    x, kwargs = torch.randn(sources, width, device=device, requires_grad=True), {}
    if is_pair and name != "GATv2Conv" and draw(flag):
        x, kwargs = (x, None), {"size": (sources, targets)}
    elif is_pair:
        x = (x, torch.randn(targets, width, device=device, requires_grad=True))
    if name in ATTENTION:
        kwargs["return_attention_weights"] = draw(flag) or None  # PyG 2.7 takes False for True
        if options["edge_dim"] and (targets <= sources or not options["add_self_loops"]):  # else PyG crashes
            kwargs["edge_attr"] = leaf(edge_index.size(1), options["edge_dim"])
    elif name in (*NORMALIZED, "GraphConv") and draw(flag):
        kwargs["edge_weight"] = leaf(edge_index.size(1))
        if device.type == "cuda":  # where PyG takes any one of a node's loops
            kwargs["edge_weight"].detach()[edge_index[0] == edge_index[1]] = 0.7
    routes = ["auto"] if options["aggr"] == "max" else ROUTES
    assert_same(ours.to(device), stock.to(device), x, edge_index.to(device), routes=routes, tolerance=2e-4, **kwargs)


def matrix_of(edge_index, values, shape, layout):
    return torch.sparse_coo_tensor(edge_index.flip(0), values, shape).coalesce().to_sparse(layout=layout)


@every_layer
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_sparse_adjacency(device, name, layout, aggr):
    options = {"improved": True} if name == "GCNConv" else {}
    ours, stock = (layer.to(device) for layer in twins(name, aggr=aggr, **options))
    x, edge_index = (part.to(device) for part in sample())
    adj = matrix_of(edge_index, torch.rand(EDGES, device=device), (NODES, NODES), layout)
    kwargs = {"return_attention_weights": True} if name in ATTENTION else {}
    if name in (*NORMALIZED, "GraphConv"):
        kwargs["edge_weight"] = torch.rand(adj._nnz(), device=device)  # ignored
    assert_same(ours, stock, x, adj, **kwargs)


@pytest.mark.parametrize("name", [*ATTENTION, *ROOTED])
def test_rectangular_adjacency(name):
    adj = matrix_of(random_edges(12, 40, 5), torch.rand(40), (5, 12), torch.sparse_csr)
    assert_same(*twins(name), (sample()[0], torch.randn(5, WIDTH, requires_grad=True)), adj)


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("loops", [True, False])
def test_edge_features_inside_an_adjacency(name, loops):
    x, edge_index = sample()
    adj = torch.sparse_coo_tensor(edge_index.flip(0), torch.randn(EDGES, 7), (NODES, NODES, 7)).coalesce()
    assert_same(*twins(name, edge_dim=7, add_self_loops=loops), x, adj)


@pytest.mark.parametrize("name", ["GCNConv", "GraphConv"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("route", ROUTES)
def test_learnable_adjacency(name, layout, route):
    (ours, stock), (x, edge_index) = twins(name), sample()
    values = torch.rand(EDGES, requires_grad=True)
    expected = results(stock, x, matrix_of(edge_index, values, (NODES, NODES), torch.sparse_csr), leaves=[values])
    with pyg_ext.backend(route):
        assert_agree(results(ours, x, matrix_of(edge_index, values, (NODES, NODES), layout), leaves=[values]), expected)


@every_layer
def test_csr_adjacency_that_repeats_entries(name):
    x, edge_index = sample()
    adj = EdgeIndex(edge_index, sparse_size=(NODES, NODES)).sort_by("row")[0].to_sparse_csr()
    assert_same(*twins(name), x, adj)


@every_layer
def test_uncoalesced_and_csc_adjacencies(name):
    (ours, stock), (x, edge_index) = twins(name), sample()
    uncoalesced = torch.sparse_coo_tensor(edge_index, torch.rand(EDGES), (NODES, NODES))
    expected = results(stock, x, uncoalesced.coalesce())
    with pyg_ext.backend("fused"):
        assert_agree(results(ours, x, uncoalesced), expected)
        assert_agree(results(ours, x, uncoalesced.to_sparse_csc()), expected)


@pytest.mark.parametrize("part", ["crow_indices", "col_indices"])
def test_a_csr_adjacency_that_is_written_to(part):
    (ours, stock), x = twins("GraphConv"), torch.randn(3, WIDTH)
    adj = torch.sparse_csr_tensor([0, 1, 2, 2], [0, 1], [1.0, 2.0], (3, 3))
    before = ours(x, adj)
    getattr(adj, part)().numpy()[1] = 2
    assert not torch.allclose(before, ours(x, adj))
    assert_same(ours, stock, x, adj)


@pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")
@every_layer
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_sparse_tensor(name, weighted, aggr):
    ours, stock = twins(name, aggr=aggr, **({"improved": True} if name == "GCNConv" else {}))
    x, edge_index = sample()
    adj = SparseTensor.from_edge_index(edge_index, torch.rand(EDGES) if weighted else None, (NODES, NODES))
    if name in ATTENTION:
        adj = adj.coalesce()
        actual, expected = (layer(x, adj, return_attention_weights=True)[1] for layer in (ours, stock))
        assert_agree(list(actual.coo()), list(expected.coo()))
    assert_same(ours, stock, x, adj)


@every_layer
@pytest.mark.parametrize(
    "convert",
    [
        lambda index: index.T.contiguous().T,
        lambda index: EdgeIndex(index, sparse_size=(NODES, NODES)),
        lambda index: EdgeIndex(index, sparse_size=(NODES, NODES)).sort_by("col")[0],
    ],
    ids=["strided", "EdgeIndex", "sorted EdgeIndex"],
)
def test_forms_of_edge_index(name, convert):
    x, edge_index = sample()
    assert_same(*twins(name), x, convert(edge_index))


@every_layer
@pytest.mark.parametrize("route", ROUTES)
def test_int32_indices(device, name, route):
    ours, stock = (layer.to(device) for layer in twins(name))
    x, edge_index = (part.to(device) for part in sample())
    with pyg_ext.backend(route):
        assert_agree(results(ours, x, edge_index.int()), results(stock, x, edge_index))


def test_edge_index_gives_the_number_of_targets():
    edge_index = EdgeIndex(random_edges(NODES, EDGES, 5), sparse_size=(NODES, 5))
    assert_same(*twins("SAGEConv"), (sample()[0], None), edge_index)


@every_layer
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("route", ROUTES)
def test_sparse_features(device, name, layout, route):
    ours, stock = (layer.to(device) for layer in twins(name))
    edge_index = random_edges(NODES, EDGES).to(device)
    x = torch.randn(NODES, WIDTH, device=device).relu().requires_grad_()
    expected = results(stock, x, edge_index)
    expected[1] = expected[1] * (x != 0)
    with pyg_ext.backend(route):
        actual = results(ours, x.to_sparse(layout=layout), edge_index, leaves=[x])
    actual[1] = actual[1] * (x != 0)
    assert_agree(actual, expected)


@every_layer
def test_strided_features(name):
    x = torch.randn(2 * WIDTH, NODES, requires_grad=True)[::2].T
    assert_same(*twins(name), x, random_edges(NODES, EDGES))


@every_layer
@pytest.mark.parametrize("nodes", [0, 3])
def test_no_edges_and_no_nodes(device, name, nodes):
    x = torch.randn(nodes, WIDTH, device=device, requires_grad=True)
    ours, stock = (layer.to(device) for layer in twins(name))
    assert_same(ours, stock, x, torch.empty(2, 0, dtype=torch.long, device=device))


@pytest.mark.parametrize("name", [*NORMALIZED, "GraphConv"])
def test_weights_as_a_column(name):
    assert_same(*twins(name), *sample(), torch.rand(EDGES, 1, requires_grad=True))


def test_float64_weights_promote_the_output():
    assert_same(*twins("GCNConv", 7, 16), *sample(7), torch.rand(EDGES, dtype=torch.float64), tolerance=1e-5)


def test_integer_features_and_weights():
    x, edge_index = sample()
    assert_same(*twins("GraphConv"), x, edge_index, torch.randint(5, (EDGES,)))
    assert_same(*twins("GINConv"), torch.randint(5, (NODES, WIDTH)), edge_index, routes=["auto"])


@pytest.mark.parametrize("name", [*NORMALIZED, *ROOTED])
@pytest.mark.parametrize("out", [7, 47])
def test_batched_features(device, name, out):
    x = torch.randn(2, 3, NODES, WIDTH, device=device, requires_grad=True)
    ours, stock = (layer.to(device) for layer in twins(name, WIDTH, out))
    assert_same(ours, stock, x, random_edges(NODES, EDGES).to(device))


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("route", ROUTES)
def test_batched_features_in_attention(name, route):
    (ours, stock), x, edge_index = twins(name), torch.randn(3, NODES, WIDTH), random_edges(NODES, EDGES)
    each = [stock(part, edge_index, return_attention_weights=True) for part in x]
    with pyg_ext.backend(route):
        out, (looped, weights) = ours(x, edge_index, return_attention_weights=True)
        assert ours(x[:0], edge_index).shape == (0, *out.shape[1:])
    assert_agree([out, weights], [torch.stack([a for a, _ in each]), torch.stack([b[1] for _, b in each])])
    assert torch.equal(looped, each[0][1][0])


def test_nodes_in_another_dimension():
    x = torch.randn(NODES, 3, WIDTH, requires_grad=True)
    assert_same(*twins("SAGEConv", node_dim=0), x, random_edges(NODES, EDGES), routes=["auto"])


@pytest.mark.parametrize("name", ["GCNConv", *ATTENTION, "SAGEConv", "GraphConv"])
def test_lazy_width(name):
    x, edge_index = sample()
    outputs = []
    for library in (pyg_ext.nn, pyg):
        torch.manual_seed(0)
        layer = build(library, name, -1, **({"residual": True} if name in ATTENTION else {}))
        with pyg_ext.backend("fused"):
            outputs.append([layer(x, edge_index), *results(layer, x, edge_index)])
    assert_agree(*outputs)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GCNConv", {"normalize": False}),
        ("GCNConv", {"add_self_loops": False, "flow": "target_to_source"}),
        ("GCNConv", {"aggr_module": pyg.MeanAggregation()}),
        ("GCNConv", {"aggr": "max"}),  # only sparse adjacencies read this one
        ("GATConv", {"negative_slope": 0.7, "add_self_loops": False}),
        ("GATv2Conv", {"share_weights": True, "bias": None}),
        ("SAGEConv", {"root_weight": False, "normalize": True}),
        ("SAGEConv", {"fuse": False}),
    ],
)
def test_options_changed_after_construction(name, changes):
    layers, (x, edge_index) = twins(name), sample()
    for layer in layers:
        layer(x, edge_index)
        for option, value in changes.items():
            setattr(layer, option, value)
    assert_same(*layers, x, edge_index)
    if "flow" not in changes:
        adj = matrix_of(edge_index, torch.rand(EDGES), (NODES, NODES), torch.sparse_csr)
        assert_same(*layers, x, adj, routes=["auto"])


@every_layer
def test_decomposed_layers(name):
    ours, stock = twins(name)
    ours.decomposed_layers = 2
    assert_same(ours, stock, *sample(), routes=["auto"])


@pytest.mark.parametrize("aggr", ["lstm", ["mean", "std"], "softmax"])
def test_other_aggregations(aggr):
    x, edge_index = sample()
    assert_same(*twins("SAGEConv", aggr=aggr), x, edge_index[:, edge_index[1].argsort()], routes=["auto"])


def test_a_bipartite_graph_against_the_flow():
    x = (sample()[0], torch.randn(5, WIDTH, requires_grad=True))
    assert_same(*twins("GATConv", flow="target_to_source"), x, random_edges(5, EDGES, NODES), routes=["auto"])


@pytest.mark.parametrize("name", [*ATTENTION, *ROOTED])
def test_a_pair_of_equal_sizes_against_the_flow(name):
    x, edge_index = sample()
    assert_same(*twins(name, flow="target_to_source"), (x, sample()[0]), edge_index)


def test_gat_without_edge_dim_ignores_edge_features():
    assert_same(*twins("GATConv"), *sample(), torch.rand(EDGES))


@pytest.mark.parametrize("name", ATTENTION)
def test_edge_features_as_a_vector(name):
    assert_same(*twins(name, edge_dim=1), *sample(), torch.rand(EDGES, requires_grad=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SAGEConv", {}), ("SAGEConv", {"bias": False}), ("GraphConv", {}), ("GINConv", {"eps": 0.3, "train_eps": True})],
)
@pytest.mark.parametrize("learns_x", [True, False])
def test_square_layers(name, options, learns_x):
    layers, (x, edge_index) = twins(name, WIDTH, WIDTH, **options), sample()
    args = (x.requires_grad_(learns_x), edge_index, *([torch.rand(EDGES)] if name == "GraphConv" else []))
    assert_same(*layers, *args, routes=["fused", "reference"])
    with torch.no_grad():
        assert_agree(*(layer(*args) for layer in layers))


@every_layer
def test_float64(name):
    assert_same(*(layer.double() for layer in twins(name, 7)), *sample(7, torch.float64))


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(device, name, dtype):
    ours, stock = (layer.to(device, dtype) for layer in twins(name))
    x, edge_index = (part.to(device) for part in sample(dtype=dtype))
    expected = results(stock.float(), x.float(), edge_index)
    for route in ROUTES:
        with pyg_ext.backend(route):
            actual = results(ours, x, edge_index)
        assert {part.dtype for part in actual} == {dtype}
        assert_agree(actual, expected, 0.02 if dtype == torch.float16 else 0.1)


@every_layer
@pytest.mark.parametrize("route", ROUTES)
def test_half_precision_sums_in_float32(device, name, route):
    ours, stock = (layer.to(device, torch.bfloat16) for layer in twins(name))
    x = torch.rand(1, WIDTH, device=device).bfloat16().repeat(3000, 1)  # in bfloat16, 256 + 1 is 256
    edge_index = torch.stack([torch.arange(3000), torch.zeros(3000, dtype=torch.long)]).to(device)
    edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    with pyg_ext.backend(route):
        assert_agree(ours(x, edge_index)[0], stock.float()(x.float(), edge_index)[0])


@every_layer
def test_autocast(device, name):
    ours, stock = (layer.to(device) for layer in twins(name))
    x, edge_index = (part.to(device) for part in sample())
    layers = [torch.autocast(device.type, torch.bfloat16)(layer) for layer in (ours, stock)]
    for wrapped, layer in zip(layers, (ours, stock), strict=True):
        wrapped.parameters = layer.parameters
    assert_same(*layers, x, edge_index, tolerance=0.05)


@every_layer
def test_writing_into_the_output(name):
    ours, stock = twins(name)
    for layer in (ours, stock):
        layer.register_forward_hook(lambda module, args, out: out.mul_(2).relu_())
    assert_same(ours, stock, *sample())


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GAT, pyg.GraphSAGE, pyg.GIN])
def test_training_has_the_same_loss_at_every_step(device, kind):
    stock = kind(7, 15 if kind is pyg.GAT else 7, 2, **({"heads": 3} if kind is pyg.GAT else {}))
    stock.to(device, torch.float64)
    x, labels = torch.randn(40, 7, dtype=torch.float64, device=device), torch.randint(7, (40,), device=device)
    edge_index, losses = random_edges(40, 100).to(device), []
    for model in (pyg_ext.accelerate(copy.deepcopy(stock)), stock):
        optimizer, history = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(100):
            optimizer.zero_grad()
            with pyg_ext.backend("fused"):
                loss = torch.nn.functional.cross_entropy(model(x, edge_index), labels)
            loss.backward()
            optimizer.step()
            history.append(loss.detach())
        losses.append(torch.stack(history))
    assert losses[0][-1] < 0.8 * losses[0][0]
    assert_agree(*losses, tolerance=1e-6)


@pytest.mark.parametrize("name", ATTENTION)
def test_edge_features_with_a_spare_dimension(name):
    x, edge_index = sample()
    assert_same(*twins(name, edge_dim=7), x, edge_index, torch.randn(edge_index.size(1), 1, 7, requires_grad=True))
