"""Dropout, products, and gathers and scatters of middling size give what torch gives, on our kernels."""

import copy
import sys
from collections import UserDict
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import pyg_ext
from pyg_ext.dropin import midsize
from pyg_ext.fusion.capture.mode import is_capturing
from pyg_ext.kernels import cpu
from tests.dropin.programs import Calls
from tests.support import assert_agree, random_edges, with_gradients

NODES, EDGES, WIDTH = 2100, 4200, 32


class Model(Calls):
    """Its wide weight has it captured, while each gather is too small for an expression."""

    def __init__(self, function):
        super().__init__(function)
        self.wide = torch.nn.Parameter(torch.zeros(1, 1024))


def captured(function):
    return pyg_ext.accelerate(Model(function))


def inputs():
    generator = torch.Generator().manual_seed(3)
    x, e = (torch.randn(rows, WIDTH, generator=generator, requires_grad=True) for rows in (NODES, EDGES))
    return x, e, *random_edges(NODES, EDGES).clone()


@contextmanager
def launches():
    """The kernels that were called, and "rule" for each result of a rule for middling sizes."""
    seen = []

    def note(frame, event, result):
        if event == "return" and result is not None and frame.f_code.co_filename == midsize.__file__:
            seen.extend(["rule"] * ("tape" in frame.f_locals))

    def noting(name, run):
        return lambda *call: seen.append(name) or run(*call)

    names = "bind_program", "run_program", "matmul", "segment_matmul", "dropout"
    with mock.patch.multiple(cpu, **{name: noting(name, getattr(cpu, name)) for name in names}):
        sys.setprofile(note)
        try:
            yield seen
        finally:
            sys.setprofile(None)


def adjacency(src, dst):
    return torch.sparse_coo_tensor(torch.stack([dst, src]), src.float().cos(), (NODES, NODES))


def spread(index, like):
    return index.view(-1, 1).expand_as(like)


OURS = {
    "index": lambda x, e, src, dst: x[src],
    "heads": lambda x, e, src, dst: x.view(NODES, 4, -1)[src],
    "max pool with ties": lambda x, e, src, dst: pyg.global_max_pool(e.round() + e - e.detach(), dst, NODES),
    "min": lambda x, e, src, dst: pyg.aggr.MinAggregation()(e.relu(), dst),
    "repeated entries": lambda x, e, src, dst: torch.spmm(adjacency(src, dst), x),
    "coalesced": lambda x, e, src, dst: adjacency(src, dst).coalesce() @ x.repeat(1, 2),
    "compressed": lambda x, e, src, dst: torch.sparse.mm(adjacency(src, dst).to_sparse_csr(), x.repeat(1, 2)),
    "grouped weights": lambda x, e, src, dst: e.repeat(2, 1).view(4, -1, 8) @ x[:7].view(4, 8, 7),
    "stacked input": lambda x, e, src, dst: F.linear(e.view(2, -1, WIDTH), x[:256], x[:256, 0]),
    "stacked weights": lambda x, e, src, dst: e[None] @ x[: 8 * WIDTH].view(8, WIDTH, WIDTH),
}
TORCHS = {
    "negative index": lambda x, e, src, dst: x[src - 1],
    "mask": lambda x, e, src, dst: e[src > 5],
    "half": lambda x, e, src, dst: x.bfloat16()[src],
    "index by column": lambda x, e, src, dst: torch.zeros(NODES, WIDTH).scatter_reduce_(
        0, (dst[:, None] + torch.arange(WIDTH)) % NODES, e, "amax", include_self=False
    ),
    "maximum into ones": lambda x, e, src, dst: torch.ones(NODES, WIDTH).scatter_reduce_(
        0, spread(dst, e), e, "amax", include_self=False
    ),
    "sparse mean": lambda x, e, src, dst: torch.sparse.mm(adjacency(src, dst).to_sparse_csr(), x, "mean"),
    "trained matrix": lambda x, e, src, dst: torch.sparse.mm(
        torch.sparse_coo_tensor(torch.stack([dst, src]), e[:, 0], (NODES, NODES)), x
    ),
}


@pytest.mark.parametrize("name", [*OURS, *TORCHS])
def test_results_and_gradients_are_torchs(name):
    function, arguments = {**OURS, **TORCHS}[name], inputs()
    with launches() as seen:
        found = with_gradients(captured(function)(*arguments), arguments[:2])
    wanted = with_gradients(function(*arguments), arguments[:2])
    assert_agree(found, wanted)
    assert (type(found[0]), found[0].dtype, found[0].stride()) == (torch.Tensor, wanted[0].dtype, wanted[0].stride())
    assert bool(seen) == (name in OURS)


@pytest.mark.parametrize("name", ["index", "max pool with ties", "compressed"])
def test_second_and_batched_derivatives(name):
    results = []
    for run in (captured(OURS[name]), OURS[name]):
        x, e, *ends = inputs()
        out, leaf = run(x, e, *ends), e if "pool" in name else x
        if name != "compressed":  # torch has no rule for it
            seeds = torch.stack([out.detach(), out.detach().cos()])
            results += torch.autograd.grad(out, leaf, seeds, retain_graph=True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(out.sin().sum(), leaf, create_graph=True)
        results += with_gradients(grad, [leaf])
    assert_agree(results[: len(results) // 2], results[len(results) // 2 :], 1e-3)


@pytest.mark.parametrize("name", ["index", "max pool with ties"])
def test_an_index_out_of_range_gets_torchs_error(name):
    x, e, src, dst = inputs()
    src[-1] = dst[-1] = NODES
    with pytest.raises((IndexError, RuntimeError, ValueError)) as wanted:
        OURS[name](x, e, src, dst)
    with pytest.raises(wanted.type) as found:
        captured(OURS[name])(x, e, src, dst)
    assert str(found.value) == str(wanted.value)


@pytest.mark.parametrize("drop", [lambda x: F.dropout(x, 0.25), lambda x: torch.dropout(x, 0.25, True)])
def test_dropout_gives_an_ordinary_tensor_and_a_gradient_to_zeros_too(drop):
    x, _, src, _ = inputs()
    with torch.no_grad():
        x[1:] *= torch.rand(NODES - 1, WIDTH) < 0.1
        x[0] = torch.nan
    with launches() as seen:
        out = captured(lambda x, index: drop(x))(x, src)
    (factors,) = torch.autograd.grad(out.sum(), x)
    assert (seen, type(out)) == (["dropout"], torch.Tensor)
    assert_agree(factors.unique(), torch.tensor([0, 4 / 3]))
    assert factors[x == 0].mean().item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(out, x * factors, equal_nan=True)


def test_dropout_keeps_torchs_limits():
    x, _, src, _ = inputs()
    run = captured(lambda index, *args, **kwargs: F.dropout(*args, **kwargs))
    assert run(src, x, 0.5, False) is x
    assert not run(src, x, 1.0).any()
    assert run(src, x.t()).stride() == x.t().stride()
    assert run(src, y := x * 1, 0.5, True, True) is y
    with pytest.raises(ValueError, match="dropout probability"):
        run(src, x, 1.5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_module", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(reentrant, is_module):
    def block(x, index):
        return F.dropout(x).square()

    x, _, src, _ = inputs()
    inner = captured(block) if is_module else block
    out = captured(lambda x, index: checkpoint(inner, x, index, use_reentrant=reentrant))(x, src)
    out.sum().backward()
    assert_agree(x.grad, 8 * x * (out != 0))


DATA = Data(edge_index=random_edges(NODES, EDGES))


class FromGlobal(Model):
    @torch.no_grad()
    def forward(self):
        return is_capturing() and DATA.num_edges == EDGES


def test_a_graph_is_found_among_the_variables_around_forward():
    edge_index = DATA.edge_index

    class FromClosure(Model):
        def forward(self):
            return is_capturing() and edge_index.dim() == 2

    assert pyg_ext.accelerate(FromGlobal(None))()
    assert pyg_ext.accelerate(FromClosure(None))()
    edge_index = edge_index[:, :9]
    assert not pyg_ext.accelerate(FromClosure(None))()


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_middling_pool_of_sorted_rows_is_left_to_torch(is_sorted):
    x, batch = torch.randn(8 * EDGES, 64, requires_grad=True), torch.arange(8 * EDGES) // 32
    batch, model = batch if is_sorted else batch.flip(0), captured(pyg.global_add_pool)
    with launches() as seen:
        found = with_gradients(model(x, batch), [x])
    assert_agree(found, with_gradients(pyg.global_add_pool(x, batch), [x]))
    assert (seen == ["rule"]) == is_sorted


def test_only_mappings_that_hold_their_values_are_searched(tmp_path):
    model, graph = captured(lambda graph: is_capturing()), {"edge_index": DATA.edge_index}
    np.savez(tmp_path / "statistics.npz", mean=np.ones(3))
    with np.load(tmp_path / "statistics.npz") as model.closed_file:
        pass
    assert all(model(each) for each in (graph, UserDict(graph), DATA.stores[0]))


def test_weights_are_measured_once_they_all_have_their_widths():
    model = pyg_ext.accelerate(Calls(lambda index: is_capturing()))
    model.lazy = torch.nn.LazyLinear(2)
    assert not model(DATA.edge_index)
    model.lazy(torch.ones(1024))
    assert model(DATA.edge_index)
    with mock.patch.object(model, "parameters", side_effect=AssertionError):
        assert model(DATA.edge_index)


def test_a_model_in_training_is_captured_sooner():
    model, index = captured(lambda index: is_capturing()), torch.zeros(1024, dtype=torch.long)
    assert model(index)
    assert not model(index[1:])
    assert not model.eval()(index)


def test_a_citation_model_follows_stock_on_bags_of_words():
    x, edge_index = (torch.rand(NODES, 300) < 0.02) * torch.rand(NODES, 300), random_edges(NODES, 2 * EDGES)
    stock = pyg.Sequential("x, e", [(pyg.ARMAConv(300, 16, 2), "x, e -> x"), (pyg.TAGConv(16, 7), "x, e -> x")])
    ours = pyg_ext.accelerate(copy.deepcopy(stock))
    with launches() as seen:
        found = with_gradients(ours(x, edge_index), ours.parameters())
    assert_agree(found, with_gradients(stock(x, edge_index), stock.parameters()))
    assert "matmul" in seen


def test_a_gathered_factor_that_is_stored_reaches_the_grouped_product():
    def grouped(x, e, src, dst):
        return x[src.repeat(16)].view(-1, 4, 8).transpose(0, 1).contiguous() @ e[:7].view(4, 8, 7)

    arguments = inputs()
    with launches() as seen:
        found = with_gradients(captured(grouped)(*arguments), arguments[:2])
    assert_agree(found, with_gradients(grouped(*arguments), arguments[:2]))
    assert "segment_matmul" in seen


@pytest.mark.parametrize("record_shapes", [False, True])
def test_a_profiler_that_records_shapes_sees_stocks_code(record_shapes):
    def summed(x, e, src, dst):
        return torch.zeros_like(x).index_add_(0, dst.repeat(16), x[src.repeat(16)]), is_capturing()

    arguments = inputs()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes):
        found, was_captured = captured(summed)(*arguments)
    assert_agree(found, summed(*arguments)[0])
    assert was_captured != record_shapes
