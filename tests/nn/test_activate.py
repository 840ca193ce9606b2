import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import BatchNorm1d, functional

from pyg_ext import backend
from pyg_ext.kernels import cpu
from pyg_ext.nn import activate
from pyg_ext.nn.norm_act import between_layers
from tests.support import assert_agree, torch_threads, with_gradients

ACTIVATIONS = {None: torch.clone, "relu": functional.relu, "elu": functional.elu}
NORMS = [None, {}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}]


def random_norm(width, dtype=torch.float32, **options):
    norm = BatchNorm1d(width, dtype=dtype, **options)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    return norm


def seeded(function, *arguments):
    torch.manual_seed(3)
    return function(*arguments)


def factors_like(x, dropout):
    return seeded(activate, torch.ones_like(x), None, None, dropout)


def leaves(x, norm):
    return [x, *(norm.parameters() if norm else ())]


@given(
    rows=st.sampled_from([2, 5, 64, 65, 300]),
    width=st.integers(1, 70),
    options=st.sampled_from(NORMS),
    activation=st.sampled_from(list(ACTIVATIONS)),
    dropout=st.sampled_from([0.0, 0.3, 1.0]),
    route=st.sampled_from(["fused", "reference"]),
    private=st.booleans(),
)
def test_agrees_with_torchs_modules(rows, width, options, activation, dropout, route, private):
    torch.manual_seed(rows + width)
    ours = None if options is None else random_norm(width, torch.float64, **options)
    stock = copy.deepcopy(ours)
    for training in (True, True, False):
        x = (torch.randn(width, rows, dtype=torch.float64) * 2 + 1).t().requires_grad_()
        with backend(route):
            output = seeded(between_layers, x, ours and ours.train(training), activation, dropout, training, private)
        expected = ACTIVATIONS[activation](stock.train(training)(x) if stock else x)
        expected = expected * factors_like(x, dropout if training else 0.0)
        assert_agree(with_gradients(output, leaves(x, ours)), with_gradients(expected, leaves(x, stock)))
        if ours:
            assert_agree(list(ours.buffers()), list(stock.buffers()))


@pytest.mark.parametrize("mean", [0.0, 1e4])
def test_single_precision_is_stable_at_large_means(mean):
    ours = random_norm(20, momentum=1.0)
    exact = copy.deepcopy(ours).double()
    x = (torch.randn(50_001, 20) + mean).requires_grad_()
    with backend("fused"), torch_threads(2):
        actual = with_gradients(activate(x, ours, "elu"), leaves(x, ours))
    # The mean itself is rounded to the spacing of the data, which is 1e-3 at 1e4.
    assert_agree(actual, with_gradients(functional.elu(exact(x.double())), leaves(x, exact)), 1e-3 if mean else 1e-5)
    assert_agree(list(ours.buffers()), list(exact.buffers()), 1e-6)


def test_the_same_seed_gives_the_same_bits_on_any_number_of_threads():
    x, norm = torch.randn(3000, 100, requires_grad=True), random_norm(100)
    results = []
    for threads in (1, 2):
        with torch_threads(threads):
            results.append(with_gradients(seeded(activate, x, norm, "elu", 0.4), leaves(x, norm)))
    assert all(map(torch.equal, *results))
    assert not torch.equal(activate(x, norm, "elu", 0.4), results[0][0])


def test_dropout_is_fair_to_every_row_and_column():
    factors = factors_like(torch.empty(1000, 1000), 0.3)
    assert_agree(factors.unique(), torch.tensor([0, 1 / 0.7]))
    for axis in (0, 1):
        shares = (factors == 0).double().mean(axis)
        assert abs(shares.mean() - 0.3) < 0.002
        assert shares.std() == pytest.approx((0.3 * 0.7 / 1000) ** 0.5, rel=0.1)


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
@pytest.mark.parametrize("kind", ["training", "evaluating", "bare", "private"])
def test_double_backward(kind, activation):
    norm = None if kind in ("bare", "private") else random_norm(3, torch.float64).train(kind == "training")

    def function(x, *_):
        return seeded(between_layers, x, norm, activation, 0.3, True, kind == "private").square()

    inputs = leaves(torch.randn(6, 3, dtype=torch.float64, requires_grad=True), norm)
    plain = torch.autograd.grad(function(*inputs).sum(), inputs)
    assert_agree(torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True), plain)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_the_kernels_run_and_leave_the_callers_gradient_alone(monkeypatch):
    calls, kernel = [], cpu.activate
    monkeypatch.setattr(cpu, "activate", lambda *arguments: calls.append(1) or kernel(*arguments))
    x, grad = torch.randn(9, 4, requires_grad=True), torch.ones(9, 4)
    for norm in (None, BatchNorm1d(4)):
        activate(x, norm, "relu", 0.5).add_(1).backward(grad)
    assert len(calls) == 2
    assert grad.eq(1).all()


def test_hooks_other_norms_and_other_shapes_go_through_torch():
    x, seen, watched, other = torch.randn(9, 4), [], BatchNorm1d(4), torch.nn.LayerNorm(4)
    watched.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert_agree(activate(x, watched), seen[0].relu())
    assert_agree(activate(x, other), other(x).relu())
    assert_agree(activate(x.view(3, 3, 4), None, "elu"), functional.elu(x).view(3, 3, 4))
    assert activate(x[:0], BatchNorm1d(4), "relu", 0.5).shape == (0, 4)


@pytest.mark.parametrize("activation", ["relu", "elu"])
def test_infinities_and_nan_are_torchs(activation):
    x = torch.tensor([[torch.nan, torch.inf, -torch.inf, 0.0, 1e30, -1e30]])
    torch.testing.assert_close(activate(x, None, activation), ACTIVATIONS[activation](x), equal_nan=True)


def test_half_precision_keeps_fine_running_statistics():
    x, ours, stock = torch.randn(99, 4).bfloat16(), BatchNorm1d(4), BatchNorm1d(4)
    output = activate(x, ours)
    assert output.dtype == torch.bfloat16
    assert_agree([output, *ours.buffers()], [stock(x.float()).relu(), *stock.buffers()])


def test_compiles_whole():
    ours, x = random_norm(5), torch.randn(20, 5, requires_grad=True)
    eager = copy.deepcopy(ours)
    compiled = torch.compile(activate, backend="aot_eager", fullgraph=True)
    actual = with_gradients(seeded(compiled, x, ours, "elu", 0.3), leaves(x, ours))
    expected = with_gradients(seeded(activate, x, eager, "elu", 0.3), leaves(x, eager))
    assert_agree([*actual, *ours.buffers()], [*expected, *eager.buffers()])


def test_bad_input_is_named():
    x = torch.randn(9, 4)
    with pytest.raises(ValueError, match=r"'activation'.*'tanh'"):
        activate(x, None, "tanh")
    with pytest.raises(ValueError, match="'dropout' is a probability"):
        activate(x, dropout=1.5)
    with pytest.raises(ValueError, match=r"'norm.weight' must have shape \[features=4\]"):
        activate(x, BatchNorm1d(5))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        activate(x[:1], BatchNorm1d(4))
