"""Runs one function as stock and as captured code. Most use the same few expressions, since each one compiles."""

import pytest
import torch
from torch_geometric.nn import MessagePassing

import pyg_ext
from pyg_ext.fusion import routing
from tests.support import assert_agree, random_edges, with_gradients

NODES, EDGES, WIDTH = 40, 300, 16


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    """Unlike `backend("fused")`, this lets an operation run as stock."""
    monkeypatch.setattr(routing, "MIN_EDGES", 2)
    monkeypatch.setattr(routing, "MIN_VALUES", 2)
    monkeypatch.setattr(routing, "_MAX_SMALL_VALUES", 0)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Gated(MessagePassing):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.lin = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.propagate(edge_index, x=self.lin(x))

    def message(self, x_i: torch.Tensor, x_j: torch.Tensor) -> torch.Tensor:
        return x_i.sigmoid() * x_j


def captured(function):
    return pyg_ext.accelerate(Calls(function))


def inputs():
    """Features of the nodes and of the edges, and the two ends of each edge."""
    generator = torch.Generator().manual_seed(2)
    x, e = (torch.randn(rows, WIDTH, generator=generator, requires_grad=True) for rows in (NODES, EDGES))
    return x, e, *random_edges(NODES, EDGES).clone()


def total(messages, dst):
    return messages.new_zeros(NODES, WIDTH).index_add_(0, dst, messages)


def fused(model):
    return [part for outcome in pyg_ext.report(model) for part in outcome.fused]


def stops(model):
    return [stop for outcome in pyg_ext.report(model) for stop in outcome.stops]


def compare(function, after=lambda *args: None, fuses=True, tolerance=None):
    """`function(x, e, src, dst)` gets copies that it may edit, and so does `after`, which runs before backward."""
    found, model = [], captured(function)
    for run in (model, function):
        x, e, src, dst = inputs()
        arguments = x.clone(), e.clone(), src, dst
        outputs = run(*arguments)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        kinds = [(type(out), out.dtype, out.requires_grad) for out in outputs]
        after(*arguments)
        found.append((kinds, with_gradients(outputs, [x, e]) if any(kind[2] for kind in kinds) else outputs))
    assert found[0][0] == found[1][0]
    assert_agree(found[0][1], found[1][1], tolerance)
    assert not fuses or any("of width" in part for part in fused(model))
    return model
