import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot

import pyg_ext
from pyg_ext.ops import aggregate
from tests.support import WIDTHS, assert_agree, graphs, random_edges, with_gradients


@pytest.mark.parametrize("route", ["fused", "reference"])
@given(graphs(bipartite=True), st.sampled_from(WIDTHS), st.sampled_from(["sum", "mean"]), st.booleans(), st.booleans())
def test_against_incidence_matrices(device, route, graph, width, reduce, weighted, with_features):
    edge_index, sources, targets = graph[0].to(device), *graph[1:]

    def leaf(*shape):
        return torch.randn(*shape, device=device, requires_grad=True)

    x, count = leaf(sources, width), edge_index.size(1)
    weight, features = leaf(count) if weighted else None, leaf(count, width) if with_features else None
    leaves, enters = one_hot(edge_index[0], sources).float(), one_hot(edge_index[1], targets).float().T
    messages = (leaves @ x + features).relu() if with_features else leaves @ x
    expected = (enters * weight if weighted else enters) @ messages
    if reduce == "mean":
        expected = expected / enters.sum(1, keepdim=True).clamp(min=1)
    with pyg_ext.backend(route):
        actual = aggregate(x, edge_index, weight, features, reduce, targets)
    inputs = [part for part in (x, weight, features) if part is not None]
    assert_agree(with_gradients(actual, inputs), with_gradients(expected, inputs))


def test_gradcheck(device):
    edge_index = random_edges(6, 20, 4).to(device)
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device).requires_grad_() for shape in [(6, 7), 20, (20, 7)]
    ]

    def run(x, weight, features):
        with pyg_ext.backend("fused"):
            return aggregate(x, edge_index, weight, features, "mean", 4)

    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True, nondet_tol=1e-12)


def test_no_loop_is_added_and_duplicates_count():
    x, edge_index = torch.tensor([[1.0], [10.0], [100.0]]), torch.tensor([[0, 0, 1], [1, 1, 1]])
    assert aggregate(x, edge_index).flatten().tolist() == [0, 12, 0]
    assert aggregate(x, edge_index, torch.tensor([[1], [2], [3]]), reduce="mean").flatten().tolist() == [0, 11, 0]


@pytest.mark.parametrize("route", ["fused", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"x": torch.ones(4)}, ValueError, r"'x' must have shape \[nodes, features\]"),
        ({"x": torch.ones(4, 7, dtype=torch.long)}, ValueError, "'x' must be floating-point"),
        ({"x": [[1.0]]}, TypeError, "'x' must be a tensor"),
        ({"x": torch.ones(4, 7).to_sparse()}, ValueError, "'x' must be dense"),
        ({"edge_index": torch.eye(2, dtype=torch.long).to_sparse()}, ValueError, "'edge_index' must be dense"),
        ({"edge_index": torch.tensor([[0, 4], [1, 1]])}, IndexError, "holds 4, but there are 4 nodes"),
        ({"edge_index": torch.tensor([[0, 1], [1, -1]])}, IndexError, "holds -1"),
        ({"edge_index": torch.ones(2, 3)}, ValueError, "must hold integers"),
        ({"num_targets": 2}, IndexError, "holds 2, but there are 2 target nodes"),
        ({"num_targets": -1}, ValueError, "Got -1 nodes"),
        ({"num_targets": 2**31}, ValueError, r"2\*\*31 - 1"),
        ({"edge_weight": torch.ones(2)}, ValueError, r"'edge_weight' must have shape \[edges=3\]"),
        ({"edge_attr": torch.ones(3, 1)}, ValueError, r"'edge_attr' must have shape \[edges=3, features=7\]"),
        ({"edge_attr": torch.ones(3, 7, device="meta")}, ValueError, "'edge_attr' is on meta"),
        ({"reduce": "max"}, ValueError, "'reduce' must be 'sum' or 'mean'"),
    ],
)
def test_bad_input(route, change, error, text):
    arguments = {"x": torch.ones(4, 7), "edge_index": torch.tensor([[0, 1, 3], [1, 2, 2]]), **change}
    with pyg_ext.backend(route), pytest.raises(error, match=text):
        aggregate(**arguments)
