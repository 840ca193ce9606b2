"""On a device that has no kernels, a layer is PyG's own, with our checks and extra arguments. The CPU plays one."""

import sys
import warnings

import pytest
import torch

import pyg_ext
from pyg_ext import nn, ops
from pyg_ext.fusion import admission, routing
from tests.nn.twins import ATTENTION, LAYERS, NODES, WIDTH, assert_same, build, sample, twins
from tests.support import assert_agree, largest_allocation, random_edges

pytestmark = pytest.mark.filterwarnings("ignore:pyg_ext runs PyG's own code")
inspect_device = admission.inspect_device


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setattr(admission, "inspect_device", lambda device, dtype: "the card is too old")
    monkeypatch.setattr(routing, "_verdicts", {})
    monkeypatch.setattr(routing, "_warned", set())


def as_csr(edge_index, nodes):
    return torch.sparse_coo_tensor(edge_index, torch.rand(edge_index.size(1)), (nodes, nodes)).to_sparse_csr()


@pytest.mark.parametrize("name", LAYERS)
def test_the_numbers_are_stocks_and_indices_are_checked(name):
    layers, (x, edge_index) = twins(name), sample()
    assert_same(*layers, x, edge_index, routes=["auto"])
    assert_same(*layers, x, as_csr(edge_index[:, edge_index[0] != edge_index[1]], NODES), routes=["auto"])
    with pytest.raises(IndexError, match=f"holds -1, but there are {NODES} nodes"):
        layers[0](x, torch.tensor([[-1], [0]]))


@pytest.mark.parametrize("form", ["csr", "half", "sparse features"])
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", *ATTENTION])
def test_no_tensor_is_larger_than_stocks(name, form):
    dtype = torch.bfloat16 if form == "half" else torch.float32
    x, graph = torch.randn(200, 150, dtype=dtype), random_edges(200, 8000)
    if form == "sparse features":
        x, name = x.to_sparse_csr(), "GCNConv"
    graph = graph if form == "half" else as_csr(graph, 200)
    layers = [layer.to(dtype) for layer in twins(name, 150, (3, 50) if name in ATTENTION else 150)]
    ours, stock = (largest_allocation(lambda layer=layer: layer(x, graph).sum().backward()) for layer in layers)
    assert ours <= 1.1 * stock


def test_our_extra_arguments_hold():
    layer = nn.GCNConv(1, 1, norm="mean")
    torch.nn.init.ones_(layer.lin.weight)
    assert layer(torch.tensor([[1.0], [2.0]]), torch.tensor([[0], [1]])).tolist() == [[1], [1.5]]
    out = build(nn, "GATConv", value_dropout=0.5)(torch.randn(400, WIDTH), torch.empty(2, 0, dtype=torch.long))
    assert (out == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_one_warning_says_why_unless_a_route_is_forced():
    (x, edge_index), layers = sample(), [build(nn, name) for name in LAYERS]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pyg_ext.backend("messages"):
            layers[0](x, edge_index)
        with pyg_ext.backend("fused"), pytest.raises(RuntimeError, match="the card is too old"):
            layers[0](x, edge_index)
        assert not caught
        for layer in layers:
            layer(x, edge_index)
        ops.aggregate(x.double(), edge_index)
    assert [str(each.message).rpartition(": ")[2] for each in caught] == ["the card is too old"]


def test_a_compiled_layer():
    torch.compiler.reset()
    (ours, stock), args = twins("SAGEConv"), sample()
    assert_agree(torch.compile(ours, backend="eager", fullgraph=True)(*args), stock(*args))


def test_a_gpu_without_triton_and_another_kind_of_device_have_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    assert "on Tesla T4 (ModuleNotFoundError: import of triton" in inspect_device(torch.device("cuda"), torch.float32)
    assert "the data is on mps" in inspect_device(torch.device("mps"), torch.float32)
