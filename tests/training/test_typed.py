"""Sampled training on a typed graph."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.transforms import ToUndirected

import pyg_ext
from pyg_ext.datasets import load
from pyg_ext.training import Recipe, Trainer, fit
from tests.commands import run
from tests.ogb_files import write_ogb
from tests.support import assert_agree

EXACT = Recipe(hidden_channels=16, dropout=0.0, heads=2, symmetrize=True, fanout=(-1, -1))


@pytest.fixture
def data(tmp_path):
    write_ogb(tmp_path, "ogbn-mag")
    return load("ogbn-mag", tmp_path)


def stock_logits(model, data):
    """PyG's own layers with the model's weights, on the whole graph."""
    x = data.x_dict | dict(zip(model.embedded, model.embeddings, strict=True))
    for layer in model.convs:
        out = {kind: root(x[kind]) for kind, root in zip(layer.kinds, layer.roots, strict=True)}
        assert set(layer.relations) == {relation for relation in data.edge_types if relation[2] in out}
        for relation, ours in zip(layer.relations, layer.relation_convs, strict=True):
            if isinstance(ours, pyg.GATConv):
                shape = ours.in_channels, ours.out_channels, ours.heads, ours.concat
                stock = pyg.GATConv(*shape, add_self_loops=False, bias=False)
            else:
                stock = pyg.SAGEConv(ours.in_channels, ours.out_channels, root_weight=False, bias=False)
            inputs = (x[relation[0]], x[relation[2]]), data[relation].edge_index
            out[relation[2]] = out[relation[2]] + torch.func.functional_call(
                stock, dict(ours.named_parameters()), inputs
            )
        x = {kind: getattr(F, model.activation)(rows) for kind, rows in out.items()}
    return out["paper"]


@pytest.mark.parametrize(("kind", "layers", "symmetrize"), [("gcn", 3, True), ("gcn", 2, False), ("gat", 2, True)])
def test_full_fanout_is_stock_pyg_on_the_whole_graph(kind, layers, symmetrize, data, monkeypatch):
    monkeypatch.setattr("pyg_ext.training.tasks.sampled.layerwise.VALUES_IN_CHUNK", 16 * 800)
    data["institution"].x = torch.randn(5, 3)
    recipe = replace(EXACT, model=kind, num_layers=layers, fanout=(-1,) * layers, symmetrize=symmetrize)
    trainer, papers = Trainer(data, recipe), data["paper"]
    model, task = trainer.model, trainer.task
    expected = stock_logits(model, ToUndirected()(data.clone()) if symmetrize else data)
    losses = [F.cross_entropy(expected[mask], papers.y[mask]) for mask in (papers.train_mask, papers.val_mask)]
    with pyg_ext.backend("fused" if symmetrize else "auto"):
        (loss,) = task.losses(model)
        assert_agree(*([each, *torch.autograd.grad(each, [*model.parameters()])] for each in (loss, losses[0])))
        assert_agree([task.logits(model.eval()), model(data.x_dict, data.edge_index_dict)], [expected] * 2)
        assert task.evaluate(model).valid_loss == pytest.approx(losses[1].item(), rel=1e-5)


@pytest.mark.parametrize("model", ["gcn", "gat"])
def test_every_weight_has_a_gradient_even_where_a_batch_lacks_a_type(model, data):
    """Several ranks need that."""
    trainer = Trainer(data, replace(EXACT, model=model, fanout=(1, 1), batch_size=1, dropout=0.5))
    gradients = torch.autograd.grad(next(trainer.task.losses(trainer.model)), [*trainer.model.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_it_learns_through_nodes_without_features(data):
    del data["paper", "cites", "paper"]
    data["paper"].x.zero_()
    assert fit(data, replace(EXACT, fanout=(4, 2), batch_size=60, epochs=15, learning_rate=0.03)).best.test > 0.8


def test_the_command_trains_mag_repeatably(data, tmp_path):
    line = ["train", "ogbn-mag", "--root", str(tmp_path), "--hidden-channels", "16", "--json"]
    first, second = (json.loads(run(*line).stdout) for _ in range(2))
    assert (first["metric"], first["published"], first["valid"]) == ("accuracy", None, second["valid"])
    assert "trained on by sampling" in run(*line, "--fanout", "0", status=1).stderr
    assert "batch_norm does not apply to typed graphs" in run(*line, "--batch-norm", status=1).stderr


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data["paper"].pop("train_mask"), "Exactly one type"),
        (lambda data: data["paper"].pop("val_mask"), r"data\['paper'\].val_mask is missing"),
        (lambda data: data["writes"].edge_index[0].fill_(50), "writes.*50"),
        (lambda data: data["venue", "has", "paper"].update(data["writes"].to_dict()), "the type 'venue'"),
    ],
)
def test_bad_data_is_named(edit, message, data):
    edit(data)
    with pytest.raises((ValueError, IndexError), match=message):
        fit(data, EXACT)
