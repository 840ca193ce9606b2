"""No batch holds anything later than its seed, and what is earlier is drawn fairly."""

from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling

from pyg_ext.loader import LinkNeighborLoader, NeighborLoader
from tests.loader.graphs import LEVEL, RATES, as_lists, assert_typed_part_of, exact_chances, fit, ratings
from tests.loader.oracle import described, typed_graph
from tests.support import torch_threads

OPTIONS = st.fixed_dictionaries(
    {
        "num_neighbors": st.lists(st.sampled_from([-1, 1, 2, 3]), min_size=1, max_size=4),
        "temporal_strategy": st.sampled_from(["uniform", "last"]),
        "subgraph_type": st.sampled_from(["directional", "induced"]),
        "replace": st.booleans(),
    }
)


def assert_no_leak(batch, limits, seeds):
    """`seeds` counts them by type. They alone may be later, since the user chose them."""
    for name, store in batch.node_items():
        if "time" in store:
            assert (store.time <= limits[store.batch])[seeds.get(name, 0) :].all()
    for (source, _, target), store in batch.edge_items():
        if "edge_index" in store:
            trees = batch[target].batch[store.edge_index[1]]
            assert torch.equal(trees, batch[source].batch[store.edge_index[0]])
            assert "time" not in store or (store.time <= limits[trees]).all()
            assert "time" not in batch[source] or (batch[source].time[store.edge_index[0]] <= limits[trees]).all()


@settings(max_examples=120)
@given(st.integers(0, 2**32).map(Random), st.sampled_from(["nodes", "edges"]), OPTIONS)
def test_no_hop_of_a_node_sees_the_future(random, times, options):
    data = typed_graph(random, times)
    kind = random.choice(data.edge_types)[2]
    seeds, limits = torch.randint(data[kind].num_nodes, (12,)), torch.randint(-4, 9, (12,))
    loader = NeighborLoader(
        data, input_nodes=(kind, seeds), input_time=limits, time_attr="time", batch_size=7, shuffle=True, **options
    )
    for batch in loader:
        assert_typed_part_of(batch, data)
        assert torch.equal(batch[kind].seed_time, limits[batch[kind].input_id])
        assert_no_leak(batch, batch[kind].seed_time, {kind: batch[kind].batch_size})


@settings(max_examples=80)
@given(
    st.integers(0, 2**32).map(Random),
    st.sampled_from(["nodes", "edges"]),
    OPTIONS,
    st.sampled_from([None, ("binary", 1), ("binary", 0.3), ("binary", 2.5), ("triplet", 2)]),
)
def test_no_hop_of_a_link_or_its_negatives_sees_the_future(random, times, options, negatives):
    data = typed_graph(random, times)
    key = random.choice(data.edge_types)
    links, limits = (
        torch.stack([torch.randint(data[end].num_nodes, (6,)) for end in key[::2]]),
        torch.randint(-4, 9, (6,)),
    )
    for end, ids in zip(key[::2], links, strict=True):
        limits = limits.maximum(data[end].time[ids]) if "time" in data[end] else limits
    options |= {"time_attr": "time", "neg_sampling": negatives, "batch_size": 6}
    (batch,) = LinkNeighborLoader(data, edge_label_index=(key, links), edge_label_time=limits, **options)
    assert_typed_part_of(batch, data)
    assert_no_leak(batch, limits, {})


def star(times, on):
    """Node 0 has an edge from each other one."""
    edge_index = torch.stack([torch.arange(1, len(times) + 1), torch.zeros(len(times), dtype=torch.long)])
    time = torch.tensor([0, *times] if on == "nodes" else times)
    return Data(edge_index=edge_index, time=time, num_nodes=len(times) + 1)


@pytest.mark.parametrize("on", ["nodes", "edges"])
@pytest.mark.parametrize("replace", [False, True])
def test_every_set_of_earlier_edges_has_its_uniform_chance(on, replace):
    times, count = [7, 2, 5, 9, 5, 1, 6, 3, -2], 30_000
    options = {"time_attr": "time", "replace": replace, "batch_size": count}
    (batch,) = NeighborLoader(star(times, on), [3], [0] * count, torch.full((count,), 5), **options)
    assert fit(batch.e_id.view(count, 3), exact_chances([int(time <= 5) for time in times], 3, replace)) > LEVEL


@pytest.mark.parametrize("on", ["nodes", "edges"])
@pytest.mark.parametrize("scale", [1, 2**59])
def test_last_takes_the_latest_up_to_and_with_the_seeds_time(on, scale):
    data, limits = star([time * scale + 1 for time in [7, 2, 5, 9, -1]], on), torch.tensor([5, 5, -9, 9]) * scale
    limits[0] += 1
    batch = NeighborLoader(data, [2], [0] * 4, limits, time_attr="time", temporal_strategy="last")([0, 1, 2, 3])
    assert (batch.e_id.tolist(), batch.edge_index[1].tolist()) == ([1, 2, 4, 1, 2, 0], [0, 0, 1, 1, 3, 3])


def test_a_seed_without_a_time_takes_its_nodes():
    data = star([-1, 0, 1], "nodes")
    assert as_lists(NeighborLoader(data, [-1], time_attr="time")([0]), ["n_id", "batch"]) == {
        "n_id": [0, 1, 2],
        "batch": [0, 0, 0],
    }


@pytest.mark.parametrize("convert", [torch.Tensor.int, torch.Tensor.numpy, lambda time: time[:, None]])
def test_other_forms_of_times(convert):
    data = star([3, 1, 2], "edges")
    data.time = convert(data.time)
    assert NeighborLoader(data, [-1], [0], convert(torch.tensor([2])), time_attr="time")([0]).e_id.tolist() == [1, 2]


@pytest.mark.parametrize("weight", [None, torch.tensor([2.0, 9, 0, 1, 5, 3])])
def test_negatives_are_drawn_fairly_among_the_nodes_that_exist(weight):
    """Most nodes come later, where drawing again and again would give up."""
    data, count = Data(time=torch.tensor([4, 8, 1, 2, 6, 4] + [50] * 994), num_nodes=1000), 6_000
    chances = torch.ones(6) if weight is None else weight
    negatives = NegativeSampling(
        "triplet", 2, dst_weight=None if weight is None else torch.cat([weight, torch.ones(994)])
    )
    links, limits = torch.full((2, count), 2), torch.tensor([4, 8]).repeat(count // 2)
    (batch,) = LinkNeighborLoader(
        data, [], links, None, limits, time_attr="time", neg_sampling=negatives, batch_size=count
    )
    for limit in (4, 8):
        seen = batch.n_id[batch.dst_neg_index[limits == limit]].flatten().bincount(minlength=6).double()
        allowed = (data.time[:6] <= limit) & (chances > 0)
        assert seen[:6][allowed].sum() == count
        expected = chances[allowed].double()
        assert chisquare(seen[allowed], count * expected / expected.sum()).pvalue > LEVEL


def test_batches_follow_the_seed_and_not_the_threads():
    data = ratings(edges=3_000)
    options = {"edge_label_time": data[RATES].time, "time_attr": "time", "neg_sampling": "binary", "batch_size": 100}
    loader = LinkNeighborLoader(data, [8, 4], RATES, shuffle=True, **options)

    def first_batch(seed, threads):
        torch.manual_seed(seed)
        with torch_threads(threads):
            return described(next(iter(loader)))

    assert first_batch(1, threads=1) == first_batch(1, threads=3) != first_batch(2, threads=1)
