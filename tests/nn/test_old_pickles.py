"""Models that version 0.1.0 saved whole, with `torch.save`, each beside its inputs and its output."""

import io
import lzma
from pathlib import Path

import torch

from pyg_ext import nn
from tests.support import assert_agree


def test_they_load_and_give_the_same_outputs():
    stored = lzma.decompress(Path(__file__).with_name("models_v1.pt.xz").read_bytes())
    models = torch.load(io.BytesIO(stored), weights_only=False)
    assert len(models) == 15
    for name, (model, inputs, expected) in models.items():
        assert name == "accelerated" or type(model) is getattr(nn, name)
        if inputs is not None:
            assert_agree(model(*inputs).detach(), expected)
