"""What every operation does about inputs whose memory a kernel can't read as it is."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch_geometric import nn as pyg

import pyg_ext
from pyg_ext import ops
from tests.support import SMALL_SHAPE, assert_agree, random_edges, with_gradients

HEADS, CHANNELS = SMALL_SHAPE


def test_a_subclass_in_any_argument_takes_plain_torch():
    x, edge_index, weight = torch.randn(9, 7), random_edges(9, 30), torch.randn(30)
    found = ops.aggregate(x, edge_index, TwoTensor(weight, 2 * weight))
    expected = ops.aggregate(x, edge_index, weight)
    assert_agree([found.a, found.b], [expected, 2 * expected])
    with pyg_ext.backend("fused"), pytest.raises(RuntimeError, match="not a TwoTensor"):
        ops.aggregate(x, edge_index, TwoTensor(weight, weight))


@pytest.mark.parametrize(
    ("kind", "widths", "name", "shape"),
    [
        ("GCNConv", (7, 7), "bias", (1,)),
        ("GATConv", (7, CHANNELS, HEADS), "att_src", (1, 1, CHANNELS)),
        ("GATv2Conv", (7, CHANNELS, HEADS), "att", (1, 1, CHANNELS)),
    ],
)
def test_a_replaced_parameter_broadcasts_as_in_stock_or_is_refused(kind, widths, name, shape):
    x, edge_index, layer = torch.randn(9, 7), random_edges(9, 30), getattr(pyg, kind)(*widths)
    setattr(layer, name, torch.nn.Parameter(torch.randn(shape)))
    expected = with_gradients(layer(x, edge_index), layer.parameters())
    with pyg_ext.backend("fused"):
        assert_agree(with_gradients(pyg_ext.accelerate(layer)(x, edge_index), layer.parameters()), expected)
        setattr(layer, name, torch.nn.Parameter(torch.randn(*shape[:-1], 2)))
        with pytest.raises(ValueError, match=f"'{name}' must broadcast"):
            layer(x, edge_index)


def test_a_parameter_on_another_device_is_refused():
    layer = pyg_ext.nn.GCNConv(7, 7)
    layer.bias = torch.nn.Parameter(torch.empty(7, device="meta"))
    with pytest.raises(ValueError, match="on cpu and on meta"):
        layer(torch.randn(9, 7), random_edges(9, 30))
