"""The self-test passes sound kernels and fails each broken one.

The CPU's kernels stand in for a GPU's. `test_triton` does the same in the interpreter, for those that only a GPU has.
"""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from pyg_ext.fusion import routing
from pyg_ext.kernels.selftest import Mismatch, SelfTest

GRAPH_KERNELS = (
    *("aggregate", "edge_gradients", "node_scores", "node_scores_backward"),
    *("segment_softmax", "segment_softmax_backward", "attention", "attention_backward"),
)


def run(name=None):
    test = SelfTest(routing.load_kernels("cpu"), torch.device("cpu"), torch.float32)
    if name in (*GRAPH_KERNELS, "unchanged"):
        test.check_graph_kernels()
    else:
        test.check_dropout()
        test.check_programs()


def test_sound_kernels_pass_and_draw_nothing_from_torchs_generator():
    before = torch.get_rng_state()
    run()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize("name", ["dropout", "run_program", "segment_matmul", "outer_sums"])
def test_a_broken_kernel_fails(name, factor):
    kernels = routing.load_kernels("cpu")
    sound = getattr(kernels, name)

    def broken(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: x * factor, sound(*args, **kwargs))

    with mock.patch.object(kernels, name, broken), pytest.raises(Mismatch):
        run(name)


def test_a_checksum_that_sees_nothing_fails(monkeypatch):
    monkeypatch.setattr(routing.load_kernels("cpu"), "unchanged", lambda index, known: True)
    with pytest.raises(Mismatch, match="checksum"):
        run("unchanged")
