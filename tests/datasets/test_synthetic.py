import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.utils import degree, homophily, is_undirected

from pyg_ext.datasets import synthetic_graph


@given(st.integers(1, 9), st.integers(0, 40), st.integers(0, 50), st.floats(0, 1), st.integers(0, 99))
def test_any_size_gives_a_valid_graph(num_classes, extra_nodes, num_pairs, share, seed):
    num_nodes = num_classes + extra_nodes
    data = synthetic_graph(num_nodes, 2 * num_pairs, 3, num_classes, share, seed)
    assert data.validate()
    assert (data.x.shape, data.edge_index.shape) == ((num_nodes, 3), (2, 2 * num_pairs))
    assert is_undirected(data.edge_index, num_nodes=num_nodes)
    assert data.y.unique().tolist() == list(range(num_classes))
    assert (data.train_mask.int() + data.val_mask + data.test_mask == 1).all()


def test_the_seed_alone_decides():
    state = torch.get_rng_state()
    first, again, other = (synthetic_graph(100, 400, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    for key, value in first.items():
        assert torch.equal(value, again[key])
        assert not torch.equal(value, other[key])


@pytest.mark.parametrize("share", [0.0, 0.6, 1.0])
def test_neighbours_share_a_class_as_often_as_asked(share):
    data = synthetic_graph(5000, 100_000, num_classes=4, homophily=share)
    assert homophily(data.edge_index, data.y) == pytest.approx(share + (1 - share) / 4, abs=0.01)


def test_there_are_hubs_and_they_are_spread_over_the_ids():
    degrees = degree(synthetic_graph(5000, 100_000).edge_index[1], 5000)
    assert degrees.max() > 30 * degrees.median()
    assert 1500 < degrees.topk(100).indices.float().mean() < 3500


@pytest.mark.parametrize(
    "wrong", [{"num_edges": 7}, {"num_edges": -2}, {"num_classes": 11}, {"homophily": 2}, {"num_features": 0}]
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        synthetic_graph(**{"num_nodes": 10, "num_edges": 20} | wrong)
