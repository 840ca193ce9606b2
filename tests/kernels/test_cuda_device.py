"""What only a real GPU can show: races, waiting, streams, large addresses, the device-side guard."""

import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import pyg_ext
from pyg_ext import nn, ops
from pyg_ext.fusion.routing import load_kernels
from pyg_ext.kernels.selftest import SelfTest
from tests.kernels.test_cuda_kernels import ALL, NONE, check_everything, poisoned_memory
from tests.kernels.test_parity import check_attention
from tests.support import FORMS, assert_agree, random_edges, with_gradients

pytestmark = pytest.mark.gpu

NODES = 20_000
LAYERS = {
    "gcn": lambda: nn.GCNConv(16, 16),
    "sage": lambda: nn.SAGEConv(16, 16),
    "gat": lambda: nn.GATConv(16, 8, heads=8, dropout=0.3),
    "gatv2": lambda: nn.GATv2Conv(16, 8, heads=8, dropout=0.3),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]().cuda()


def inputs(nodes=NODES, device="cuda"):
    return torch.randn(nodes, 16, device=device, requires_grad=True), random_edges(nodes, 10 * nodes).to(device)


def step(layer, x, edge_index):
    torch.manual_seed(0)
    with pyg_ext.backend("fused"):
        out = layer(x, edge_index)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])]


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_same_bits_on_every_run(layer):
    x, edge_index = inputs()
    first = step(layer, x, edge_index)
    for _ in range(10):
        assert all(map(torch.equal, first, step(layer, x, edge_index.clone())))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_cached_graph_never_waits_for_the_device(layer):
    x, edge_index = inputs()
    with torch.no_grad():
        layer(x, edge_index)
    with no_waiting():
        step(layer, x, edge_index)
        step(layer, x, edge_index[:])
        with pytest.raises(RuntimeError, match="synchronizing"):
            step(layer, x, edge_index.clone())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cached_segments_never_wait_for_the_device():
    x, edge_index = inputs()
    batch, query = edge_index[1, :NODES] % 50, torch.randn(50, 2, 16, device="cuda")

    def run():
        output, weights = ops.ragged_attention(query, x, x, batch, return_weights=True)
        (output.sum() + weights.sum() + ops.segment_softmax(x, batch).sum()).backward()

    run()
    with no_waiting():
        run()


def test_a_step_can_be_captured_on_another_stream(layer):
    x, edge_index = inputs()
    layer.eval()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())

    def run():
        out = layer(x, edge_index)
        return out.detach(), *torch.autograd.grad(out.square().sum(), [x])

    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    x.detach().normal_()
    graph.replay()
    assert_agree(captured, run())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_self_test_passes(dtype):
    SelfTest(load_kernels("cuda"), torch.device("cuda"), dtype).check_graph_kernels()


def test_compiled_layers_on_edges_that_the_program_chooses(layer):
    x, edge_index = inputs(300)
    layer.eval()

    def model(x, scores):
        for row in scores:
            x = layer(x, edge_index[:, row.topk(200).indices])[:, :16]
        return x

    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(4):
        scores = torch.rand(3, edge_index.size(1), device="cuda")
        assert_agree(with_gradients(compiled(x, scores), [x]), with_gradients(model(x, scores), [x]))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(layer):
    x, edge_index = inputs()
    expected = step(layer.eval(), x, edge_index)
    assert_agree(step(layer.to(1), x.detach().to(1).requires_grad_(), edge_index.to(1)), expected)


def test_new_sizes_compile_nothing(layer):
    import triton

    step(layer, *inputs())
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", return_value=False) as compiling:
        for nodes in (1, 16, 17, 3000):
            step(layer, *inputs(nodes))
    compiling.assert_not_called()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(layer, dtype):
    x, edge_index = inputs(300)
    results = []
    for route in ("fused", "reference"):
        torch.manual_seed(0)
        with pyg_ext.backend(route), torch.autocast("cuda", dtype):
            out = layer(x, edge_index)
        results.append(with_gradients(out, [x, *layer.parameters()]))
    assert_agree(*results, 4e-2)


def test_many_rows_with_hubs():
    with poisoned_memory():
        check_everything((random_edges(NODES, 200_000), NODES, NODES), (2, 2), torch.device("cuda"), torch.float64)


@pytest.mark.parametrize("form", FORMS)
def test_a_very_wide_head(form):
    for options in (ALL, NONE):
        check_attention((random_edges(5, 12), 5, 5), form, (2, 20_000), options, torch.device("cuda"), torch.float64)


def test_addresses_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    nodes, used = 2**23 + 64, 40
    near = random_edges(used, 200).cuda()
    values, scores = torch.randn(used, 4, 64).cuda().half(), torch.randn(used, 4).cuda().half()
    operations = [
        lambda x, score, edge_index: ops.aggregate(x.flatten(1), edge_index),
        lambda x, score, edge_index: ops.graph_attention(x, score, score, edge_index),
    ]
    for operation in operations:
        results = []
        for count in (nodes, used):
            x, score = values.new_zeros(count, 4, 64), scores.new_zeros(count, 4)
            x[-used:], score[-used:] = values, scores
            out = operation(x.requires_grad_(), score, near + count - used)
            (grad,) = torch.autograd.grad(out, x, out.detach())
            results.append([out.detach()[-used:].clone(), grad[-used:].clone()])
            del x, out, grad
        assert_agree(*results)
    torch.cuda.empty_cache()


def test_a_hidden_write_stops_the_program_and_names_the_cause():
    program = """
import torch
from pyg_ext import backend, ops
x, edge_index = torch.ones(3, 1).cuda(), torch.tensor([[0, 1], [1, 2]]).cuda()
with backend("fused"):
    ops.aggregate(x, edge_index)
    edge_index.data[0] = edge_index[0].flip(0)
    print("answer", ops.aggregate(x, edge_index).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "answer" not in result.stdout
    assert "cached graph is stale" in result.stdout + result.stderr
