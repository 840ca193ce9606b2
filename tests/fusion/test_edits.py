"""A gather copies, so no later edit to what it read may show, however late the expression runs."""

import threading

import pytest
import torch
from torch_geometric import nn as pyg

import pyg_ext
from tests.dropin.programs import EDGES, NODES, WIDTH, any_size, captured, compare, inputs, total  # noqa: F401
from tests.support import assert_agree, largest_allocation, with_gradients


@torch.jit.script
def scripted_zero(x: torch.Tensor) -> None:
    x.detach().zero_()


class Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.detach().zero_()


def in_inference_mode(x):
    with torch.inference_mode():
        x.zero_()


EDITS = {
    "method": lambda x: x.zero_(),
    "operator": lambda x: x.__imul__(0),
    "item": lambda x: x.__setitem__(slice(0, 20), 1),
    "view": lambda x: x.view(-1)[:200].zero_(),
    "data": lambda x: x.data.zero_(),
    "new data": lambda x: setattr(x, "data", torch.zeros_like(x)),
    "numpy": lambda x: x.detach().numpy().fill(0),
    "out": lambda x: torch.zeros(x.shape, dtype=x.dtype, out=x.detach()),
    "inplace": lambda x: torch.nn.functional.threshold(x.detach(), 9, 0, inplace=True),
    "init": torch.nn.init.zeros_,
    "foreach": lambda x: torch._foreach_zero_([x.detach()]),
    "torch.ops": lambda x: torch.ops.aten.zero_(x.detach()),
    "script": scripted_zero,
    "function": Zero.apply,
    "inference mode": in_inference_mode,
}


def product(x, e, src, dst):
    return total((x[src] + e).tanh(), dst)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("which", ["source", "edge operand"])
def test_an_edit_before_the_expression_runs(which, edit):
    def function(x, e, src, dst):
        messages = (x[src] + e).tanh()
        EDITS[edit](x if which == "source" else e)
        return total(messages, dst)

    compare(function)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_an_index_between_two_gathers(edit):
    def function(x, e, src, dst):
        x, e = x.detach(), e.detach()  # or stock's backward would read the edited index
        messages = (x[src] + e).tanh()
        EDITS[edit](src)
        return total(messages, dst), product(x, e, src, dst)

    compare(function)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("which", [0, 1], ids=["source", "edge operand"])
def test_an_edit_after_the_call_and_before_backward(which, edit):
    compare(product, after=lambda *arguments: EDITS[edit](arguments[which]))


@pytest.mark.parametrize("when", ["within", "after"])
def test_edits_through_arrays_that_were_made_before_the_call(when):
    found = []
    for wrap in (captured, lambda function: function):
        x, e, src, dst = inputs()
        arrays = [x.detach().numpy(), e.detach().numpy()]

        def function(x, e, src, dst, arrays=arrays):
            messages = (x[src] + e).tanh()
            for array in arrays * (when == "within"):
                array.fill(0)
            return total(messages, dst)

        out = wrap(function)(x, e, src, dst)
        for array in arrays:
            array.fill(1)
        found.append(with_gradients(out, [x, e]))
    assert_agree(*found)


def test_an_edge_operand_is_not_copied_unless_it_is_edited():
    (x, e, src, dst), model = inputs(), captured(product)
    assert largest_allocation(lambda: model(x, e.detach(), src, dst).sum().backward()) < e.nbytes / 2


def test_an_edit_that_cannot_be_seen_is_an_error():
    def function(x, e, src, dst):
        messages = x[src]
        thread = threading.Thread(target=x.detach().zero_)
        thread.start()
        thread.join()
        return total(messages, dst)

    with pytest.raises(RuntimeError, match="edited in place, by native code or another thread"):
        captured(function)(*inputs())


def test_running_statistics_are_read_when_stock_reads_them():
    def function(x, e, src, dst):
        norm = torch.nn.BatchNorm1d(WIDTH)
        before = x[src] + norm.running_mean
        norm(x.detach())
        return total(before, dst), total(x[src] + norm.running_mean, dst)

    compare(function)


@pytest.mark.parametrize("target", ["base", "view", "slice", "row", "detached"])
def test_edits_show_through_views(target):
    def function(x, e, src, dst):
        base = x[src]
        views = {"base": base, "view": base.view(EDGES, 2, -1), "slice": base[:, :4], "row": base[3]}
        if target != "row":
            del views["row"]
        earlier = base * 2
        (base.detach() if target == "detached" else views[target]).mul_(3)
        return [total(earlier, dst), total(base, dst), *[view * 1 for view in views.values()]]

    compare(function, fuses=target != "row")


@pytest.mark.parametrize("reduce", ["sum", "amax", "mean"])
def test_writes_into_an_output(reduce):
    def function(x, e, src, dst):
        index = dst.view(-1, 1).expand(EDGES, WIDTH)
        return x.new_zeros(NODES, WIDTH).scatter_reduce(0, index, x[src], reduce, include_self=False)

    x, e, src, dst = inputs()
    expected = with_gradients((function(x, e, src, dst) * 2).relu(), [x])
    assert_agree(with_gradients(captured(function)(x, e, src, dst).mul_(2).relu_(), [x]), expected)


def test_a_scatter_into_a_tensor_shows_through_its_views():
    def function(x, e, src, dst):
        out = torch.zeros(NODES, WIDTH)
        flat, array = out.view(-1), torch.zeros(NODES, WIDTH).numpy()
        out.index_add_(0, dst, x[src])
        torch.from_numpy(array).index_add_(0, dst, x[src].detach())
        return flat * 1, torch.tensor(array)

    compare(function)


@pytest.mark.parametrize("edit", ["method", "data", "numpy"])
def test_the_cache_is_never_stale(edit):
    (x, e, src, dst), model = inputs(), captured(product)
    for index in (src, dst):
        model(x, e, src, dst)
        EDITS[edit](index[:100])
        assert_agree(*(with_gradients(run(x, e, src, dst), [x, e]) for run in (model, product)))


def test_a_layer_that_caches_keeps_its_first_graph():
    x, _, src, dst = inputs()
    stock, ours = pyg.SGConv(WIDTH, 7, K=2, cached=True), pyg_ext.accelerate(pyg.SGConv(WIDTH, 7, K=2, cached=True))
    ours.load_state_dict(stock.state_dict())
    for edge_index in (torch.stack([src, dst]), torch.stack([dst, src])):
        assert_agree(ours(x, edge_index), stock(x, edge_index))
        assert type(ours._cached_x) is torch.Tensor
