"""Backward reads only what stock's does, keeps only what it needs, and trusts nothing that comes back."""

from functools import partial

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import pyg_ext
from pyg_ext import nn, ops
from tests.nn.twins import ATTENTION, EDGES, LAYERS, NODES, WIDTH, assert_same, results, sample, twins
from tests.support import assert_agree, random_edges, with_gradients


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv"])
def test_nan_in_a_source_without_edges(name):
    source, target = torch.randn(10, WIDTH), torch.randn(50, WIDTH)
    source[-1] = torch.nan
    assert_same(*twins(name), (source, target), random_edges(10, 60, 50))


@pytest.mark.parametrize("nodes", [NODES, 2**18])
def test_nan_in_a_node_that_no_learned_weight_reads(nodes):
    x, edge_index = torch.randn(nodes, WIDTH), random_edges(nodes, max(nodes // 4, EDGES))
    x[-1] = torch.nan
    assert_same(*twins("SAGEConv", root_weight=False), x, edge_index, routes=["auto", "fused"], tolerance=1e-3)
    layers = twins("SAGEConv", WIDTH, WIDTH)
    for layer in layers:
        layer.lin_r.requires_grad_(False)
        layer(x, edge_index)[:-1].sum().backward()
    assert_agree(*(layer.lin_l.weight.grad for layer in layers), 1e-3)


def test_nan_in_a_node_that_only_receives():
    x, edge_index = torch.randn(3, WIDTH), torch.tensor([[0, 1, 1], [1, 0, 2]])
    x[2] = torch.nan
    assert_same(*twins("LGConv"), x, edge_index, torch.rand(3, requires_grad=True))


@pytest.mark.parametrize("name", ATTENTION)
def test_nan_in_the_features_of_a_loop_that_is_replaced(name):
    (x, edge_index), features = sample(), torch.randn(EDGES, 7)
    features[edge_index[0] == edge_index[1]] = torch.nan
    assert_same(*twins(name, edge_dim=7), x, edge_index, features)


def test_an_infinite_gradient_at_a_node_without_edges():
    layers, (x, edge_index) = twins("GCNConv", 7, WIDTH, add_self_loops=False, bias=False), sample(7)
    grad = torch.randn(NODES, WIDTH)
    grad[-1] = torch.inf
    assert_agree(*(torch.autograd.grad(layer(x, edge_index), layer.lin.weight, grad) for layer in layers))


@pytest.mark.parametrize(
    ("name", "options", "nodes", "learns"),
    [
        *((name, {}, 2**15, False) for name in LAYERS),
        ("SAGEConv", {}, 2**18, False),
        ("SAGEConv", {"root_weight": False}, 2**15, True),
    ],
)
def test_a_residual_that_is_added_in_place(name, options, nodes, learns):
    x, edge_index, found = torch.randn(nodes, WIDTH, requires_grad=True), torch.randint(nodes, (2, nodes)), []
    for layer in twins(name, WIDTH, (1, WIDTH) if name in ATTENTION else WIDTH, **options):
        h = x.clone()
        h += layer.requires_grad_(learns)(h, edge_index)
        found.append(with_gradients(h, [x]))
    assert_agree(*found)


def to_bfloat16(x):
    return x.bfloat16() if x.is_floating_point() else x


@pytest.mark.parametrize("compiler", [None, "eager", "aot_eager"])
@pytest.mark.parametrize(("pack", "cause"), [(to_bfloat16, "as torch.bfloat16"), (lambda x: x[:1], "another shape")])
@pyg_ext.backend("fused")
def test_a_hook_that_does_not_restore_what_was_saved(compiler, pack, cause):
    torch.compiler.reset()
    layer = nn.LGConv() if compiler is None else torch.compile(nn.LGConv(), backend=compiler)
    with saved_tensors_hooks(lambda x: pack(x.detach()), lambda x: x):
        out = layer(*sample())
    with pytest.raises(RuntimeError, match=f"saved for backward came back.* {cause}"):
        out.sum().backward()


@pytest.mark.parametrize("name", LAYERS)
@pyg_ext.backend("fused")
def test_a_hook_that_restores_the_dtype(name):
    (ours, stock), args = twins(name), sample()
    with saved_tensors_hooks(lambda x: (x.dtype, x.detach().double()), lambda packed: packed[1].to(packed[0])):
        found = results(ours, *args)
    assert_agree(found, results(stock, *args))


def test_data_that_is_replaced_before_backward():
    (x, edge_index), weight = sample(), torch.rand(EDGES)
    out = ops.aggregate(x, edge_index, weight)
    weight.data = torch.rand(3)
    with pytest.raises(RuntimeError, match="another shape"):
        out.sum().backward()


@pytest.mark.parametrize("name", LAYERS)
def test_selective_checkpointing_that_saves_all_but_activations(name):
    def policy(context, operator, *args, **kwargs):
        # torch refuses to save a result that is later written to, as the zeros of a scatter are.
        is_redone = any(word in str(operator) for word in ("relu", "zeros", "ones", "scatter", "clamp", "clone"))
        return CheckpointPolicy.PREFER_RECOMPUTE if is_redone else CheckpointPolicy.MUST_SAVE

    (ours, stock), x, edge_index = twins(name), torch.randn(500, WIDTH, requires_grad=True), random_edges(500, 4000)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    out = checkpoint(ours, x, edge_index, use_reentrant=False, context_fn=contexts)
    assert_agree(with_gradients(out, [x, *ours.parameters()]), results(stock, x, edge_index))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_edges_that_are_edited_before_a_compiled_backward(compiler):
    torch.compiler.reset()
    x, edge_index = sample()
    out = torch.compile(nn.LGConv(), backend=compiler)(x, edge_index)
    edge_index.copy_(edge_index.flip(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
