"""The self-test passes sound kernels and fails each broken one. The CPU's kernels stand in for a GPU's."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from pyg_ext.kernels import cpu
from pyg_ext.kernels.selftest import Mismatch, SelfTest

KERNELS = "aggregate edge_gradients node_scores node_scores_backward segment_softmax segment_softmax_backward"


def run():
    test = SelfTest(cpu, torch.device("cpu"), torch.float32)
    test.check_dropout()
    test.check_graph_kernels()
    test.check_programs()


def test_sound_kernels_pass_and_draw_nothing_from_torchs_generator():
    before = torch.get_rng_state()
    run()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize("name", [*KERNELS.split(), "attention", "attention_backward", "dropout", "run_program"])
def test_a_broken_kernel_fails(monkeypatch, name, factor):
    sound = getattr(cpu, name)
    monkeypatch.setattr(cpu, name, lambda *a, **k: tree_map_only(torch.Tensor, lambda x: x * factor, sound(*a, **k)))
    with pytest.raises(Mismatch):
        run()


def test_a_checksum_that_sees_nothing_fails(monkeypatch):
    monkeypatch.setattr(cpu, "unchanged", lambda index, known: True)
    with pytest.raises(Mismatch, match="checksum"):
        run()
