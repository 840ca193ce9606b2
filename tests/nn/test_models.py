import pytest
import torch
import torch_geometric.nn

from pyg_ext import backend
from pyg_ext.nn import GAT, GCN
from tests.support import assert_agree, random_edges, with_gradients

NUM_NODES, FEATURES = 30, 40
EDGES = random_edges(NUM_NODES, 150)


def twins(name, num_layers):
    if name == "gcn":
        shape = (FEATURES, 16, num_layers, 7)
        return GCN(*shape), torch_geometric.nn.GCN(*shape)
    shape = (FEATURES, 64, num_layers, 8)
    return GAT(*shape, heads=8, out_heads=8), torch_geometric.nn.GAT(*shape, heads=8, act="elu")


@pytest.mark.parametrize("route", ["fused", "messages"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("name", "num_layers"), [("gcn", 1), ("gcn", 3), ("gat", 1), ("gat", 3)])
def test_agrees_with_pygs_model(name, num_layers, sparse, route):
    ours, stock = twins(name, num_layers)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(NUM_NODES, FEATURES).relu()
    graph = (EDGES, torch.rand(EDGES.size(1))) if name == "gcn" else (EDGES,)
    names = [name for name, _ in stock.named_parameters()]
    with backend(route):
        actual = with_gradients(ours(x.to_sparse() if sparse else x, *graph), map(ours.get_parameter, names))
    assert_agree(actual, with_gradients(stock(x, *graph), stock.parameters()))


@pytest.mark.parametrize(
    ("model", "option"),
    [(GCN, "dropout"), (GCN, "input_dropout")]
    + [(GAT, option) for option in ("dropout", "input_dropout", "attention_dropout", "value_dropout")],
)
def test_each_dropout_acts_in_training_only(model, option):
    plain, dropping = model(FEATURES, 7, 2, 7), model(FEATURES, 7, 2, 7, **{option: 0.5})
    dropping.load_state_dict(plain.state_dict())
    x = torch.randn(NUM_NODES, FEATURES)
    assert not torch.allclose(dropping(x, EDGES), plain(x, EDGES), atol=0.01)
    assert_agree(dropping.eval()(x, EDGES), plain(x, EDGES))


def test_reset_parameters_draws_every_layer_again():
    model = GCN(FEATURES, 16, 3, 7)
    before = [conv.lin.weight.clone() for conv in model.convs]
    model.reset_parameters()
    assert not any(torch.equal(conv.lin.weight, old) for conv, old in zip(model.convs, before, strict=True))


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="num_layers"):
        GCN(4, 4, 0, 4)
    with pytest.raises(ValueError, match=r"hidden_channels \(10\).*heads \(4\)"):
        GAT(4, 10, 2, 4, heads=4)
