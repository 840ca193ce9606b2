import copy
import pickle

import numpy as np
import pytest
import torch
import torch_geometric.loader
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, get_worker_info
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset

from pyg_ext.loader import DataLoader, data_loader
from tests.support import torch_threads

Stock = torch_geometric.loader.DataLoader


class Stored(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "links":
            return torch.tensor([[self.x.size(0)], [self.x_t.size(0)]])
        return self.x_t.size(0) if key == "rows" else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return {"links": 1, "image": None, "series": 1}.get(key, super().__cat_dim__(key, value, *args, **kwargs))


class Clustered(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.num_clusters if key == "cluster" else super().__inc__(key, value, *args, **kwargs)


def count(low=0, high=6):
    return int(torch.randint(low, high, ()))


def edges(sources, targets):
    size = (count() if sources and targets else 0,)
    return torch.stack([torch.randint(max(sources, 1), size), torch.randint(max(targets, 1), size)])


def plain(kind=Data, **extra):
    edge_index = edges(n := count(), n)
    return kind(x=torch.randn(n, 3), edge_index=edge_index, edge_attr=torch.randn(edge_index.size(1), 2), **extra)


def varied():
    graph = plain(y=count(), weight=0.5, scalar=torch.rand(()), name=f"g{count()}", words=["a"] * count())
    n = graph.num_nodes
    graph.update({"mask": torch.rand(n) < 0.5, "half": torch.rand(n, 2, 3).bfloat16(), "array": np.arange(count())})
    return graph.update({"face": edges(n, n)[[0, 1, 0]], "root_index": torch.zeros(1, dtype=torch.int32), "ptr": 3})


def pair():
    graph = plain(Pair, x_t=torch.randn(m := count(1), 2), image=torch.rand(2, 2), series=torch.rand(2, count(), 3))
    return graph.update({"links": edges(graph.num_nodes, m), "rows": torch.randint(m, (count(), 2))})


def typed():
    graph = HeteroData(y=torch.rand(1), a={"x": torch.randn(n := count(), 2)}, b={"num_nodes": (m := count())})
    graph["b"].label = torch.rand(m)
    graph["a", "to", "b"].edge_index = edges(n, m)
    graph["b", "to", "b"].update({"edge_index": edges(m, m), "edge_label_index": edges(m, m)})
    return graph


def with_edge_index(change):
    graph = plain()
    return graph.update({"edge_index": change(graph.edge_index)})


# What makes a graph, and the route of a set in memory. A list takes "listed" in place of "packed".
KINDS = {
    "plain": (plain, "packed"),
    "varied": (varied, "packed"),
    "counted": (lambda: Data(num_nodes=(n := count()), edge_index=edges(n, n), x=torch.rand(2)), "packed"),
    "node_in_name": (lambda: Data(node_id=torch.arange(n := count()), edge_index=edges(n, n)), "packed"),
    "no_nodes": (lambda: Data(y=torch.rand(count())), "packed"),
    "pair": (pair, "packed"),
    "typed": (typed, "packed"),
    "increments_by_value": (lambda: plain(Clustered, cluster=torch.arange(3), num_clusters=count(3)), "listed"),
    "inner_batch": (lambda: plain(ring_batch=torch.arange(count(1))), "listed"),
    "dictionary": (lambda: plain(parts={"a": torch.rand(count())}), "stock"),
    "list_of_tensors": (lambda: plain(parts=[torch.rand(2), torch.rand(count())]), "stock"),
    "edge_index_class": (lambda: with_edge_index(EdgeIndex), "stock"),
    "float_index": (lambda: with_edge_index(torch.Tensor.float), "stock"),
}


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    if isinstance(stock, Data | HeteroData):
        assert_same(*([(s._key, {**vars(s), "_parent": s._parent() is g}) for s in g.stores] for g in (ours, stock)))
    elif isinstance(stock, dict):
        public = [[key for key in each if key[0] != "_"] for each in (ours, stock)]
        assert (ours.keys(), public[0]) == (stock.keys(), public[1])
        assert_same([ours[key] for key in stock], list(stock.values()))
    elif isinstance(stock, list | tuple):
        for each in zip(ours, stock, strict=True):
            assert_same(*each)
    elif isinstance(stock, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.requires_grad) == (stock.dtype, stock.shape, stock.requires_grad)
        assert torch.equal(ours, stock)
    else:
        assert np.array_equal(ours, stock)


def compare(dataset, batch_size=4, **options):
    """Also the generator's state afterwards. Stock reads a copy, as it fills the set's cache."""
    results = []
    for kind, source in ((Stock, copy.deepcopy(dataset)), (DataLoader, dataset)):
        torch.manual_seed(1)
        results.append((list(kind(source, batch_size, **options)), torch.get_rng_state()))
    assert_same(results[1], results[0])
    return results[1][0], results[0][0]


@pytest.fixture
def route(monkeypatch):
    """The slowest way that any batch of one pass takes."""

    def run(loader):
        ways = ["packed"]
        with monkeypatch.context() as patch:
            for owner, name, way in (
                (data_loader, "collate_list", "listed"),
                (torch_geometric.data.batch, "collate", "stock"),
            ):
                inner = getattr(owner, name)
                patch.setattr(owner, name, lambda *a, f=inner, w=way, **k: (ways.append(w), f(*a, **k))[1])
            list(loader)
        return max(ways, key=["packed", "listed", "stock"].index)

    return run


@pytest.mark.parametrize("store", [Stored, list])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_pygs(kind, store, route):
    make, way = KINDS[kind]
    dataset = store([make() for _ in range(13)])
    ours, stock = compare(dataset, shuffle=True, follow_batch=["x", "edge_index", "name", "y"])
    assert_same(ours[0].to_data_list(), stock[0].to_data_list())
    assert_same(pickle.loads(pickle.dumps(ours[0])), stock[0])
    assert route(DataLoader(dataset, 4)) == ("listed" if store is list and way == "packed" else way)


@given(
    st.sampled_from([varied, pair, typed]),
    st.sampled_from([Stored, list]),
    st.integers(1, 9),
    st.integers(1, 5),
    st.lists(st.sampled_from(["x", "num_nodes", "edge_index", "y", "name", "links", "image"]), max_size=3),
    st.lists(st.sampled_from(["x", "num_nodes", "edge_index", "y", "name", "links", "image"]), max_size=3),
)
def test_any_size_and_choice_of_keys(make, store, graphs, batch_size, follow, exclude):
    compare(store([make() for _ in range(graphs)]), batch_size, follow_batch=follow, exclude_keys=exclude)


def test_subsets_and_samplers(route):
    dataset = Stored([plain() for _ in range(20)])
    for subset in (
        dataset[5:],
        dataset.shuffle()[[3, 3, -1]],
        Subset(Subset(dataset[::2], [4, 1, 0, -2]), torch.arange(3)),
    ):
        compare(subset, 2, shuffle=True, drop_last=True)
        assert route(DataLoader(subset, 2)) == "packed"
    compare(dataset, 1, batch_sampler=[torch.tensor([3, 1]), np.array([0, -1]), [7]])
    with pytest.raises(IndexError):
        list(DataLoader(dataset, sampler=[20]))


def test_threads_share_a_large_batch():
    with torch_threads(2):
        compare(Stored([Data(torch.rand(3000 + at, 100), edges(9, 9)) for at in range(5)]), 5, shuffle=True)


def test_transforms_and_overrides_run(route):
    class Doubled(Stored):
        def get(self, idx):
            return super().get(idx).update({"position": idx})

    graphs = [plain() for _ in range(9)]
    for dataset in (Stored(graphs, lambda graph: graph.update({"noise": torch.rand(1)})), Doubled(graphs)):
        compare(dataset, shuffle=True)
        assert route(DataLoader(dataset, 4)) == "listed"
    compare([(graph, 1.5, {"again": graph}) for graph in graphs])
    compare([Batch.from_data_list(graphs[:2])] * 3)
    compare([plain(), plain(num_nodes=9)])
    loader = DataLoader(Stored(graphs), 4)
    loader.collate_fn = len
    assert list(loader) == [4, 4, 1]


EDITS = {
    "values": lambda dataset: dataset._data.x.numpy().fill(7),
    "attribute": lambda dataset: dataset._data.update({"x": dataset._data.x[:, :2].double()}),
    "strides": lambda dataset: dataset._data.update({"x": dataset._data.x[:, :2]}),
    "memory": lambda dataset: setattr(dataset._data.x, "data", torch.rand(len(dataset._data.x), 1)),
    "deletion": lambda dataset: dataset._data.pop("edge_attr"),
    "slices": lambda dataset: dataset.slices["edge_attr"][1:-1].zero_(),
    "storage": lambda dataset: vars(dataset).update(vars(Stored([typed() for _ in range(9)]))),
    "indices": lambda dataset: setattr(dataset, "_indices", [8, 7, 6, 5, 4, 3, 2, 1, -9]),
    "transform": lambda dataset: setattr(dataset, "transform", lambda graph: graph.update({"y": 1})),
    "one_cached_graph": lambda dataset: setattr(dataset, "_data_list", [None] * 8 + [plain()]),
    "all_cached_graphs": lambda dataset: setattr(dataset, "_data_list", [varied() for _ in range(9)]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_in_the_next_batch(edit):
    dataset = Stored([plain() for _ in range(9)])
    batches = iter(DataLoader(dataset, 3))
    next(batches)
    EDITS[edit](dataset)
    assert_same(list(batches), list(Stock(dataset, 3))[1:])


def test_a_list_is_read_anew():
    graphs = [plain() for _ in range(6)]
    loader = DataLoader(graphs, 3)
    list(loader)
    graphs[0], graphs[4].x = plain(), graphs[4].x + 1
    assert_same(list(loader), list(Stock(graphs, 3)))


def test_a_look_at_one_graph_changes_no_route(route):
    dataset = Stored([varied() for _ in range(9)])
    assert dataset[0].name
    assert route(DataLoader(dataset, 4)) == "packed"


def test_batches_own_ordinary_memory():
    dataset = Stored([plain() for _ in range(6)])
    first = next(iter(DataLoader(dataset, 6, follow_batch=["x"])))
    graphs = first.clone().to_data_list()
    first.ptr.zero_(), first.x_ptr.zero_()
    assert_same(first.to_data_list(), graphs)
    for _, value in first:
        value.resize_(10_000).zero_()
    assert_same(next(iter(DataLoader(dataset, 6))).to_data_list(), graphs)


def test_gradients_reach_the_graphs():
    dataset = Stored([plain() for _ in range(6)])
    x = dataset._data.x.requires_grad_()
    sum(batch.x.sum() for batch in DataLoader(dataset, 4)).backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_bounds_past_the_end_get_pygs_error():
    dataset = Stored([plain() for _ in range(6)])
    dataset.slices["x"][-1] = 10**9
    with pytest.raises(RuntimeError, match="exceeds dimension size"):
        list(DataLoader(dataset, 6))


def mark_graphs(worker):
    get_worker_info().dataset.transform = lambda graph: graph.set_value_dict("worker", {"a": worker})


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(
    "options",
    [
        {"persistent_workers": True},
        {"worker_init_fn": mark_graphs},
        pytest.param({"multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_workers(options):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate([typed() for _ in range(9)])
    expected = {**options, "multiprocessing_context": "fork"}
    results = []
    for kind, own in ((DataLoader, expected | options), (Stock, expected)):
        torch.manual_seed(1)
        loader = kind(dataset, 4, shuffle=True, num_workers=1, **own)
        results.append([*loader, *loader] if loader.persistent_workers else list(loader))
    assert_same(*results)


def test_one_method_makes_pygs_loader_ours(monkeypatch, route):
    class Earlier(Stock):
        pass

    loader = Earlier(Stored([plain() for _ in range(6)]), 4)
    monkeypatch.setattr(Stock, "_get_iterator", DataLoader._get_iterator, raising=False)
    assert route(loader) == "packed"
    assert type(loader.dataset) is Stored
