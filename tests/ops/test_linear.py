"""Products with a factor of mostly zeros, or with few columns, against float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_ext.kernels.cpu import sparse_factor, thin_products
from pyg_ext.ops.dense import linear as dense
from tests.support import assert_agree, torch_threads, with_gradients


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(dense, "is_large_product", lambda *sizes: True)
    monkeypatch.setattr(thin_products, "HAS_AVX512", True)
    for module in (sparse_factor, thin_products):
        monkeypatch.setattr(module, "_MIN_VALUES", 1)
        monkeypatch.setattr(module, "_ROWS_PER_SUM", 100)


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def compare(x, columns, edit=lambda x, weight, grad: None):
    weight, bias, grad = torch.randn(columns, x.size(1)), torch.randn(columns), torch.randn(len(x), columns)
    edit(x, weight, grad)
    results = []
    for function, dtype in ((dense.linear, torch.float32), (torch.nn.functional.linear, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (x, weight, bias)]
        out = function(*leaves)
        results.append([each.float() for each in (out, *torch.autograd.grad(out, leaves, grad.to(dtype)))])
    torch.testing.assert_close(*results, equal_nan=True, atol=2e-4, rtol=1e-4)


def bags(rows, width):
    x = torch.randn(rows, width) * (torch.rand(rows, width) < 0.01)
    x[rows // 2], x[0] = 1, 0
    return x


@given(st.integers(200, 700), st.integers(128, 333), st.sampled_from([7, 47, 150]), st.sampled_from([1, 3]))
def test_zeros_are_skipped(rows, width, columns, threads):
    with spy(sparse_factor, "_sparse_times") as there, spy(sparse_factor, "_times_sparse") as back:
        with torch_threads(threads):
            compare(bags(rows, width), columns)
        assert there.called
        assert back.called


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_what_is_not_finite_spreads_through_zeros(which, number):
    compare(bags(300, 130), 7, lambda *tensors: tensors[which][5, 3].fill_(number))


def test_an_edit_through_numpy_is_seen():
    x, weight = bags(300, 130), torch.randn(7, 130, requires_grad=True)
    for row in range(2):
        x.numpy()[row] = 3
        assert_agree(with_gradients(dense.linear(x, weight), [weight]), with_gradients(x @ weight.t(), [weight]))


@given(st.integers(9, 600), st.integers(256, 333), st.integers(1, 8), st.sampled_from([1, 3]))
def test_few_columns(rows, width, columns, threads):
    with spy(thin_products, "_dots") as there, spy(thin_products, "_weighted_sums") as back, torch_threads(threads):
        compare(torch.randn(rows, width), columns)
    assert there.called
    assert back.called
