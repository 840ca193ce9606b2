import pytest
import torch

import pyg_ext
from pyg_ext.nn import Dropout
from pyg_ext.ops import dropout
from tests.support import assert_agree


@pytest.mark.parametrize("route", ["fused", "reference", "messages"])
@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_kept_values_are_scaled_and_the_gradient_has_the_same_mask(device, route, p):
    x = (torch.rand(300, 333, device=device) + 1).T.requires_grad_()
    with pyg_ext.backend(route):
        out = dropout(x, p)
    kept, seed = out != 0, torch.randn_like(x)
    assert kept.float().mean().item() == pytest.approx(1 - p, abs=0.006)
    assert_agree([out, *torch.autograd.grad(out, x, seed)], [x * kept / (1 - p), seed * kept / (1 - p)])


def test_values_are_dropped_independently(device):
    with pyg_ext.backend("fused"):
        first, second = (dropout(torch.ones(2**20, device=device)) - 1 for _ in range(2))
    pairs = [(first, second), *((first, first.roll(step)) for step in (1, 2, 16, 256, 4096, 4097))]
    assert max(abs((a * b).mean().item()) for a, b in pairs) < 0.005  # five deviations


def test_it_repeats_from_the_seed_and_stores_no_mask(device):
    x, saved, outputs = torch.ones(1000, device=device, requires_grad=True), [], []
    for _ in range(2):
        torch.manual_seed(5)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x), pyg_ext.backend("fused"):
            outputs.append(Dropout()(x))
    assert torch.equal(*outputs)
    assert max(part.numel() for part in saved) == 2  # the seed


@pytest.mark.parametrize(("size", "is_torchs"), [(100, True), (5000, False)])
def test_only_small_tensors_are_left_to_torch(size, is_torchs):
    outputs = []
    for function in (dropout, torch.nn.functional.dropout):
        torch.manual_seed(0)
        outputs.append(function(torch.ones(size)))
    assert torch.equal(*outputs) == is_torchs


def test_a_transposed_input_keeps_its_strides():
    x = torch.ones(100, 8, 16).transpose(0, 1)
    assert Dropout()(x).stride() == torch.nn.Dropout()(x).stride() == x.stride()


def test_a_model_traced_by_fx_follows_its_mode():
    x, model = torch.ones(100), torch.fx.symbolic_trace(torch.nn.Sequential(Dropout()))
    assert model(x).unique().tolist() == [0, 2]
    assert torch.equal(model.eval()(x), x)


@pyg_ext.backend("fused")
def test_limits_and_modes():
    x = torch.randn(5, 7)
    assert dropout(x, 0.0) is x
    assert Dropout().eval()(x) is x
    assert not dropout(x, 1.0).any()
    assert dropout(x[:0]).shape == (0, 7)
    assert dropout(torch.tensor(1.0)).item() in (0, 2)
    assert isinstance(Dropout(), torch.nn.Dropout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pyg_ext.backend("fused")
def test_dtypes(device, dtype):
    out = dropout(torch.ones(100, dtype=dtype, device=device))
    assert out.dtype == dtype
    assert out.unique().tolist() == [0, 2]


@pyg_ext.backend("fused")
def test_in_place():
    leaf = torch.ones(100, requires_grad=True)
    x = leaf * 1
    assert Dropout(inplace=True)(x) is x
    assert x.unique().tolist() == [0, 2]
    assert torch.equal(torch.autograd.grad(x.sum(), leaf)[0], x)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_input_stays_sparse(device, layout):
    x = (torch.rand(200, 500, device=device) < 0.1).float()
    out = dropout(x.to_sparse(layout=layout))
    assert out.layout == layout
    dense = out.to_dense()
    assert torch.equal(dense, 2 * x * (dense != 0))
    assert (dense.sum() / x.sum()).item() == pytest.approx(1, abs=0.04)


def test_second_derivative_and_vmap():
    def run(x):
        torch.manual_seed(1)
        return dropout(x.sin())

    with pyg_ext.backend("fused"):
        assert torch.autograd.gradgradcheck(run, torch.randn(20, dtype=torch.float64, requires_grad=True))
    first, second = torch.vmap(dropout, randomness="different")(torch.ones(2, 100))
    assert not torch.equal(first, second)


def test_bad_input():
    with pytest.raises(ValueError, match="'p' is a probability"):
        dropout(torch.ones(3), float("nan"))
    with pytest.raises(ValueError, match="'input' must be floating-point"):
        dropout(torch.ones(3, dtype=torch.long))


def test_torchscript():
    scripted, x = torch.jit.script(torch.nn.Sequential(pyg_ext.nn.Dropout(0.5))), torch.ones(1000)
    assert scripted(x).unique().tolist() == torch.jit.script(pyg_ext.ops.dropout)(x).unique().tolist() == [0, 2]
    assert torch.equal(scripted.eval()(x), x)
