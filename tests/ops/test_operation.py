"""What every operation does about inputs whose memory a kernel can't read as it is."""

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch_geometric import nn as pyg

import pyg_ext
from pyg_ext import ops
from pyg_ext.nn.linear import project
from tests.nn.twins import LAYERS, NODES, WIDTH, assert_same, sample, twins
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


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_a_projection_that_is_too_small_is_refused(name):
    layer = twins(name)[0]
    layer.lin.register_forward_hook(lambda module, args, out: out[:4])
    with pytest.raises((ValueError, RuntimeError), match=r"features for 4 nodes|invalid for input of size"):
        layer(*sample())


@pytest.mark.parametrize("name", LAYERS)
@pyg_ext.backend("fused")
def test_a_gradient_of_zeros_that_has_no_memory(name):
    x, edge_index = sample()
    twins(name)[0](x, edge_index).sgn().sum().backward()
    assert not x.grad.any()


def test_an_input_of_zeros_that_has_no_memory():
    x, edge_index = sample()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not ops.aggregate(zeros, edge_index).any()


def test_the_imaginary_part_of_a_conjugate_keeps_its_sign():
    z, linear = torch.randn(4096, 47, dtype=torch.complex64, requires_grad=True), torch.nn.Linear(47, 47)
    outputs = project(linear, z.conj().imag), linear(z.conj().imag)
    grad = torch.randn_like(z).conj().imag
    assert_agree(*([out, *torch.autograd.grad(out, linear.weight, grad)] for out in outputs))


def test_a_sparse_gradient():
    (x, edge_index), rows = sample(), torch.tensor([0, 2])
    found = [torch.embedding(ops.aggregate(x, edge_index), rows, sparse=sparse).sum() for sparse in (True, False)]
    assert_agree(*(torch.autograd.grad(total, x) for total in found))


@pytest.mark.parametrize("count", [np.int64, torch.tensor])
def test_counts_that_are_not_python_integers(count):
    x, edge_index, scores = sample()[0], random_edges(NODES, 30, 5), torch.randn(30)
    for name in ("GATConv", "SAGEConv"):
        assert_same(*twins(name), (x, None), edge_index, size=(count(NODES), count(5)))
    assert_agree(*(ops.aggregate(x, edge_index, num_targets=targets) for targets in (count(5), 5)))
    assert_agree(*(ops.segment_softmax(scores, edge_index[1], num_nodes=groups) for groups in (count(5), 5)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("batch", "sparse_dims"), [((), 1), ((2,), 2), ((2,), 3)])
def test_sparse_features_with_other_dimensions(name, batch, sparse_dims):
    layer, x, edge_index = twins(name)[0], torch.randn(*batch, 40, WIDTH), random_edges(40, 60)
    with pyg_ext.backend("fused"):
        assert_agree(layer(x.to_sparse(sparse_dims), edge_index), layer(x, edge_index))
