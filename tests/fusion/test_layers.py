"""Layers give stock's numbers through `accelerate`, by the route that they should take."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg
from torch_geometric.utils import softmax

import pyg_ext
from pyg_ext.fusion import routing
from tests.fusion.layers import CANNOT_RUN, CASES, EDGES, HEADS, WIDTH, Case, arguments
from tests.support import assert_agree, largest_allocation, with_gradients

# A narrow tensor has at most 16 columns for each edge, and a few of the edges are added loops.
NARROW_BYTES = 17 * EDGES * 8
QUICK = ("APPNP", "CGConv", "EdgeConv", "FeaStConv", "GENConv", "HypergraphConv", "PNAConv towers", "TransformerConv")


@pytest.fixture(autouse=True)
def _any_width(monkeypatch):
    """So that a third of the edges, as one relation has, is enough for the default route."""
    monkeypatch.setattr(routing, "MIN_VALUES", 1 << 16)


def check(case):
    stock, inputs = case.build().double(), arguments(case.inputs)
    ours = pyg_ext.accelerate(copy.deepcopy(stock))
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]

    def step(layer):
        torch.manual_seed(0)
        return with_gradients(
            tree_leaves(layer(*inputs)), [*leaves, *(p for p in layer.parameters() if p.requires_grad)]
        )

    assert_agree(step(ours), step(stock), 1e-9)
    report, largest = pyg_ext.report(ours), largest_allocation(lambda: step(ours))
    if case.route == "fused":
        assert any(outcome.fused for outcome in report), report
        assert not any(outcome.stops for outcome in report), report
        assert largest <= NARROW_BYTES, f"a tensor of edges × {largest / EDGES / 8:.0f}"
    else:
        assert any("needs a tensor" in stop for outcome in report for stop in outcome.stops) == (case.route == "stops")
        assert largest <= 1.1 * largest_allocation(lambda: step(stock))


def named(cases, quick):
    return [
        pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow) for name, case in cases.items()
    ]


def test_the_table_has_every_layer_of_pygs():
    classes = (getattr(pyg.conv, name) for name in pyg.conv.__all__)
    passing = {kind.__name__ for kind in classes if issubclass(kind, pyg.MessagePassing)} - {"MessagePassing"}
    assert passing - CANNOT_RUN <= {name.split()[0] for name in CASES}


@pytest.mark.parametrize("case", named(CASES, QUICK))
def test_a_layer_of_pygs(case):
    check(case)


AGGREGATIONS = {
    **{name: (name, {}, "fused") for name in ("sum", "mean", "max", "min", "var", "std", "variance_preserving")},
    "softmax": ("softmax", {"learn": True, "channels": WIDTH}, "fused"),
    "softmax without its gradient": ("softmax", {"t": 0.5, "semi_grad": True}, "fused"),
    "power mean": ("powermean", {"p": 2.5}, "fused"),
    "learned power mean": ("powermean", {"learn": True}, "stops"),
    "several": (["sum", "mean", "min", "max", "var", "std"], {}, "fused"),
    "attentional": ("attentional", {"gate_nn": nn.Linear(WIDTH, 1), "nn": nn.Linear(WIDTH, WIDTH)}, "fused"),
    "mul": ("mul", {}, "stops"),
    "median": ("median", {}, "stops"),
}


class Squashed(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x.tanh())


@pytest.mark.parametrize("choice", named(AGGREGATIONS, ["several"]))
def test_an_aggregation_of_pygs(choice):
    name, options, route = choice
    check(Case(lambda: Squashed(name, aggr_kwargs=options), route=route))


def subclasses_of(home):
    class OwnMessage(home.GCNConv):
        def message(self, x_j, edge_weight):
            return (edge_weight.view(-1, 1) * x_j).tanh()

    class OwnAggregate(home.SAGEConv):
        def aggregate(self, inputs, index, dim_size):
            return inputs.new_zeros(dim_size, WIDTH).index_add_(0, index, inputs.square())

    class OwnScores(home.GATv2Conv):
        def edge_update(self, x_j, x_i, edge_attr, index, ptr, dim_size):
            return softmax(-(x_i - x_j).square().mean(-1), index, ptr, dim_size)

    return {
        f"message of {home.__name__}": Case(lambda: OwnMessage(WIDTH, WIDTH)),
        f"aggregate of {home.__name__}": Case(lambda: OwnAggregate(WIDTH, WIDTH)),
        f"edge_update of {home.__name__}": Case(lambda: OwnScores(WIDTH, WIDTH // HEADS, HEADS)),
    }


@pytest.mark.parametrize("case", named(subclasses_of(pyg) | subclasses_of(pyg_ext.nn), ["edge_update of pyg_ext.nn"]))
def test_a_subclass(case):
    check(case)


class ByHand(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.vector = formula, nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, edge_index):
        source, target = edge_index
        return self.formula(x[source], x[target], self.vector, target, x)


def summed(message):
    return lambda a, b, w, index, x: torch.zeros_like(x).index_add_(0, index, message(a, b, w))


def heads(x):
    return x.view(-1, HEADS, WIDTH // HEADS)


FORMULAS = {
    "layer norm": summed(lambda a, b, w: F.layer_norm(a + b, [WIDTH], w, w * 2)),
    "normalize": summed(lambda a, b, w: F.normalize(a + b, dim=-1)),
    "cosine": summed(lambda a, b, w: F.cosine_similarity(a, b)[:, None] * a),
    "max and min": summed(lambda a, b, w: torch.max(a, b) + a.min(w)),
    "vector": summed(lambda a, b, w: ((a * b) @ w).sigmoid()[:, None] * a),
    "bmm": summed(lambda a, b, w: torch.bmm(a.unsqueeze(1), b.unsqueeze(2)).squeeze(2) * a),
    "einsum": summed(
        lambda a, b, w: torch.einsum("eh,ehc->ehc", torch.einsum("ehc,ehc->eh", heads(a), heads(b)), heads(a)).flatten(
            1
        )
    ),
    "softmax over heads": summed(lambda a, b, w: (heads(a * b).sum(-1).softmax(1)[..., None] * heads(a)).flatten(1)),
    "complex product": summed(
        lambda a, b, w: torch.cat([a[:, :16] * b[:, :16] - a[:, 16:] * b[:, 16:], a[:, :16] * b[:, 16:]], 1)
    ),
}


@pytest.mark.parametrize("formula", named(FORMULAS, ["layer norm", "einsum"]))
def test_a_formula_written_by_hand(formula):
    check(Case(lambda: ByHand(formula)))


@pytest.mark.parametrize("is_repetition", [True, False])
def test_an_index_with_a_column_for_each_channel(is_repetition):
    def formula(a, b, w, index, x):
        wide = index.view(-1, 1).repeat(1, WIDTH)
        wide[-1, -1] += not is_repetition
        return torch.zeros_like(x).scatter_add_(0, wide, a * b)

    x, edge_index = arguments("x edges")
    ours = pyg_ext.accelerate(ByHand(formula))
    assert_agree(ours(x, edge_index), ByHand(formula)(x, edge_index))
    assert bool(pyg_ext.report(ours)[0].stops) != is_repetition


@pytest.mark.parametrize("into", [None, torch.zeros_like, torch.clone], ids=["new", "zeros", "nodes"])
@pytest.mark.parametrize("how", ["sum", *[pytest.param(how, marks=pytest.mark.slow) for how in ("mean", "max")]])
def test_torch_scatter(how, into):
    scatter = functools.partial(pytest.importorskip("torch_scatter").scatter, dim=0, reduce=how)

    def formula(a, b, w, index, x):
        return scatter(a * b, index) if into is None else scatter(a * b, index, out=into(x))

    check(Case(lambda: ByHand(formula), route="stops" if how == "max" and into else "fused"))


class Normalized(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, **options)
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x, edge_index):
        source, target = edge_index
        return torch.zeros_like(x).index_add_(0, target, self.norm(x[source] * x[target] + 1000).relu())


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}], ids=str)
def test_batch_norm_over_edges_and_its_running_statistics(options):
    check(Case(lambda: Normalized(**options)))
    stock, inputs = Normalized(**options).double(), arguments("x edges")
    ours = pyg_ext.accelerate(copy.deepcopy(stock))
    for trains in (True, True, False):
        found, wanted = (with_gradients(layer.train(trains)(*inputs), inputs[:1]) for layer in (ours, stock))
        assert_agree([*found, *ours.buffers()], [*wanted, *stock.buffers()])
