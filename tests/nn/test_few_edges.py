"""With few edges into a large table, the cost follows the edges."""

import pytest
import torch
from torch_geometric.utils import scatter, softmax

from pyg_ext import ops
from tests.nn.twins import ROOTED, WIDTH, assert_same, twins
from tests.support import SMALL_SHAPE, assert_agree, largest_allocation, random_edges, with_gradients

SOURCES, TARGETS, EDGES = 200_000, 50, 2000
TABLES = {
    "float32": lambda: torch.randn(SOURCES, WIDTH),
    "bfloat16": lambda: torch.randn(SOURCES, WIDTH).bfloat16(),
    "columns": lambda: torch.randn(SOURCES, 2 * WIDTH)[:, :WIDTH],
    "batched": lambda: torch.randn(2, SOURCES, WIDTH),
}


def assert_follows_the_edges(work):
    assert largest_allocation(work) < 4 * SOURCES  # less than a float for each row


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("name", ROOTED)
def test_layers(name, aggr, table):
    x, edge_index = TABLES[table](), torch.stack([torch.randint(SOURCES, (EDGES,)), torch.randint(TARGETS, (EDGES,))])
    ours, stock = (layer.to(x.dtype) for layer in twins(name, aggr=aggr))
    pair = x, x[..., :TARGETS, :]
    assert_same(ours, stock, pair, edge_index, routes=["auto"])
    assert_follows_the_edges(lambda: ours(pair, edge_index.clone()).sum().backward())


@pytest.mark.parametrize("name", ["LGConv", "SAGEConv"])
def test_most_targets_have_no_edge_either(name):
    x, edge_index = torch.randn(900, WIDTH, requires_grad=True), random_edges(900, 60)
    assert_same(*twins(name), x, edge_index)


@pytest.mark.parametrize("table", ["bfloat16", "columns"])
def test_aggregate(table):
    x, edge_index = TABLES[table](), random_edges(SOURCES, EDGES, TARGETS)
    weight, features = torch.rand(EDGES, requires_grad=True), torch.randn(EDGES, WIDTH, requires_grad=True)

    def run():
        return with_gradients(
            ops.aggregate(x, edge_index.clone(), weight, features, "mean", TARGETS), [weight, features]
        )

    expected = scatter(weight[:, None] * (x[edge_index[0]] + features).relu(), edge_index[1], 0, TARGETS, "mean")
    assert_agree(run(), with_gradients(expected.to(x.dtype), [weight, features]))
    assert_follows_the_edges(run)


def test_graph_attention():
    (heads, _), (source, target) = SMALL_SHAPE, random_edges(SOURCES, EDGES, TARGETS)
    value, scores = torch.randn(SOURCES, *SMALL_SHAPE).bfloat16(), torch.randn(SOURCES, heads)

    def run():
        return ops.graph_attention(value, scores, scores[:TARGETS], torch.stack([source, target]), return_weights=True)

    weights = softmax(torch.nn.functional.leaky_relu(scores[source] + scores[target], 0.2), target)
    assert_agree(run(), [scatter(weights.unsqueeze(2) * value[source], target, 0, TARGETS), weights])
    assert_follows_the_edges(run)


@pytest.mark.parametrize("count", [None, SOURCES])
@pytest.mark.parametrize("shape", [(EDGES,), (EDGES, 3)], ids=str)
def test_softmax(shape, count):
    src, index = torch.randn(shape, requires_grad=True), torch.randint(SOURCES // 500, (EDGES,)) * 500

    def run():
        return with_gradients(ops.segment_softmax(src, index.clone(), num_nodes=count), [src])

    assert_agree(run(), with_gradients(softmax(src, index), [src]))
    assert_follows_the_edges(run)


@pytest.mark.parametrize("value", [-1, 900])
@pytest.mark.parametrize("row", [0, 1])
def test_an_index_out_of_range_is_named(row, value):
    x, edge_index = torch.randn(900, 1), torch.tensor([[0, 1], [1, 2]])
    edge_index[row, 1] = value
    for call in (lambda: ops.aggregate(x, edge_index), lambda: ops.graph_attention(x[..., None], x, x, edge_index)):
        with pytest.raises(IndexError, match=f"holds {value}, but there are 900 nodes"):
            call()
