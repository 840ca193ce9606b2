"""A seed gives the same bits, and a fused dropout has torch's distribution and one mask."""

import pytest
import torch
from torch.nn import functional as F
from torch_geometric.nn import TransformerConv

import pyg_ext
from tests.support import assert_agree, random_edges, torch_threads, with_gradients


@pytest.mark.parametrize("threads", [1, 3])
def test_a_seed_gives_the_same_bits(threads):
    layer = pyg_ext.accelerate(TransformerConv(16, 8, heads=4, dropout=0.3, edge_dim=3))
    x, edge_index, features = (
        torch.randn(200, 16, requires_grad=True),
        random_edges(200, 20_000),
        torch.randn(20_000, 3),
    )

    def step(seed):
        torch.manual_seed(seed)
        return with_gradients(layer(x, edge_index.clone(), features), [x, *layer.parameters()])

    with torch_threads(threads), pyg_ext.backend("fused"):
        first, again, other = step(1), step(1), step(2)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first[0], other[0])


class Dropped(torch.nn.Module):
    """Each edge has a source and a target of its own, so the result shows the mask."""

    def forward(self, x, order, p):
        messages = F.dropout(x[order], p)
        return torch.zeros_like(x).index_add_(0, order, messages), messages.sum(-1)


def dropped(x, p):
    order = torch.randperm(len(x))
    with pyg_ext.backend("fused"):
        return *pyg_ext.accelerate(Dropped())(x, order, p), order


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_keeps_each_value_independently(p):
    (out, _, order), (other, _, other_order) = (dropped(torch.ones(4000, 3, 21), p) for _ in range(2))
    assert_agree(out.unique(), torch.tensor([0, 1 / (1 - p)]))
    mask, second = (((x != 0).double() - (1 - p)) / (p * (1 - p)) ** 0.5 for x in (out[order], other[other_order]))
    for noise in (mask, mask * second, *[mask * mask.roll(1, dim) for dim in range(3)]):
        assert noise.mean().abs() < 5 / noise.numel() ** 0.5
        assert noise.mean(0).abs().max() < 5 / len(noise) ** 0.5


@pytest.mark.parametrize("shape", [(1, 7), (3, 21), (2, 150)])
def test_every_use_of_a_dropout_and_backward_see_one_mask(shape):
    x = (torch.rand(500, *shape) + 1).requires_grad_()
    out, sums, order = dropped(x, 0.4)
    assert 0.3 < (out == 0).float().mean() < 0.5
    wanted = x * (out != 0) / 0.6
    assert_agree(with_gradients([out, sums], [x]), with_gradients([wanted, wanted[order].sum(-1)], [x]))


def test_dropout_of_everything_gives_zeros():
    assert not dropped(torch.ones(50, 1, 20), 1.0)[0].any()
