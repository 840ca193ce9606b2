"""A `(FeatureStore, GraphStore)` pair gives the batches of the data that it holds."""

import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from pyg_ext.loader import LinkNeighborLoader, NeighborLoader
from tests.loader.graphs import RATED, RATES, as_lists, attributed, ratings
from tests.loader.oracle import STRUCTURE, described


def stored(data, layout="coo", sized=True):
    """The edges of `data` must be in the order of the layout."""
    features, graph, typed = MyFeatureStore(), MyGraphStore(), isinstance(data, HeteroData)
    for key, store in data.node_items() + data.edge_items() if typed else [(None, data.stores[0])]:
        for name in {"x", "time"} & set(store):
            features.put_tensor(store[name], group_name=key, attr_name=name, index=None)
        if "edge_index" in store:
            ends, size = list(store.edge_index), store.size()
            if layout != "coo":
                ends[layout == "csc"] = torch.searchsorted(
                    ends[layout == "csc"], torch.arange(size[layout == "csc"] + 1)
                )
            graph.put_edge_index(tuple(ends), edge_type=key, layout=layout, size=size if sized else None)
    return features, graph


@pytest.mark.parametrize(("layout", "sized"), [("coo", True), ("coo", False), ("csr", True), ("csc", True)])
@pytest.mark.parametrize("temporal", [False, True])
def test_typed_nodes(layout, sized, temporal):
    data = ratings()
    data["film"].x = torch.randn(33, 4)  # The last have no edges.
    for store in data.edge_stores if layout != "coo" else ():
        order = store.edge_index[int(layout == "csc")].argsort(stable=True)
        store.edge_index, store.time = store.edge_index[:, order].contiguous(), store.time[order]
    options = {"time_attr": "time", "temporal_strategy": "last", "input_time": torch.arange(33) * 3} if temporal else {}
    names = *STRUCTURE, "x", "input_id", "batch_size", "seed_time"
    found, expected = (
        described(NeighborLoader(source, [2, 2] if temporal else [-1, -1], "film", **options)([7, 29, 32]), names)
        for source in (stored(data, layout, sized), data)
    )
    assert found == expected


def test_typed_links_and_a_class_of_ones_own():
    class Own(HeteroData): ...

    data, names = ratings(), (*STRUCTURE, "x", "edge_label_index", "input_id")
    found, expected = (
        LinkNeighborLoader(source, {RATES: [-1], RATED: [0]}, ("user", "film"), custom_cls=Own)([3, 4])
        for source in (stored(data), data)
    )
    assert described(found, names) == described(expected, names)
    assert type(found) is Own


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("times", [0, 40, 300], ids=["no times", "on nodes", "on edges"])
def test_a_graph_without_types(kind, times):
    data, options = Data(x=torch.randn(40, 3), edge_index=attributed().edge_index), {}
    if times:
        name, count = ("input_time", 40) if kind is NeighborLoader else ("edge_label_time", 300)
        data.time, options = torch.randint(9, (times,)), {"time_attr": "time", name: torch.full((count,), 4)}
    found, expected = (kind(source, [-1, -1], **options)([3, 4]) for source in (stored(data), data))
    assert as_lists(found) == as_lists(expected) | {"num_nodes": len(expected.x)}
