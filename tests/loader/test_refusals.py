"""Bad and unsupported input gets an error that names its cause."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NodeSamplerInput

from pyg_ext.loader import LinkNeighborLoader, NeighborLoader, NeighborSampler
from tests.loader.graphs import attributed

EDGES = torch.tensor([[1, 2, 0], [0, 0, 1]])


def small(**changes):
    return Data(**{"edge_index": EDGES, "num_nodes": 3} | changes)


def csr(*columns):
    return {"csr": tuple(map(np.array, columns))}


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (HeteroData(), {}, NotImplementedError, "Heterogeneous sampling"),
        (small(), {"num_neighbors": {("a", "to", "b"): [1]}}, NotImplementedError, "Heterogeneous sampling"),
        (small(), {"time_attr": "time"}, NotImplementedError, r"Temporal sampling \('time_attr'"),
        (small(), {"input_time": torch.zeros(3)}, NotImplementedError, r"Temporal sampling \('input_time'"),
        ((None, None), {}, NotImplementedError, "FeatureStore"),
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
        ({"edge_label_time": torch.zeros(3)}, NotImplementedError, r"Temporal sampling \('edge_label_time'"),
        ({"edge_label_index": EDGES + 1}, IndexError, "'edge_label_index' holds 3"),
        ({"edge_label_index": EDGES.t()}, ValueError, r"must have shape \[2, links\]"),
        ({"edge_label": torch.ones(2)}, ValueError, "a label for each of 3 links"),
    ],
)
def test_link_loader(options, error, message):
    with pytest.raises(error, match=message):
        LinkNeighborLoader(small(), [2], **options)


def test_the_sampler_checks_seeds_that_no_loader_has_seen():
    with pytest.raises(IndexError, match="'seed' holds 3"):
        NeighborSampler(small(), [2]).sample_from_nodes(NodeSamplerInput(None, torch.tensor([3])))


def test_features_that_have_shrunk_are_not_read_past_their_end():
    loader = NeighborLoader(attributed(), [0])
    loader([39])
    loader.data.x = loader.data.x[:10]
    with pytest.raises(IndexError, match="holds 39, but there are 10 entries in 'x'"):
        loader([39])


@pytest.mark.parametrize("seeds", [np.array([False, True, True]), [1, 2], np.array([1, 2]), range(1, 3)], ids=str)
def test_seeds_need_not_be_tensors(seeds):
    assert [batch.n_id.tolist() for batch in NeighborLoader(small(), [], seeds)] == [[1], [2]]
