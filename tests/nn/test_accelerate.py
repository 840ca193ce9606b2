import copy

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import pyg_ext
from tests.nn.twins import EDGES, LAYERS, NODES, WIDTH, assert_same, build, sample
from tests.support import assert_agree, random_edges, with_gradients

METADATA = (["user", "item"], [("user", "buys", "item"), ("item", "suits", "user"), ("user", "knows", "user")])


def accelerated(stock):
    ours = pyg_ext.accelerate(copy.deepcopy(stock))
    layers = [module for module in ours.modules() if isinstance(module, pyg.MessagePassing)]
    assert layers
    assert all(type(layer).__module__.startswith("pyg_ext.") for layer in layers)
    return ours


@pytest.mark.parametrize("name", LAYERS)
def test_a_single_layer(name):
    stock = build(pyg, name)
    ours = accelerated(stock)
    assert type(ours) is getattr(pyg_ext.nn, name)
    assert_same(ours, stock, *sample())


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GCN(WIDTH, 16, 3, 7, dropout=0.5, norm="batch_norm", jk="cat"),
        lambda: pyg.GAT(WIDTH, 15, 2, heads=3),
        lambda: pyg.GAT(WIDTH, 15, 2, 5, heads=3, v2=True),
        lambda: pyg.GraphSAGE(WIDTH, 16, 2, 7),
        lambda: pyg.GIN(WIDTH, 16, 2, 7),
        lambda: pyg.Sequential(
            "x, edge_index",
            [(pyg.GCNConv(WIDTH, 7), "x, edge_index -> x"), torch.nn.ReLU(), (pyg.LGConv(), "x, edge_index -> x")],
        ),
    ],
    ids=["GCN", "GAT", "GATv2", "GraphSAGE", "GIN", "Sequential"],
)
def test_models(make):
    stock = make().eval()
    assert_same(accelerated(stock), stock, *sample())


def test_light_gcn():
    stock = pyg.LightGCN(NODES, 16, 3)
    assert_same(accelerated(stock), stock, random_edges(NODES, EDGES), edge_weight=torch.rand(EDGES))


class Homogeneous(torch.nn.Module):
    def __init__(self, library, dropout=None):
        super().__init__()
        self.first, self.dropout = (
            library.SAGEConv(WIDTH, 7),
            dropout or getattr(library, "Dropout", torch.nn.Dropout)(),
        )
        self.second = library.GATConv((7, 7), 5, 3, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.second(self.dropout(self.first(x, edge_index).relu()), edge_index)


class Summing(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.conv = library.SAGEConv(WIDTH, 7)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def hetero_conv(library):
    names = ("SAGEConv", "GraphConv", "GCNConv")
    return pyg.HeteroConv({kind: build(library, name) for kind, name in zip(METADATA[1], names, strict=True)})


@pytest.mark.parametrize(
    ("make", "route"),
    [
        (hetero_conv, "fused"),
        (lambda library: pyg.to_hetero(Homogeneous(library).eval(), METADATA), "fused"),
        (lambda library: pyg.to_hetero_with_bases(Summing(library), METADATA, 2), "auto"),
    ],
    ids=["HeteroConv", "to_hetero", "to_hetero_with_bases"],
)
def test_heterogeneous_models(make, route):
    x = {"user": torch.randn(NODES, WIDTH), "item": torch.randn(5, WIDTH)}
    edges = {kind: random_edges(len(x[kind[0]]), 30, len(x[kind[2]])) for kind in METADATA[1]}
    stock, built = make(pyg), make(pyg_ext.nn)
    built.load_state_dict(stock.state_dict())
    expected = with_gradients(list(stock(x, edges).values()), stock.parameters())
    for ours in (built, accelerated(stock)):
        with pyg_ext.backend(route):
            assert_agree(with_gradients(list(ours(x, edges).values()), ours.parameters()), expected)


def test_to_hetero_with_our_functional_dropout():
    with pytest.warns(UserWarning, match="baked in"):  # PyG says the same of torch's
        model = pyg.to_hetero(Homogeneous(pyg_ext.nn, pyg_ext.ops.dropout), METADATA)
    x = {"user": torch.randn(NODES, WIDTH), "item": torch.randn(5, WIDTH)}
    edges = {kind: random_edges(len(x[kind[0]]), 30, len(x[kind[2]])) for kind in METADATA[1]}
    assert not torch.equal(model(x, edges)["user"], model(x, edges)["user"])


def test_parameters_hooks_mode_and_checkpoints_are_kept():
    model, (x, edge_index), calls = pyg.GCN(WIDTH, 7, 2, dropout=0.5, cached=True), sample(), []
    model.convs[0].eval().register_forward_hook(lambda *args: calls.append("forward"))
    model.convs[1].register_message_forward_hook(lambda *args: calls.append("message"))
    optimizer, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    checkpoint = copy.deepcopy(model.state_dict())
    model(x, edge_index)

    assert pyg_ext.accelerate(model) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert [conv.training for conv in model.convs] == [False, True]
    assert type(model.dropout) is pyg_ext.nn.Dropout
    assert model.convs[0]._cached_edge_index is None
    model(x, edge_index).sum().backward()
    optimizer.step()
    assert calls == ["forward", "message"] * 2
    assert not torch.equal(model.convs[0].lin.weight, checkpoint["convs.0.lin.weight"])
    pyg.GCN(WIDTH, 7, 2).load_state_dict(model.state_dict())
    model.load_state_dict(checkpoint)


def test_lazy_layers():
    model = pyg_ext.accelerate(pyg.GraphSAGE(-1, 7, 2))
    with pyg_ext.backend("fused"):
        assert model(*sample()).shape == (NODES, 7)


@pytest.mark.parametrize("while_explaining", [False, True])
def test_a_layer_that_has_been_explained(while_explaining):
    stock, (x, edge_index), mask = build(pyg, "GCNConv"), sample(), torch.randn(EDGES)
    ours = copy.deepcopy(stock)
    for layer in (ours, stock):
        set_masks(layer, mask, edge_index)
        if not while_explaining:
            clear_masks(layer)
    assert_same(pyg_ext.accelerate(ours), stock, x, edge_index, routes=["auto"])
    for layer in (ours, stock):
        clear_masks(layer)
    assert_same(ours, stock, x, edge_index)


class Mine(pyg.GCNConv):
    pass


def test_the_report_says_what_was_left_and_why():
    patched = pyg.LGConv()
    patched.forward = lambda x, edge_index: x
    model = torch.nn.ModuleDict(
        {
            "stock": pyg.GCNConv(3, 3),
            "std": pyg.SAGEConv(3, 3, aggr="std"),
            "mine": Mine(3, 3),
            "other": pyg.ChebConv(3, 3, 2),
            "ours": pyg_ext.nn.GATConv(3, 3),
            "patched": patched,
            "dropout": torch.nn.Dropout(),
            "linear": torch.nn.Linear(3, 3),
        }
    )
    decisions = []
    pyg_ext.accelerate(model, report=decisions.append)
    assert [str(decision) for decision in decisions] == [
        "swapped stock (GCNConv)",
        "swapped std (SAGEConv), and captured: the aggregation is StdAggregation, for which this layer has no kernel",
        "captured mine (Mine): it is a subclass of GCNConv, and may compute something else",
        "captured other (ChebConv): pyg_ext has no such layer",
        "left    ours (GATConv): it is from pyg_ext already",
        "captured patched (LGConv): its 'forward' has been replaced",
        "swapped dropout (Dropout)",
    ]
    assert tuple(decisions[0]) == ("stock", "GCNConv", True, None)
    assert isinstance(model["mine"], Mine)
    assert not any(isinstance(layer, pyg_ext.nn.layer.Layer) for layer in (model["mine"], patched))
    assert type(pyg.GCNConv(3, 3)).forward is not pyg_ext.nn.GCNConv.forward


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but is a list"):
        pyg_ext.accelerate([pyg.GCNConv(3, 3)])
