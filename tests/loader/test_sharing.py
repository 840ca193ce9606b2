"""Workers, ready CSRs and memory maps."""

import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from pyg_ext.loader import LinkNeighborLoader, NeighborLoader
from pyg_ext.training.devices import peak_bytes
from tests.loader.graphs import as_lists, assert_part_of, attributed, breadth_first
from tests.support import torch_threads

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create:UserWarning"
)


def mapped(folder, name, tensor):
    np.save(folder / f"{name}.npy", tensor.numpy())
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def on_disk(folder, data):
    """The attributes without the graph, and the CSR."""
    target, edge = data.edge_index[1].sort(stable=True)
    ptr = torch.searchsorted(target, torch.arange(data.num_nodes + 1))
    csr = {"ptr": ptr, "neighbor": data.edge_index[0, edge].int(), "edge": edge.int()}
    attributes = {key: mapped(folder, key, data[key]) for key in ("x", "y", "edge_attr")}
    return Data(**attributes), tuple(mapped(folder, *column) for column in csr.items())


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
def test_workers_draw_afresh_and_repeatably(kind, device):
    data = attributed(2_000, 60_000).to(device)
    seeds = torch.arange(1_000).repeat(2)
    loader = kind(data, [12], seeds if kind is NeighborLoader else seeds.expand(2, -1), batch_size=1_000, num_workers=2)

    def epoch():
        batches = list(loader)
        for batch in batches:
            assert_part_of(batch, data)
        return [tuple(batch.e_id.tolist()) for batch in batches]

    with torch_threads(2):
        loader(list(range(1_000)))  # the parent's threads are up before the fork
        torch.manual_seed(1)
        first, second = epoch(), epoch()
        torch.manual_seed(1)
        assert epoch() == first
    assert len({*first, *second}) == 4


@pytest.mark.parametrize("method", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_read_only_maps_give_the_same_batches(tmp_path, method):
    data = attributed()
    attributes, csr = on_disk(tmp_path, data)
    workers = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120} if method else {}
    for batch in NeighborLoader(attributes, [-1, -1], csr=csr, batch_size=20, **workers):
        expected = breadth_first(data.edge_index, 40, batch.input_id.tolist(), 2)
        assert as_lists(batch, expected) == expected
        assert_part_of(batch, data)
        batch.x.zero_()  # a batch is the user's to write to


def test_maps_are_pickled_by_name_and_never_copied(tmp_path):
    data = attributed(20_000, 100_000)
    attributes, csr = on_disk(tmp_path, data)
    attributes.part = attributes.x[::-1, 3:9]
    loader = NeighborLoader(attributes, [3], [5, 6], csr=csr)
    assert loader.node_sampler.graph.csr().neighbor.data_ptr() == csr[1].ctypes.data
    for _ in range(2):
        message = pickle.dumps(loader)
        assert len(message) < 20_000
        loader = pickle.loads(message)
    batch = loader([0, 1])
    assert_part_of(batch, data)
    assert torch.equal(batch.part, data.x.flip(0)[batch.n_id, 3:9])


def test_maps_that_their_file_cannot_restore_are_pickled_whole(tmp_path):
    data = attributed()
    mapped(tmp_path, "edited", data.x)
    data.edited, data.removed = np.load(tmp_path / "edited.npy", mmap_mode="c"), mapped(tmp_path, "removed", data.x)
    data.edited[:] = 7
    (tmp_path / "removed.npy").unlink()
    batch = pickle.loads(pickle.dumps(NeighborLoader(data, [3])))([0])
    assert (batch.edited == 7).all()
    assert torch.equal(batch.removed, batch.x)


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_batch_of_a_huge_graph_takes_little_memory(tmp_path, disjoint):
    """The files are holes, except for the edges of the last node."""
    nodes = 50_000_000
    ptr, x = (
        np.memmap(tmp_path / kind, kind, "w+", shape=shape) for kind, shape in [("i8", nodes + 1), ("f4", (nodes, 8))]
    )
    ptr[-1], x[-2] = 3, 5
    neighbor = np.array([0, nodes - 2, 0], np.int32)
    loader = NeighborLoader(Data(x=x), [-1, 2], [nodes - 1], disjoint=disjoint, csr=(ptr, neighbor))
    loader([0])  # compiles
    assert peak_bytes(lambda: loader([0]), torch.device("cpu")) < 100_000
    batch = loader([0])
    assert (batch.n_id.tolist(), batch.x[:, 0].tolist()) == ([nodes - 1, 0, nodes - 2], [0, 0, 5])
