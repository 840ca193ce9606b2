"""`segment_matmul` against a loop of torch's own products."""

from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyg_ext
from pyg_ext.kernels import cpu, reference
from pyg_ext.ops import segment_matmul
from tests.support import assert_agree, largest_allocation, torch_threads, with_gradients

DEPTH = WIDTH = 16  # each other width compiles kernels


def sample(lengths, device="cpu", dtype=torch.float32, depth=DEPTH, width=WIDTH):
    x, weight = torch.randn(sum(lengths), depth), torch.randn(len(lengths), depth, width)
    x, weight = (part.to(device, dtype).requires_grad_() for part in (x, weight))
    return x, torch.tensor([*accumulate(lengths, initial=0)], device=device), weight


def by_loop(x, ptr, weight):
    parts = [x[a:b].double() @ matrix for (a, b), matrix in zip(pairwise(ptr.tolist()), weight.double(), strict=True)]
    return torch.cat([x[:0].double() @ weight.double().sum(0), *parts])


def check(x, ptr, weight, routes=("auto", "fused", "reference")):
    expected = with_gradients(by_loop(x, ptr, weight), [x, weight])
    for route in routes:
        with pyg_ext.backend(route):
            found = with_gradients(segment_matmul(x, ptr, weight), [x, weight])
        assert found[0].dtype == x.dtype
        assert_agree(found, expected)


@given(lengths=st.lists(st.sampled_from([0, 0, 1, 5, 6, 7, 97, 300]), max_size=8))
def test_any_segments(device, lengths):
    check(*sample(lengths, device))


@pytest.mark.parametrize("shape", [(7, 16), pytest.param((150, 47), marks=pytest.mark.slow)], ids=str)
def test_other_shapes(device, shape):
    check(*sample([3, 0, 140], device, torch.float32, *shape))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_precisions(device, dtype):
    check(*sample([3, 0, 140], device, dtype))


@pytest.mark.parametrize(("depth", "width"), [(0, WIDTH), (DEPTH, 0)])
def test_no_columns(device, depth, width):
    check(*sample([3, 0, 4], device, depth=depth, width=width))


@pytest.mark.parametrize("threads", [1, 3])
def test_thousands_of_segments_and_one_that_is_cut(device, threads):
    with torch_threads(threads):
        check(*sample([0, 2, 0, 0, 1] * 300 + [20_000] + [0, 3] * 300, device))


def test_segments_so_large_that_all_threads_share_each():
    with torch_threads(2), mock.patch.object(cpu.products, "_LARGE_SEGMENT_WORK", 1):
        check(*sample([900, 0, 1, 40]), routes=["fused"])


@pytest.mark.parametrize("route", ["fused", "reference"])
def test_memory_follows_the_rows_and_the_weights(route):
    x, ptr, weight = sample([1] * 1000 + [20_000], depth=DEPTH, width=DEPTH)
    with pyg_ext.backend(route):
        largest = largest_allocation(lambda: segment_matmul(x, ptr, weight).sum().backward())
    assert largest <= 2.1 * max(x.nbytes, weight.nbytes)


def test_an_infinite_value_stays_in_its_segment(device):
    x, ptr, weight = sample([3, 0, 4, 2], device)
    x.data[0], weight.data[[1, 3]] = torch.inf, torch.nan
    for route in ("fused", "reference"):
        with pyg_ext.backend(route):
            out, of_x, of_weight = with_gradients(segment_matmul(x, ptr, weight), [x, weight])
        assert all(part.isfinite().all() for part in (out[1:7], of_x[:7], of_weight[1:]))


def test_strides_and_an_output_that_is_edited(device):
    x, ptr, weight = sample([5, 0, 9], device)
    check(x.T.contiguous().T, ptr.int().cpu(), weight[:1].mT.contiguous().mT.expand(3, -1, -1))
    found, wanted = (torch.autograd.grad(f(x, ptr, weight).relu_().sum(), weight) for f in (segment_matmul, by_loop))
    assert_agree(found, wanted)


def test_higher_derivatives_run_on_the_kernels(device):
    x, ptr, weight = sample([5, 0, 9], device, torch.float64)

    def derivatives(function):
        found = [function(x, ptr, weight)]
        for _ in range(3):
            found = torch.autograd.grad(sum(part.sin().sum() for part in found), [x, weight], create_graph=True)
        return found

    with pyg_ext.backend("fused"), mock.patch.object(reference, "segment_matmul", side_effect=AssertionError):
        assert_agree(derivatives(segment_matmul), derivatives(by_loop))


def test_gradcheck_with_batched_and_forward_gradients():
    x, ptr, weight = sample([2, 0, 1], dtype=torch.float64)
    call = lambda x, weight: segment_matmul(x, ptr, weight)  # noqa: E731
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(call, (x, weight), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, (x, weight), **options)


@pytest.mark.slow
def test_vmap_autocast_and_compile():
    x, ptr, weight = sample([5, 0, 9])
    expected = with_gradients(by_loop(x, ptr, weight), [x, weight])
    assert_agree(torch.vmap(segment_matmul, (None, None, 0))(x, ptr, torch.stack([weight, -weight]))[1], -expected[0])
    with torch.autocast("cpu"):
        out = segment_matmul(x.bfloat16(), ptr, weight)
    assert out.dtype == torch.bfloat16
    assert_agree(out, expected[0])
    compiled = torch.compile(segment_matmul, backend="aot_eager", fullgraph=True)
    assert_agree(with_gradients(compiled(x, ptr, weight), [x, weight]), expected)


@pytest.mark.parametrize("route", ["auto", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ptr": torch.tensor([0, 6, 4, 8])}, r"'ptr' must never fall, but goes from 6 to 4 at ptr\[2\]"),
        ({"ptr": torch.tensor([0, 2, 4, 7])}, "'ptr' must end at the number of elements, 8, but ends at 7"),
        ({"ptr": torch.tensor([0, 2, 4, 9])}, "but ends at 9"),
        ({"ptr": torch.tensor([1, 2, 4, 8])}, "'ptr' must start at 0, but starts at 1"),
        ({"ptr": torch.tensor([0, 4, 8])}, "'ptr' has 3 offsets, but the 3 matrices of 'weight' need 4"),
        ({"ptr": torch.tensor([0.0, 2, 4, 8])}, "'ptr' must hold integers"),
        ({"weight": torch.ones(3, 5, 2)}, r"'weight' must have shape \[segments, in_channels=16, out_channels\]"),
        ({"weight": torch.ones(3, DEPTH, 2).double()}, r"'x' is torch.float32, but 'weight' is torch.float64"),
        ({"x": torch.ones(8)}, "'x' must have shape"),
    ],
)
def test_bad_input(route, change, message):
    arguments = dict(zip(("x", "ptr", "weight"), sample([2, 2, 4]), strict=True))
    with pyg_ext.backend(route), pytest.raises(ValueError, match=message):
        segment_matmul(**arguments | change)
