"""Which edges are drawn, and how often."""

import math

import pytest
import torch
from scipy.stats import chisquare
from torch_geometric.data import Data

from pyg_ext.loader import NeighborLoader
from tests.loader.graphs import LEVEL, as_lists, attributed, exact_chances, fit
from tests.support import torch_threads


def draws(degree, fanout, count, weight=None, calls=1, **options):
    """Edge ids `[count, fanout]`, drawn for as many copies of a star's centre, in that many `calls`."""
    star = torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.long)])
    data = Data(edge_index=star, num_nodes=degree + 1, weight=weight)
    options |= {"batch_size": count // calls, "weight_attr": None if weight is None else "weight"}
    return torch.cat([batch.e_id for batch in NeighborLoader(data, [fanout], [0] * count, **options)]).view(count, -1)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(("degree", "fanout"), [(5, 1), (7, 3), (5, 4), (19, 3)])
def test_every_set_of_edges_has_its_uniform_chance(degree, fanout, replace):
    assert fit(draws(degree, fanout, 60_000, replace=replace), exact_chances([1] * degree, fanout, replace)) > LEVEL


def test_the_test_sees_a_small_bias():
    assert fit(draws(7, 3, 60_000, torch.tensor([1.1, 1, 1, 1, 1, 1, 1])), exact_chances([1] * 7, 3, False)) < LEVEL


@pytest.mark.parametrize(("degree", "fanout"), [(5_000, 15), (1_000, 300)])
def test_each_edge_of_a_hub_is_as_likely(degree, fanout):
    rows = draws(degree, fanout, 4_000)
    assert (rows.sort().values.diff() > 0).all()
    # Draws without replacement vary less than independent ones, by this factor.
    counts = rows.flatten().bincount(minlength=degree).double()
    rescaled = counts.mean() + (counts - counts.mean()) * math.sqrt((degree - 1) / (degree - fanout))
    assert LEVEL < chisquare(rescaled).pvalue < 1 - LEVEL


@pytest.mark.parametrize("calls", [1, 600], ids=["nodes", "batches"])
def test_successive_draws_are_independent(calls):
    pairs = draws(3, 1, 600 if calls > 1 else 60_000, calls=calls).view(-1, 2)
    assert chisquare((3 * pairs[:, 0] + pairs[:, 1]).bincount(minlength=9)).pvalue > LEVEL


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanout", [1, 2, 4])
def test_weighted_draws_follow_their_weights(fanout, replace):
    weights = [0, 3.0, 1.0, 0, 2.0, 1.5, 4.0, 0]
    rows = draws(len(weights), fanout, 60_000, torch.tensor(weights), replace=replace)
    assert fit(rows, exact_chances(weights, fanout, replace)) > LEVEL


def test_weightless_edges_come_last_and_evenly():
    assert (
        fit(draws(4, 2, 6_000, torch.tensor([0, 0, 1e-30, 0])), dict.fromkeys([(0, 2), (1, 2), (2, 3)], 1 / 3)) > LEVEL
    )
    assert fit(draws(4, 2, 6_000, torch.zeros(4), replace=True), exact_chances([1] * 4, 2, True)) > LEVEL


def test_weights_belong_to_edge_ids():
    data = Data(edge_index=torch.tensor([[1, 2, 3, 4], [2, 0, 2, 0]]), num_nodes=5, w=torch.tensor([1, 0, 0, 1]))
    assert NeighborLoader(data, [1], weight_attr="w")([0, 2]).e_id.tolist() == [3, 0]


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"disjoint": True}, {"weight_attr": "weight"}], ids=str)
def test_batches_follow_the_seed_and_not_the_threads(options):
    data = attributed(3_000, 90_000)
    data.weight = torch.rand(data.num_edges)
    loader = NeighborLoader(data, [12, 4], batch_size=1_200, shuffle=True, **options)

    def first_batch(seed, threads):
        torch.manual_seed(seed)
        with torch_threads(threads):
            return as_lists(next(iter(loader)))

    assert first_batch(1, threads=1) == first_batch(1, threads=3) != first_batch(2, threads=1)
