"""Random programs give plain torch's results and gradients when they are captured."""

import pytest
import torch

from tests.fusion.draws import check_draw, check_numerically

KINDS = {
    "float32": {},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "second derivatives": {"dtype": torch.float64, "order": 2},
    "with stops": {"may_stop": True},
    "networks": {"has_networks": True},
    "second derivatives of networks": {"has_networks": True, "dtype": torch.float64, "order": 2},
}


def seeds(kind, first, count):
    start = 100_000 * list(KINDS).index(kind) + first
    return range(start, start + count)


@pytest.mark.parametrize("kind", KINDS)
def test_a_few_draws(kind):
    for seed in seeds(kind, 0, 16 if kind == "float32" else 4):
        check_draw(seed, **KINDS[kind])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_draws(kind):
    for seed in seeds(kind, 16, 20):
        check_draw(seed, **KINDS[kind])


@pytest.mark.parametrize("seed", [0, 1, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10)]])
def test_second_derivatives_match_finite_differences(seed):
    check_numerically(seed)
