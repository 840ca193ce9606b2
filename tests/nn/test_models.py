import copy
from functools import partial

import pytest
import torch
import torch_geometric.nn

from pyg_ext import backend
from pyg_ext.nn import GCN
from pyg_ext.nn.models import node as models
from tests.support import assert_agree, random_edges, with_gradients

GAT = partial(models.GAT, act="elu")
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


@pytest.mark.parametrize("act", ["relu", "elu"])
def test_gat_runs_the_activation_that_it_is_told(act):
    ours, stock = GAT(FEATURES, 7, 3, 7, act=act), torch_geometric.nn.GAT(FEATURES, 7, 3, 7, act=act)
    ours.load_state_dict(stock.state_dict())
    x, names = torch.randn(NUM_NODES, FEATURES), dict(stock.named_parameters())
    actual = with_gradients(ours(x, EDGES), map(ours.get_parameter, names))
    assert_agree(actual, with_gradients(stock(x, EDGES), stock.parameters()))


@pytest.mark.parametrize("options", [{}, {"act": "tanh"}])
def test_gat_guesses_no_activation(options):
    with pytest.raises(ValueError, match=r"act='elu'.*act='relu'.*PyG"):
        models.GAT(32, 16, 2, 7, **options)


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


def by_hand(model, x, activation):
    """The model's layers, with torch's own modules between them."""
    for depth, conv in enumerate(model.convs):
        x = conv(x, EDGES) + (model.residuals[depth](x) if model.residuals else 0)
        if depth < len(model.convs) - 1:
            x = activation(model.norms[depth](x) if model.norms else x)
    return x


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize(("kind", "activation"), [(GCN, torch.relu), (GAT, torch.nn.functional.elu)])
def test_batch_norm_and_residual_are_torchs(kind, activation, batch_norm, residual):
    ours = kind(FEATURES, 7, 3, 7, batch_norm=batch_norm, residual=residual)
    assert (len(ours.norms), len(ours.residuals)) == (2 * batch_norm, 3 * residual)
    for conv in ours.convs:
        torch.nn.init.normal_(conv.bias)
    plain, x = copy.deepcopy(ours), torch.randn(NUM_NODES, FEATURES)
    for training in (True, False):
        with backend("fused"):
            actual = with_gradients(ours.train(training)(x, EDGES), ours.parameters())
        with backend("messages"):
            expected = with_gradients(by_hand(plain.train(training), x, activation), plain.parameters())
        assert_agree([*actual, *ours.buffers()], [*expected, *plain.buffers()])


def test_a_hook_may_write_into_a_layers_output():
    plain, x = GAT(FEATURES, 7, 2, 7, batch_norm=True), torch.randn(NUM_NODES, FEATURES)
    hooked = copy.deepcopy(plain)
    hooked.convs[0].register_forward_hook(lambda _, __, out: out.add_(1))  # which the norm takes out again
    assert_agree(*(with_gradients(model(x, EDGES), model.parameters()) for model in (hooked, plain)))


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("kind", [GCN, GAT])
def test_compiles_whole(kind, batch_norm):
    model, x = kind(FEATURES, 7, 2, 7, batch_norm=batch_norm), torch.randn(NUM_NODES, FEATURES)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_agree(*(with_gradients(call(x, EDGES), model.parameters()) for call in (compiled, model)))


def test_a_hook_gets_the_gradient_of_its_layers_input_unchanged():
    model, seen = GCN(FEATURES, 16, 2, 7, 0.5), []
    model.convs[1].register_full_backward_hook(lambda _, grads, __: seen.extend([grads[0], grads[0].clone()]))
    model(torch.randn(NUM_NODES, FEATURES), EDGES).sum().backward()
    assert torch.equal(*seen)


@pytest.mark.parametrize("route", ["auto", "reference"])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_recomputing_changes_no_bit(batch_norm, route):
    x, results = torch.randn(NUM_NODES, FEATURES), []
    for recompute in (False, True):
        torch.manual_seed(0)
        options = {
            "attention_dropout": 0.3,
            "batch_norm": batch_norm,
            "residual": not batch_norm,
            "recompute": recompute,
        }
        model = GAT(FEATURES, 7, 3, 7, 0.5, **options)
        with backend(route):
            out = model(x, EDGES)
        results.append([*with_gradients(out, model.parameters()), *model.buffers(), torch.rand(3)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("room", "runs"), [(10**12, 1), (10**7, 2)])
def test_layers_run_again_only_when_memory_is_short(monkeypatch, room, runs):
    monkeypatch.setattr(models, "available_bytes", lambda device: room)
    model, calls = GAT(7, 150, 2, 7), []
    model.convs[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model(torch.randn(30_000, 7), EDGES).sum().backward()
    assert len(calls) == runs
