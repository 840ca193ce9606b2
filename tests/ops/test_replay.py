"""A small call replays the launches of the last one on its graph."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import pyg_ext
from pyg_ext.kernels import cpu
from pyg_ext.ops.base.structures import Edges
from pyg_ext.ops.graph.aggregation import sum_messages
from tests.support import assert_agree, random_edges, with_gradients

NODES, WIDTH = 40, 16


def on_both_routes(function, leaves):
    with pyg_ext.backend("reference"):
        wanted = with_gradients(function(), leaves)
    assert_agree(with_gradients(function(), leaves), wanted)


def test_it_reads_the_tensors_and_numbers_of_each_call():
    edge_index = random_edges(NODES, 300)
    for call, slope in enumerate((0.2, 0.2, 0.7)):
        value, first, second = (torch.randn(NODES, 3, *rest, requires_grad=True) for rest in ((5,), (), ()))
        scores = first, first if slope == 0.2 else second  # one tensor twice, and then two
        with mock.patch.object(cpu, "bind_program", wraps=cpu.bind_program) as bind:
            on_both_routes(
                lambda: pyg_ext.ops.graph_attention(value, *scores, edge_index, negative_slope=slope),  # noqa: B023
                [value, first, second],
            )
        assert bind.called == (call == 1)


def test_it_follows_the_graph_and_the_shapes():
    edge_index = random_edges(NODES, 300)
    for width, node in [(WIDTH, 0)] * 3 + [(7, 0)] * 3 + [(7, 5)]:
        edge_index.numpy()[0, :100], x = node, torch.randn(NODES, width, requires_grad=True)
        on_both_routes(lambda: pyg_ext.ops.aggregate(x, edge_index), [x])  # noqa: B023


def test_it_keeps_no_tensor_of_a_call():
    edge_index, x = random_edges(NODES, 300), torch.randn(NODES, WIDTH)
    pyg_ext.ops.aggregate(x, edge_index)
    memory = [weakref.ref(each.untyped_storage()) for each in (x, pyg_ext.ops.aggregate(x, edge_index))]
    del x
    gc.collect()
    assert [each() for each in memory] == [None, None]


def test_it_refuses_freed_memory():
    edge_index, x = random_edges(NODES, 300), torch.randn(NODES, WIDTH)
    for _ in range(2):
        sum_messages(Edges(edge_index, NODES, NODES), x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        sum_messages(Edges(edge_index, NODES, NODES), x)
