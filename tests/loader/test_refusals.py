"""Bad and unsupported input gets an error that names its cause."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NodeSamplerInput

from pyg_ext.loader import LinkNeighborLoader, NeighborLoader, NeighborSampler
from tests.loader.graphs import RATED, RATES, attributed, ratings

EDGES = torch.tensor([[1, 2, 0], [0, 0, 1]])


def small(**changes):
    return Data(**{"edge_index": EDGES, "num_nodes": 3} | changes)


def csr(*columns):
    return {"csr": tuple(map(np.array, columns))}


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (small(), {"num_neighbors": {RATES: [1]}}, ValueError, "names the edge type .*'rates'.* has no types"),
        (small(), {"input_nodes": "user"}, ValueError, "names the node type 'user', but the graph has no types"),
        (small(), {"time_attr": "time"}, ValueError, "'time_attr' is 'time', but 'data' has only"),
        (small(), {"input_time": torch.zeros(3)}, ValueError, "'time_attr' is not set"),
        (small(), {"temporal_strategy": "first"}, ValueError, "'temporal_strategy' must be"),
        (small(t=torch.ones(3)), {"time_attr": "t"}, ValueError, "'t' must hold integer times, but is torch.float32"),
        (small(t=np.zeros(3, "datetime64[s]")), {"time_attr": "t"}, ValueError, "'t' must hold integer times"),
        (small(t=np.ma.masked_equal([0, 1, 2], 1)), {"time_attr": "t"}, ValueError, "'t' has 1 missing times"),
        (small(t=np.array([0, 1, 2**64 - 1], "uint64")), {"time_attr": "t"}, ValueError, f"'t' holds {2**64 - 1}"),
        (small(t=torch.arange(4)), {"time_attr": "t"}, ValueError, "each of 3 nodes or 3 edges, but has 4"),
        (small(edge_t=EDGES[0]), {"time_attr": "edge_t"}, ValueError, "no 'edge_t' of their own, so 'input_time'"),
        (small(t=EDGES[0]), {"time_attr": "t", "weight_attr": "t"}, ValueError, "can't be combined"),
        (small(t=EDGES[0]), {"time_attr": "t", "input_time": torch.ones(3)}, ValueError, "'input_time' must hold int"),
        (small(t=EDGES[0]), {"time_attr": "t", "input_time": EDGES[0, :2]}, ValueError, "each of 3 seeds, but has 2"),
        (small(t=EDGES[0]), {"time_attr": "t"} | csr([0, 2, 1, 2], [0, 0]), ValueError, "'ptr' must never fall"),
        (small(t=EDGES[0]), {"time_attr": "t"} | csr([0, 1, 2, 2], [0, 3]), IndexError, "'neighbor' holds 3"),
        ((None, None), {}, TypeError, "FeatureStore"),
        (EDGES, {}, TypeError, "is a Tensor"),
        (small(), {"num_neighbors": 5}, TypeError, "an integer for each hop"),
        (small(), {"num_neighbors": [1.5]}, TypeError, "an integer for each hop"),
        (small(), {"num_neighbors": [2**62], "replace": True}, ValueError, "draws for each node"),
        (small(), {"input_nodes": [0, 3]}, IndexError, "'input_nodes' holds 3, but there are 3 nodes"),
        (small(), {"input_nodes": [-1]}, IndexError, "'input_nodes' holds -1"),
        (small(), {"input_nodes": torch.ones(2)}, ValueError, "'input_nodes' must hold integers"),
        (small(), {"input_nodes": EDGES}, ValueError, "'input_nodes' must have one dimension"),
        (small(), {"input_nodes": torch.ones(2, dtype=torch.bool)}, ValueError, r"must have shape \[3\]"),
        (small(num_nodes=2), {}, IndexError, "'edge_index' holds 2, but there are 2 nodes"),
        (small(num_nodes=2**31), {}, ValueError, "Got 2147483648 nodes"),
        (small(edge_index=EDGES.t()), {}, ValueError, r"edge_index.t\(\)"),
        (small(edge_index=None, adj=torch.eye(3)), {}, ValueError, "transpose as 'adj_t'"),
        (small(adj_t=torch.eye(3)), {}, ValueError, "to_sparse_csr"),
        (small(adj_t=torch.eye(3, 4).to_sparse()), {}, ValueError, r"'adj_t' must have shape \[3, 3\]"),
        (small(), {"weight_attr": "w"}, ValueError, "'weight_attr' is 'w'"),
        (small(w=torch.ones(4)), {"weight_attr": "w"}, ValueError, r"'w' must have shape \[3\]"),
        (small(w=torch.tensor([1, -1, 1])), {"weight_attr": "w"}, ValueError, "'w' holds -1"),
        (small(w=torch.tensor([1, torch.nan, 1])), {"weight_attr": "w"}, ValueError, "'w' holds nan"),
        (small(), {"csr": EDGES}, TypeError, "'csr' must be a tuple"),
        (small(), csr([0, 1, 2], [0, 1]), ValueError, "4 offsets for 3 nodes"),
        (small(), csr([0, 1, 2, 3], [0, 1]), ValueError, "from 0 to 2, but runs from 0 to 3"),
        (small(), csr([0, 1, 2, 2], [0.0, 1.0]), ValueError, "'neighbor' must hold integers"),
        (small(), csr([0, 1, 2, 2], [0, 1], [0]), ValueError, "'edge' must have an id for each of 2"),
        (small(), csr([0, 9, 2, 2], [0, 1]), ValueError, "gives node 0 the entries from 0 to 9"),
        (small(), csr([0, 2, 1, 2], [0, 0]), ValueError, "gives node 1 the entries from 2 to 1"),
        (small(), csr([0, 1, 2, 2], [0, 3]), IndexError, "'neighbor' holds 3"),
        (small(), csr([0, 1, 2, 2], [0, 1], [0, -1]), IndexError, "'edge' holds -1"),
    ],
)
def test_node_loader(data, options, error, message):
    with pytest.raises(error, match=message):
        list(NeighborLoader(data, **{"num_neighbors": [2]} | options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"edge_label_time": torch.zeros(3)}, ValueError, "'time_attr' is not set"),
        ({"edge_label_index": EDGES + 1}, IndexError, "'edge_label_index' holds 3"),
        ({"edge_label_index": EDGES.t()}, ValueError, r"must have shape \[2, links\]"),
        ({"edge_label": torch.ones(2)}, ValueError, "a label for each of 3 links"),
    ],
)
def test_link_loader(options, error, message):
    with pytest.raises(error, match=message):
        LinkNeighborLoader(small(), [2], **options)


def changed(key, **attributes):
    data = ratings()
    data[key].update(attributes)
    return data


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (None, {"input_nodes": None}, ValueError, r"must name its node type, and the graph has \['user', 'film'\]"),
        (None, {"input_nodes": "users"}, ValueError, "'input_nodes' names the node type 'users'"),
        (None, {"input_nodes": ("user", [20])}, IndexError, "holds 20, but there are 20 nodes of type 'user'"),
        (None, {"num_neighbors": {RATES: [1]}}, ValueError, "no fan-out for the edges of type .*'rev_rates'"),
        (None, {"num_neighbors": {RATES: [1], RATED: [1], ("a", "b"): [1]}}, ValueError, "type .'a', 'to', 'b'."),
        (None, {"num_neighbors": {RATES: [1], RATED: [1, 1]}}, ValueError, "number of hops must be the same"),
        (None, {"num_neighbors": {RATES: [1], RATED: 1}}, TypeError, "an integer for each hop.*'rev_rates'"),
        (None, {"time_attr": "time"}, ValueError, "seeds of type 'user' have no 'time' of their own"),
        (None, {"weight_attr": "x"}, ValueError, "'weight_attr' names the edge type 'user'"),
        (None, {"csr": (EDGES[0], EDGES[1])}, TypeError, "a dict by edge type"),
        (None, {"csr": {RATES: (EDGES[0], EDGES[1])}}, ValueError, "'rates'.*31 offsets for 30 nodes"),
        (("user", {"time": torch.arange(20)}), {"time_attr": "time"}, ValueError, "is on both"),
        (("user", {"t": torch.arange(19)}), {"time_attr": "t"}, ValueError, "each of 20 nodes of type 'user'"),
        ((RATES, {"time": torch.ones(200)}), {"time_attr": "time"}, ValueError, "'rates'.*must hold integer times"),
        ((RATES, {"time": torch.arange(9)}), {"time_attr": "time"}, ValueError, r"'rates'.*must have shape \[200\]"),
        ((RATES, {"edge_index": EDGES + 18}), {}, IndexError, "'rates'.*holds 20, but there are 20 source nodes"),
        ((("user", "buys", "book"), {"edge_index": EDGES}), {}, ValueError, "names the node type 'book'"),
    ],
)
def test_typed_node_loader(change, options, error, message):
    data = ratings() if change is None else changed(change[0], **change[1])
    with pytest.raises(error, match=message):
        NeighborLoader(data, **{"num_neighbors": [2], "input_nodes": "user"} | options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"edge_label_index": EDGES}, ValueError, "must name its edge type"),
        ({"edge_label_index": ("user", "buys", "film")}, ValueError, "names the edge type .*'buys'"),
        ({"edge_label_index": (("user", "book"), EDGES)}, ValueError, "names the node type 'book'"),
        ({"edge_label_index": (RATES, EDGES + 18)}, IndexError, "holds 20, but there are 20 nodes of type 'user'"),
        ({"time_attr": "time"}, ValueError, "'edge_label_time' is not set"),
        ({"time_attr": "time", "edge_label_time": torch.ones(200)}, ValueError, "must hold integer times"),
        ({"time_attr": "time", "edge_label_time": torch.arange(3)}, ValueError, "each of 200 links, but has 3"),
        (
            {"time_attr": "year", "edge_label_time": torch.arange(200), "neg_sampling": "binary"},
            ValueError,
            "the time 0, but no node exists by then to be its negative target",
        ),
    ],
)
def test_typed_link_loader(options, error, message):
    with pytest.raises(error, match=message):
        LinkNeighborLoader(changed("film", year=torch.arange(30) + 1), [2], **{"edge_label_index": RATES} | options)(
            [0]
        )


def test_the_sampler_checks_seeds_that_no_loader_has_seen():
    with pytest.raises(IndexError, match="'seed' holds 3"):
        NeighborSampler(small(), [2]).sample_from_nodes(NodeSamplerInput(None, torch.tensor([3])))


def test_no_seeds_may_be_of_any_dtype():
    out = NeighborSampler(small(), [2]).sample_from_nodes(NodeSamplerInput(None, torch.tensor([])))
    assert (out.num_sampled_nodes, out.node.dtype) == ([0, 0], torch.int64)


def test_features_that_have_shrunk_are_not_read_past_their_end():
    loader = NeighborLoader(attributed(), [0])
    loader([39])
    loader.data.x = loader.data.x[:10]
    with pytest.raises(IndexError, match="holds 39, but there are 10 entries in 'x'"):
        loader([39])


@pytest.mark.parametrize("seeds", [np.array([False, True, True]), [1, 2], np.array([1, 2]), range(1, 3)], ids=str)
def test_seeds_need_not_be_tensors(seeds):
    assert [batch.n_id.tolist() for batch in NeighborLoader(small(), [], seeds)] == [[1], [2]]


def test_a_tensor_without_memory_of_its_own():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    seeds = torch.Tensor._make_wrapper_subclass(Wrapper, (3,), dtype=torch.int64)
    with pytest.raises(TypeError, match="can't read the memory of a Wrapper"):
        NeighborSampler(small(), [2])._sample(seeds)


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
def test_times_are_not_dropped_for_a_sampler_without_them(kind):
    data = small(t=torch.arange(3))
    with pytest.raises(ValueError, match="'time_attr' is 't', but 'neighbor_sampler' was built without it"):
        kind(data, [2], time_attr="t", neighbor_sampler=NeighborSampler(data, [2]))
