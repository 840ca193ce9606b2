"""A concatenation along the edges stays fused."""

import pytest
import torch
from torch import nn
from torch_geometric.utils import scatter, softmax

import pyg_ext
from tests.support import assert_agree, largest_allocation, random_edges, with_gradients

BATCH, NODES, EDGES, RELATIONS, WIDTH = 2, 30, 900, 5, 16


def rotated(x, r):
    (a, b), (c, d) = x.chunk(2, -1), r.chunk(2, -1)
    return torch.cat([a * c - b * d, a * d + b * c], -1)


class BellmanFord(nn.Module):
    """A step of Zhu et al. (2021), for a batch of queries. Each node's boundary value counts as one more message."""

    def __init__(self, message, reduce, boundary_first=False):
        super().__init__()
        self.message, self.reduce, self.order = message, reduce, -1 if boundary_first else 1

    def forward(self, x, boundary, relations, weight, edge_index, edge_type):
        sent = self.message(x[:, edge_index[0]], relations[:, edge_type])
        sent = torch.cat([sent, boundary][:: self.order], 1) * weight[:, None]
        index = torch.cat([edge_index[1], torch.arange(NODES)][:: self.order])
        if self.reduce == "softmax":
            return scatter(softmax(sent, index, num_nodes=NODES, dim=1) * sent, index, 1, NODES)
        return sent if self.reduce is None else scatter(sent, index, 1, NODES, self.reduce)


def inputs():
    shapes = (BATCH, NODES, WIDTH), (BATCH, NODES, WIDTH), (BATCH, RELATIONS, WIDTH), (EDGES + NODES,)
    floats = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    floats[0][:, -1] = torch.nan  # no edge starts there
    return [x.requires_grad_() for x in floats], (random_edges(NODES, EDGES), torch.randint(RELATIONS, (EDGES,)))


@pytest.mark.parametrize(
    "options",
    [
        (torch.mul, "sum"),
        (torch.add, "max", True),
        pytest.param((rotated, "mean"), marks=pytest.mark.slow),
        pytest.param((torch.mul, "softmax"), marks=pytest.mark.slow),
        pytest.param((lambda x, r: x * (x * r).sum(-1, keepdim=True).sigmoid(), "sum"), marks=pytest.mark.slow),
    ],
    ids=["product", "sum", "complex product", "softmax", "gate"],
)
def test_messages_with_a_boundary(options):
    (floats, indices), stock, ours = inputs(), BellmanFord(*options), pyg_ext.accelerate(BellmanFord(*options))

    def step(layer):
        return with_gradients(layer(*floats, *indices), floats)

    with pyg_ext.backend("fused"):
        assert_agree(step(ours), step(stock))
        assert largest_allocation(lambda: step(ours)) < EDGES * WIDTH * 8


@pytest.mark.slow
def test_the_joined_messages_and_their_second_derivative():
    floats, indices = inputs()

    def derivatives(layer):
        out = layer(*floats, *indices)
        return [out, *with_gradients(torch.autograd.grad(out.square().sum(), floats, create_graph=True), floats)]

    with pyg_ext.backend("fused"):
        found = derivatives(pyg_ext.accelerate(BellmanFord(torch.mul, None)))
    assert_agree(found, derivatives(BellmanFord(torch.mul, None)))


class BothWays(nn.Module):
    def forward(self, x, edge_index):
        source, target = edge_index
        sent = torch.cat([x[source] * 2, x.new_ones(1, WIDTH).expand(NODES, -1), x[target].tanh()])
        return torch.zeros_like(x).index_add_(0, torch.cat([target, torch.arange(NODES), source]), sent)


def test_three_parts():
    x, edge_index = torch.randn(NODES, WIDTH, requires_grad=True), random_edges(NODES, EDGES)
    with pyg_ext.backend("fused"):
        found = with_gradients(pyg_ext.accelerate(BothWays())(x, edge_index), [x])
    assert_agree(found, with_gradients(BothWays()(x, edge_index), [x]))
