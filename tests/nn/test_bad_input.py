"""Where PyG crashes, gives NaN or uses stale data, we give the right answer or an error that names the cause."""

import pytest
import torch
from torch_geometric import nn as pyg

import pyg_ext
from pyg_ext.nn import GATConv, GCNConv
from tests.nn.twins import (
    ATTENTION,
    EDGES,
    LAYERS,
    NODES,
    NORMALIZED,
    ROUTES,
    WIDTH,
    assert_same,
    build,
    results,
    sample,
    twins,
)
from tests.support import assert_agree, random_edges

every_layer = pytest.mark.parametrize("name", LAYERS)
WEIGHTED = (*NORMALIZED, "GraphConv")


@pytest.fixture(params=ROUTES)
def _route(request):
    with pyg_ext.backend(request.param):
        yield


every_route = pytest.mark.usefixtures("_route")


@every_route
@every_layer
@pytest.mark.parametrize(("edge", "value"), [((0, 4), 4), ((-1, 2), -1), ((9, 9), 9)])
def test_index_out_of_range(device, name, edge, value):
    edge_index = torch.tensor([(0, 1), edge], device=device).T
    with pytest.raises(IndexError, match=f"holds {value}, but there are 4 nodes"):
        build(pyg_ext.nn, name).to(device)(torch.randn(4, WIDTH, device=device), edge_index)


@every_route
@pytest.mark.parametrize(("name", "options"), [("GCNConv", {}), ("GATConv", {"edge_dim": 1, "fill_value": "max"})])
def test_index_out_of_range_with_edge_values(name, options):
    with pytest.raises(IndexError, match="holds 9, but there are 4 nodes"):
        build(pyg_ext.nn, name, **options)(torch.randn(4, WIDTH), torch.tensor([[0, 9], [1, 9]]), torch.ones(2))


@every_route
def test_sparse_adjacency_out_of_range():
    layer, x = GCNConv(WIDTH, 7), torch.randn(2, WIDTH)
    with pytest.raises(IndexError, match="holds 7, but there are 2 nodes"):
        layer(x, torch.sparse_csr_tensor([0, 1, 2], [0, 7], [1.0, 1.0], (2, 2), check_invariants=False))
    with pytest.raises(ValueError, match="must never fall"):
        layer(x, torch.sparse_csr_tensor([0, 5, 2], [0, 1], [1.0, 1.0], (2, 2), check_invariants=False))


@every_route
@every_layer
def test_malformed_edge_index(name):
    layer, (x, edge_index) = build(pyg_ext.nn, name), sample()
    with pytest.raises(ValueError, match=r"'edge_index' must have shape \[2, E\].*edge_index.t\(\)"):
        layer(x, edge_index.T)
    with pytest.raises(ValueError, match=r"'edge_index' must hold integers.*edge_index.long\(\)"):
        layer(x, edge_index.float())
    with pytest.raises(TypeError, match="'edge_index' must be a tensor"):
        layer(x, edge_index.tolist())
    with pytest.raises(ValueError, match=r"'edge_index' is on meta.*edge_index.to\('cpu'\)"):
        layer(x, edge_index.to("meta"))
    with pytest.raises(ValueError, match=r"'x' holds 12 source nodes, but its shape is \[5, 5\]"):
        layer(x, torch.eye(5).to_sparse())
    with pytest.raises(ValueError, match="'x' holds 12 target nodes, but the graph has 5"):
        layer(x, torch.ones(5, NODES).to_sparse())
    with pytest.raises(ValueError, match="needs flow='source_to_target'"):
        build(pyg_ext.nn, name, flow="target_to_source")(x, torch.eye(NODES).to_sparse())


@every_route
@pytest.mark.parametrize("name", WEIGHTED)
def test_malformed_weights(name):
    layer, (x, edge_index) = build(pyg_ext.nn, name), sample()
    with pytest.raises(ValueError, match=r"'edge_weight' must have shape \[edges=60\], but has \[59\]"):
        layer(x, edge_index, torch.ones(EDGES - 1))
    with pytest.raises(ValueError, match="'edge_weight' is on meta"):
        layer(x, edge_index, torch.ones(EDGES, device="meta"))
    with pytest.raises(TypeError, match="'edge_weight' must be a tensor"):
        layer(x, edge_index, [1.0] * EDGES)


@every_route
@pytest.mark.parametrize("name", ATTENTION)
def test_malformed_edge_features(name):
    layer, (x, edge_index) = build(pyg_ext.nn, name, edge_dim=7), sample()
    with pytest.raises(ValueError, match=r"'edge_attr' must have shape \[edges=60, features\], but has \[59, 7\]"):
        layer(x, edge_index, torch.ones(EDGES - 1, 7))
    with pytest.raises(ValueError, match=r"'edge_attr' has 1 features, but the layer takes 7.*edge_dim=1"):
        layer(x, edge_index, torch.ones(EDGES))
    with pytest.raises(ValueError, match="must be coalesced"):
        layer(x, torch.sparse_coo_tensor(edge_index, torch.ones(EDGES), (NODES, NODES)), torch.ones(EDGES, 7))


@every_route
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "LGConv"])
def test_malformed_features(name):
    layer, (x, edge_index) = build(pyg_ext.nn, name), sample()
    with pytest.raises(ValueError, match=r"'x' has 7 features, but the layer takes 16.*in_channels=7"):
        layer(x[:, :7], edge_index)
    with pytest.raises(ValueError, match=r"'x' is torch.float64, but the layer is torch.float32"):
        layer(x.double(), edge_index)
    with pytest.raises(ValueError, match=r"'x' must have shape .* but has \[12\]"):
        layer(x[:, 0], edge_index)
    (layer.nn if name == "GINConv" else layer).to("meta")
    with pytest.raises(ValueError, match="'x' is on cpu, but the layer is on meta"):
        layer(x, edge_index)


def test_malformed_pairs_and_batches():
    x, edge_index = sample()
    with pytest.raises(ValueError, match="for a bipartite graph, use SAGEConv"):
        GCNConv(WIDTH, 7)((x, x), edge_index)
    with pytest.raises(ValueError, match=r"pass x=\(x_source, x_target\)"):
        build(pyg_ext.nn, "GATv2Conv")((x, None), edge_index)
    with pytest.raises(ValueError, match="built with 'edge_dim'"):
        build(pyg_ext.nn, "GATv2Conv")(x, edge_index, torch.ones(EDGES))
    with pytest.raises(ValueError, match="'size' says 5 target nodes, but 'x' holds 12"):
        GATConv(WIDTH, 7)(x, edge_index, size=(NODES, 5))
    with pytest.raises(TypeError, match="'x' must be a tensor or a pair"):
        GATConv(WIDTH, 7)(None, edge_index)
    with pytest.raises(ValueError, match=r"edge_index.flip\(0\)"):
        build(pyg_ext.nn, "SAGEConv", flow="target_to_source")((x, x[:5]), random_edges(5, 9, NODES))
    with pytest.raises(ValueError, match=r"must have shape \[1, 12, 12\] to match 'x'"):
        GATConv(WIDTH, 7)(x[None], torch.ones(1, 5, 5))
    with pytest.raises(ValueError, match="pass no 'edge_weight'"):
        GCNConv(WIDTH, 7)(x[None], torch.ones(1, NODES, NODES), torch.ones(EDGES))


def test_bad_options():
    with pytest.raises(ValueError, match="'norm' must be 'sym' or 'mean'"):
        GCNConv(3, 3, norm="both")
    with pytest.raises(ValueError, match="needs normalize=True"):
        GCNConv(3, 3, normalize=False, norm="mean")
    with pytest.raises(ValueError, match="'value_dropout' is a probability"):
        GATConv(3, 3, value_dropout=1.5)
    with pytest.raises(ValueError, match="'dropout' is a probability"):
        GATConv(WIDTH, 3, dropout=-0.1)(*sample())
    with pytest.raises(NotImplementedError, match=r"use torch\.compile"):
        torch.jit.script(GCNConv(3, 3))


@every_route
def test_cached_uses_the_graph_that_was_passed():
    (ours, stock), (x, edge_index) = twins("GCNConv", 7), sample(7)
    ours.cached = True
    weight = torch.rand(EDGES, requires_grad=True)
    for graph in (edge_index, edge_index, random_edges(NODES, EDGES, seed=1)):
        assert_agree(results(ours, x, graph, weight), results(stock, x, graph, weight))
    assert_agree(ours.double()(x.double(), edge_index), stock.double()(x.double(), edge_index))


@every_layer
def test_a_graph_that_is_written_to(name):
    (ours, stock), (x, edge_index) = twins(name), sample()
    ours(x, edge_index)
    edge_index.numpy()[1, :9] = 7  # torch does not see this write
    assert_same(ours, stock, x, edge_index)


@every_layer
def test_training_after_inference_on_the_same_graph(name):
    (ours, stock), (x, edge_index) = twins(name, aggr="mean"), sample()
    with torch.inference_mode():
        ours(x, edge_index)
    assert_same(ours, stock, x, edge_index)


@every_route
@pytest.mark.parametrize("name", NORMALIZED)
def test_negative_degree(device, name):
    layer, x = build(pyg_ext.nn, name).to(device), torch.randn(4, WIDTH, device=device)
    edge_index, weight = torch.tensor([[0, 1], [1, 2]], device=device), torch.tensor([1.0, -3.0], device=device)
    with pytest.raises(ValueError, match="into node 2 sum to -"):
        layer(x, edge_index, weight)


@every_route
@pytest.mark.parametrize("name", NORMALIZED)
def test_zero_degree_has_a_finite_gradient(name):
    ours, stock = twins(name, **({"add_self_loops": False} if name == "GCNConv" else {}))
    edge_index = torch.tensor([[0, 1, 2, 1], [1, 0, 0, 2]])
    weight = torch.tensor([1.0, 2.0, 1.0, 0.0], requires_grad=True)
    x = torch.randn(3, WIDTH)
    actual = results(ours, x, edge_index, weight)
    assert_agree(actual[0], stock(x, edge_index, weight))
    assert all(part.isfinite().all() for part in actual)


@every_route
@pytest.mark.parametrize("name", ATTENTION)
def test_edge_features_with_more_targets_than_sources(name):
    ours, stock = twins(name, edge_dim=7)
    x, edge_index = (torch.randn(5, WIDTH), torch.randn(NODES, WIDTH)), random_edges(5, EDGES, NODES)
    features = torch.randn(EDGES, 7)
    kept = edge_index[0] != edge_index[1]
    means = [features[kept & (edge_index[1] == node)].mean(0).nan_to_num() for node in range(5)]
    looped = torch.cat([edge_index[:, kept], torch.arange(5).repeat(2, 1)], dim=1)
    stock.add_self_loops = False
    assert_agree(ours(x, edge_index, features), stock(x, looped, torch.cat([features[kept], torch.stack(means)])))


@pytest.mark.parametrize("width", [WIDTH, -1])
def test_checkpoint_of_older_pyg(width):
    stock = torch.nn.ModuleList([build(pyg, "GATConv")])
    state = stock.state_dict()
    state["0.lin_src.weight"] = state.pop("0.lin.weight")
    state["0.lin_dst.weight"] = state["0.lin_src.weight"].clone()
    ours = torch.nn.ModuleList([build(pyg_ext.nn, "GATConv", width)])
    ours.load_state_dict(state)
    assert "0.lin_src.weight" in state
    assert_same(ours[0], stock[0], *sample())
    state["0.lin_dst.weight"] += 1
    with pytest.raises(ValueError, match="differ, but this layer has one projection"):
        ours.load_state_dict(state)


@every_layer
def test_the_same_seed_gives_the_same_bits(device, name):
    options = {"dropout": 0.5, "edge_dim": 7} if name in ATTENTION else {}
    layer = build(pyg_ext.nn, name, **options).to(device)
    x, edge_index = torch.randn(500, WIDTH, device=device, requires_grad=True), random_edges(500, 20_000).to(device)
    shapes = [(7,)] if name in ATTENTION else [()] if name in WEIGHTED else []
    per_edge = [torch.rand(20_000, *shape, device=device, requires_grad=True) for shape in shapes]
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        with pyg_ext.backend("fused"):
            runs.append(results(layer, x, edge_index.clone(), *per_edge))
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))


@pytest.mark.parametrize(("targets", "width", "target"), [(0, 7, 5), (4, 0, 9), (4, 0, -1)])
def test_a_bad_target_is_named_even_if_the_result_is_empty(targets, width, target):
    layer = pyg_ext.nn.GINConv(torch.nn.Identity(), aggr="mean")
    with pytest.raises(IndexError, match=f"holds {target}"):
        layer((torch.randn(4, width), torch.randn(targets, width)), torch.tensor([[0], [target]]))


@every_route
def test_weights_that_are_wider_than_the_layer_are_blamed():
    with pytest.raises(ValueError, match=r"'edge_weight' is torch.float64, but the layer is torch.float32"):
        twins("GraphConv")[0](*sample(), torch.rand(EDGES, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"'edge_index' is torch.float64, but the layer is torch.float32"):
        twins("SAGEConv")[0](sample()[0], torch.eye(NODES, dtype=torch.float64).to_sparse_csr())
