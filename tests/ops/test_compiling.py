"""The operations under `torch.compile`: one graph, the fused kernels, eager's numbers."""

import pytest
import torch

import pyg_ext
from pyg_ext import ops
from pyg_ext.kernels.interface import Score
from pyg_ext.ops.base.structures import Edges
from pyg_ext.ops.dense.linear import linear
from pyg_ext.ops.graph.attention import softmax_and_sum
from pyg_ext.ops.segment.ragged import ragged_scores
from tests.support import SMALL_SHAPE, assert_agree, random_edges, with_gradients

HEADS, CHANNELS = SMALL_SHAPE


def every_operation(edge_index, ptr, x, weight, vector, projection):
    nodes = x.size(0)
    x = linear(x, projection)
    heads = x.view(nodes, HEADS, CHANNELS)
    edges = Edges(edge_index, nodes, nodes, nodes)
    return [
        ops.aggregate(x, edge_index, weight, reduce="mean"),
        *ops.graph_attention(heads, heads[..., 0], heads[..., 1], edge_index, return_weights=True),
        softmax_and_sum(edges, Score(0.2, vector, vector), heads, score_from_value=True)[0],
        softmax_and_sum(edges, Score(0.2, None, heads, None, vector), heads, vector)[0],
        ops.segment_softmax(weight, edge_index[1], num_nodes=nodes),
        ops.ragged_attention(heads[:2], heads[:, 0], heads[:, 1, :3], ptr=ptr),
        ragged_scores(heads[:2], heads[:, 0], ptr=ptr),
        *ops.attend(heads, heads, context_mask=heads[:, None, :, 0] > 0, return_weight=True),
    ]


def arguments(nodes, edges, device, dtype):
    shapes = [(nodes, HEADS * CHANNELS), (edges,), SMALL_SHAPE, (HEADS * CHANNELS,) * 2]
    floats = [(torch.randn(shape, device=device, dtype=dtype) / 3).requires_grad_() for shape in shapes]
    return random_edges(nodes, edges).to(device), torch.tensor([0, 9, nodes], device=device), *floats


@pytest.mark.parametrize(
    ("compiler", "dtype"),
    [
        ("aot_eager", torch.float32),
        pytest.param("inductor", torch.float32, marks=pytest.mark.slow),
        pytest.param("inductor", torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_one_program_serves_every_graph_on_the_kernels(device, compiler, dtype):
    torch.compiler.reset()
    compiled = torch.compile(every_operation, backend=compiler, fullgraph=True, dynamic=True)
    for nodes, edges, stance in ((23, 101, "default"), (37, 211, "fail_on_recompile")):
        inputs = arguments(nodes, edges, device, dtype)
        with pyg_ext.backend("fused"), torch.compiler.set_stance(stance):
            found = with_gradients(compiled(*inputs), inputs[2:])
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
                with_gradients(compiled(*inputs), inputs[2:])
        calls = [event.name for event in profile.events()]
        assert min(calls.count("pyg_ext::forward"), calls.count("pyg_ext::backward")) >= 6
        with pyg_ext.backend("reference"):
            assert_agree(found, with_gradients(every_operation(*inputs), inputs[2:]))


def test_dropout_masks_forward_and_backward_alike(device):
    torch.compiler.reset()
    x = torch.ones(1000, device=device, requires_grad=True)
    dropped = torch.compile(lambda x: ops.dropout(x, 0.5), backend="aot_eager", fullgraph=True)(x)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)
    assert 400 < dropped.count_nonzero() < 600


def test_the_opaque_operators_stay_out_of_cuda_graphs():
    for operator in (torch.ops.pyg_ext.forward, torch.ops.pyg_ext.backward):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_a_bad_index_is_named_when_the_program_runs(device):
    torch.compiler.reset()
    compiled = torch.compile(ops.aggregate, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match="holds 9, but there are 4 nodes"):
        compiled(torch.ones(4, 7, device=device), torch.tensor([[0, 9], [1, 2]], device=device))
