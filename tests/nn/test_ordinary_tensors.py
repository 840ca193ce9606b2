"""Results and gradients are torch's own tensors, however large."""

import copy
import sys

import pytest
import torch
from torch_geometric import nn as stock

import pyg_ext
from pyg_ext import nn
from tests.support import assert_agree, random_edges

NODES, WIDTH = 40_000, 16  # past a huge page


def test_reversible_layers_free_and_restore_our_results():
    theirs = stock.GroupAddRev(stock.SAGEConv(WIDTH, WIDTH), num_groups=2)
    ours = pyg_ext.accelerate(copy.deepcopy(theirs))
    x, edge_index = torch.randn(NODES, 2 * WIDTH, requires_grad=True), random_edges(NODES, 50_000)
    found = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        x.grad = None
        model(nn.Dropout(0.5)(x), edge_index).square().mean().mul(NODES).backward()
        found.append([x.grad, *[parameter.grad for parameter in model.parameters()]])
    assert_agree(*found, tolerance=1e-3)


@pytest.mark.parametrize("make", [nn.LGConv, lambda: nn.GATConv(WIDTH, 8, heads=8), lambda: nn.SAGEConv(WIDTH, WIDTH)])
def test_results_can_be_resized_and_run_no_python_when_they_die(make):
    """Python swallows a KeyboardInterrupt that lands in a finalizer."""
    x = torch.randn(NODES, WIDTH, requires_grad=True)
    out = make()(x, random_edges(NODES, 50_000))
    results = [out.detach(), *torch.autograd.grad(out.sum(), x)]
    del out
    assert all(result.untyped_storage().resizable() for result in results)
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del results
    sys.setprofile(None)
    assert "call" not in events
