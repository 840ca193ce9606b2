from dataclasses import replace

import pytest
import torch
from torch_geometric.utils import to_dense_adj, to_undirected

from pyg_ext.datasets import synthetic_graph
from pyg_ext.training import Recipe, fit
from pyg_ext.training.tasks.few_labels import Smoothed, drop_nodes, inconsistency
from tests.support import assert_agree, random_edges, with_gradients


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo])
def test_whole_rows_are_dropped_and_the_rest_scaled(layout):
    x = torch.rand(4000, 3) + 1
    dropped = drop_nodes(x if layout == torch.strided else x.to_sparse(), 0.75)
    assert dropped.layout == layout
    kept = dropped.to_dense().any(dim=1)
    assert_agree(dropped.to_dense()[kept], 4 * x[kept])
    assert kept.float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_inconsistency_follows_its_formula():
    passes = [torch.randn(20, 5, requires_grad=True) for _ in range(3)]
    probabilities = [logits.softmax(dim=1) for logits in passes]
    sharp = (sum(probabilities) / 3).detach() ** (1 / 0.4)
    expected = sum(((each - sharp / sharp.sum(1, keepdim=True)) ** 2).sum() for each in probabilities) / (3 * 20)
    assert_agree(with_gradients(inconsistency(passes, 0.4), passes), with_gradients(expected, passes))


def test_smoothing_is_the_mean_of_powers_of_the_adjacency():
    edge_index, x = to_undirected(random_edges(20, 60)), torch.randn(20, 7)
    adjacency = to_dense_adj(edge_index, max_num_nodes=20)[0]
    scale = adjacency.sum(1).rsqrt().nan_to_num(posinf=0)
    expected = sum((scale[:, None] * adjacency * scale).matrix_power(hops) @ x for hops in range(4)) / 4
    assert_agree(Smoothed(lambda x, edge_index: x, 3)(x, edge_index), expected)


@pytest.mark.parametrize("change", [{"node_dropout": 0.5}, {"passes": 2}, {"consistency": 1.0}, {"smoothing_hops": 2}])
def test_each_setting_reaches_the_training(change):
    data, recipe = synthetic_graph(100, 600), Recipe(hidden_channels=16, epochs=2)
    assert not torch.allclose(fit(data, replace(recipe, **change)).logits, fit(data, recipe).logits, atol=1e-4)
