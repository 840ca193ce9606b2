"""On the core: after a gather in a captured call, and for wide rows by themselves."""

import math

import pytest
import torch

import pyg_ext
from pyg_ext import scatter as ours
from pyg_ext.scatter import evaluation
from tests.dropin.programs import EDGES, NODES, WIDTH, any_size, captured, compare, inputs, stops  # noqa: F401
from tests.scatter.oracle import call, listed
from tests.support import assert_agree, largest_allocation, random_edges, with_gradients

SLOW = pytest.mark.slow
NAMES = ["sum", "max", *[pytest.param(name, marks=SLOW) for name in ("mean", "min", "std", "logsumexp", "log_softmax")]]


def compare_fused(function):
    """`compare` runs it plainly too, and that must not be on the core either."""

    def routed(*arguments):
        with pyg_ext.backend("auto" if evaluation.is_capturing() else "reference"):
            return function(*arguments)

    model = compare(routed)
    assert not stops(model)


@pytest.mark.parametrize("name", NAMES)
def test_a_gather_fuses_with_its_scatter(name):
    """Duplicate edges tie."""
    compare_fused(lambda x, e, src, dst: call(name, x[src], dst, 0, NODES))


@SLOW
@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_segments_fuse(name):
    def function(x, e, src, dst):
        dst = dst.sort().values
        indptr = torch.searchsorted(dst, torch.arange(NODES + 1))
        messages = ours.gather_csr(x, indptr) * x[src] + ours.gather_coo(x, dst)
        by_ptr, by_index = (getattr(ours, f"segment_{name}_{form}") for form in ("csr", "coo"))
        return listed(by_ptr(messages, indptr)) + listed(by_index(messages, dst))

    compare_fused(function)


@SLOW
def test_attention_fuses():
    def function(x, e, src, dst):
        heads = x.view(NODES, 2, -1)
        weights = ours.scatter_softmax((heads[dst] * heads[src]).sum(-1), dst, 0, NODES)
        return ours.scatter_add(weights.unsqueeze(-1) * heads[src], dst, 0, torch.ones(NODES, 2, WIDTH // 2))

    compare_fused(function)


@SLOW
def test_maxima_of_a_leading_dimension_a_join_and_odd_values():
    def function(x, e, src, dst):
        odd = torch.tensor([math.nan, -math.inf, torch.finfo().min, math.inf])[src % 4].unsqueeze(1)
        messages = torch.cat([x[src], torch.where(e > -1, odd, x[dst])], 1).view(EDGES, 2, WIDTH).transpose(0, 1)
        best, first = ours.scatter_max(messages, dst, 1)
        return best.clamp(max=9), first, first < EDGES

    compare_fused(function)


def test_the_compiled_librarys_maximum_fuses_too():
    library = pytest.importorskip("torch_scatter")
    compare_fused(lambda x, e, src, dst: library.scatter_max(x[src], dst, 0, dim_size=NODES))


def test_no_tensor_of_edges_is_built():
    x, (src, dst) = torch.randn(NODES, WIDTH, requires_grad=True), random_edges(NODES, 20_000)
    model = captured(lambda x, src, dst: ours.scatter_max(x[src], dst, 0, dim_size=NODES))
    assert largest_allocation(lambda: with_gradients(model(x, src, dst), [x])) < 20_000 * WIDTH


@SLOW
def test_a_product_is_reported_and_right():
    model = compare(lambda x, e, src, dst: ours.scatter_mul(x[src].cos(), dst, 0), fuses=False)
    assert "needs a tensor of edges × 16" in stops(model)[0]


def test_a_bad_index_is_named():
    model = captured(lambda x, e, src, dst: ours.scatter_sum(x[src], dst, 0, dim_size=5))
    with pytest.raises(IndexError, match="but there are 5 groups"):
        model(*inputs())


@pytest.mark.parametrize("name", NAMES)
def test_wide_rows_take_a_plan(name, device, monkeypatch):
    _, e, _, dst = inputs()
    with pyg_ext.backend("reference"):
        wanted = with_gradients(call(name, e, dst, 0, NODES, **({"eps": 1e-9} if "log" in name else {})), [e])
    monkeypatch.delattr(evaluation, "Eager")
    with pyg_ext.backend("fused"):
        source = e.to(device, copy=True)
        found = call(name, source, dst.to(device), 0, NODES, **({"eps": 1e-9} if "log" in name else {}))
        source.zero_()  # backward has its own copy
    assert_agree(with_gradients(found, [e]), wanted)
