"""The graph is built once, is never stale, and dies with its tensor."""

import gc
import sys
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_ext import ops
from pyg_ext.fusion.routing import load_kernels
from pyg_ext.graph.cache import MAX_ENTRIES_PER_STORAGE, MAX_STORAGES
from pyg_ext.ops.base.structures import Edges, Groups
from tests.support import assert_agree, graphs, random_edges


def graph_of(edge_index, nodes=10):
    return Edges(edge_index, nodes, nodes).graph(load_kernels(edge_index.device.type))


def dense_sum(x, edge_index):
    return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])


@given(
    graph=graphs(bipartite=True), loops=st.booleans(), dtype=st.sampled_from([torch.int64, torch.int32, torch.uint8])
)
def test_both_directions_list_each_edge_once_in_the_order_of_ids(device, graph, loops, dtype):
    edge_index, sources, targets = graph
    expected = [(e, j, i) for e, (j, i) in enumerate(edge_index.t().tolist()) if not (loops and i == j)]
    count = min(sources, targets) if loops else None
    expected += [(edge_index.size(1) + i, i, i) for i in range(count or 0)]
    built = Edges(edge_index.to(device, dtype), sources, targets, count).graph(load_kernels(device.type))
    for csr, row_end, rows in ((built.by_target, 2, targets), (built.by_source, 1, sources)):
        ptr, edge, neighbor = csr.ptr.tolist(), csr.edge.tolist(), csr.neighbor.tolist()
        found = [(row, edge[at], neighbor[at]) for row in range(rows) for at in range(ptr[row], ptr[row + 1])]
        assert found == sorted((entry[row_end], entry[0], entry[3 - row_end]) for entry in expected)
        assert csr.num_entries == len(expected)


def test_the_same_indices_share_one_graph(device):
    edge_index = random_edges(10, 30).to(device)
    assert graph_of(edge_index) is graph_of(edge_index) is graph_of(edge_index.detach())
    assert graph_of(edge_index) is not graph_of(edge_index, nodes=11)


def swap_two_targets(array):
    array[1, 0], array[1, 1] = int(array[1, 1]), int(array[1, 0])


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("handle", [lambda t: t, lambda t: t.data, lambda t: t.numpy()], ids=["torch", "data", "numpy"])
def test_any_write_is_seen(handle, inference):
    with torch.inference_mode(inference):
        x, edge_index = torch.randn(4, 7), torch.tensor([[0, 1, 2], [1, 2, 3]])
        ops.aggregate(x, edge_index)
        swap_two_targets(handle(edge_index))
        assert_agree(ops.aggregate(x, edge_index), dense_sum(x, edge_index))
        handle(edge_index)[0, 0] = 4
        with pytest.raises(IndexError, match="holds 4, but there are 4 nodes"):
            ops.aggregate(x, edge_index)


def test_views_of_one_tensor_are_different_graphs(device):
    x, edge_index = torch.randn(10, 7, device=device), random_edges(10, 30).to(device)
    for view in (edge_index, edge_index[:, :10], edge_index[:, 10:20], edge_index[:, ::3], edge_index.view(30, 2).t()):
        assert_agree(ops.aggregate(x, view), dense_sum(x, view))


def test_backward_uses_the_graph_that_forward_saw(device):
    x, edge_index = torch.randn(10, 7, device=device, requires_grad=True), random_edges(10, 30).to(device)
    out, expected = ops.aggregate(x, edge_index), dense_sum(torch.ones_like(x), edge_index.flip(0))
    edge_index.zero_()
    out.sum().backward()
    assert_agree(x.grad, expected)


def test_a_graph_dies_with_its_tensor_and_needs_no_collector(device):
    edge_index = random_edges(10, 30).to(device)
    ops.aggregate(torch.ones(10, 7, device=device), edge_index)
    graph = weakref.ref(graph_of(edge_index).by_target)
    gc.disable()
    try:
        assert graph() is not None
        del edge_index
        assert graph() is None
    finally:
        gc.enable()


def test_a_loss_that_is_kept_lets_its_graph_go_after_the_last_backward():
    x, edge_index = torch.ones(10, 7, requires_grad=True), random_edges(10, 30)
    loss, graph = ops.aggregate(x, edge_index).sum(), weakref.ref(graph_of(edge_index))
    expected = 2 * dense_sum(x.detach(), edge_index.flip(0))
    del edge_index
    loss.backward(retain_graph=True)
    loss.backward()
    assert_agree(x.grad, expected)
    assert graph() is None
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_slices_of_one_tensor_do_not_pile_up():
    edge_index = random_edges(10, 100)
    graphs = [weakref.ref(graph_of(edge_index[:, start : start + 5])) for start in range(50)]
    assert sum(graph() is not None for graph in graphs) == MAX_ENTRIES_PER_STORAGE


def test_a_list_of_graphs_does_not_pile_up_and_one_that_is_in_use_stays():
    main, others = random_edges(10, 30), [torch.randint(10, (2, 5)) for _ in range(2 * MAX_STORAGES)]
    kept, graphs = graph_of(main), []
    for edge_index in others:
        graphs.append(weakref.ref(graph_of(edge_index)))
        assert graph_of(main) is kept
    assert sum(graph() is not None for graph in graphs) == MAX_STORAGES - 1


def test_no_python_runs_when_a_graph_dies():
    """Python swallows a KeyboardInterrupt that lands in a finalizer."""
    edge_index, events = random_edges(10, 30), []
    ops.aggregate(torch.ones(10, 7), edge_index, reduce="mean")
    graph = weakref.ref(graph_of(edge_index))
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del edge_index
    sys.setprofile(None)
    assert graph() is None
    assert "call" not in events


@pytest.mark.parametrize("value", [-1, 4, 2**32])
@pytest.mark.parametrize("row", [0, 1])
def test_an_index_out_of_range_is_named(device, row, value):
    edge_index = torch.tensor([[0, 1], [1, 2]], device=device)
    edge_index[row, 1] = value
    with pytest.raises(IndexError, match=f"holds {value}, but there are 4 nodes"):
        ops.aggregate(torch.ones(4, 7, device=device), edge_index)


def test_each_side_of_a_bipartite_graph_has_its_own_range():
    with pytest.raises(IndexError, match="holds 3, but there are 2 target nodes"):
        ops.aggregate(torch.ones(4, 7), torch.tensor([[0], [3]]), num_targets=2)


def test_too_many_nodes_are_refused_before_anything_is_allocated():
    with pytest.raises(ValueError, match=f"Got {2**31} nodes.*{2**31 - 1}"):
        ops.aggregate(torch.ones(1, 7).expand(2**31, 7), torch.tensor([[0], [1]]))


@given(graph=graphs(), in_order=st.booleans())
def test_segments_list_each_element_once_whether_sorted_or_not(device, graph, in_order):
    index = (graph[0][1].sort().values if in_order else graph[0][1]).to(device)
    listed = Groups(index, len(index), graph[1]).graph(load_kernels(device.type)).listed()
    segments, order = index.sort(stable=True)
    assert (listed.target.tolist(), listed.ids.tolist()) == (segments.tolist(), order.tolist())
