from dataclasses import replace
from functools import partial

import pytest
import torch_geometric.nn

from pyg_ext import backend
from pyg_ext.datasets import synthetic_graph
from pyg_ext.training import demo


@pytest.fixture(scope="module")
def data():
    return synthetic_graph(500, 15_000)


@pytest.mark.parametrize("recipe", demo.RECIPES, ids=lambda recipe: recipe.model)
def test_our_models_learn_agree_with_pyg_and_need_less_memory(data, recipe, device):
    with backend("fused"):
        found = demo.compare(data, recipe, device, on_stage=print)
    assert found.ours.accuracy == found.stock.accuracy > 0.8
    assert max(found.output_difference, found.gradient_difference) < 1e-3
    edge_tensor = data.num_edges * recipe.hidden_channels * 4
    assert data.x.nbytes < found.ours.peak_bytes < edge_tensor < found.stock.peak_bytes


def test_disagreement_would_show(data, device, monkeypatch):
    monkeypatch.setattr("torch_geometric.nn.GCN", partial(torch_geometric.nn.GCN, act="tanh"))
    found = demo.compare(data, replace(demo.RECIPES[0], epochs=1), device, on_stage=print)
    assert min(found.output_difference, found.gradient_difference) > 0.05
