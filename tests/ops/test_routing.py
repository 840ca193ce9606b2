"""The choice of back end."""

import sys
from types import SimpleNamespace

import pytest
import torch

import pyg_ext
from pyg_ext.ops import routing


def test_backend_nests_restores_and_refuses_unknown_names():
    with pyg_ext.backend("fused"):
        with pytest.raises(KeyError), pyg_ext.backend("messages"):
            raise KeyError
        assert routing.current_route() == "fused"
    with pytest.raises(ValueError, match="Unknown backend 'fast'"), pyg_ext.backend("fast"):
        pass


@pytest.mark.parametrize(
    ("capability", "version", "compiler", "reason"),
    [
        ((7, 5), "3.6.0", "cc", "capability 8.0"),
        ((9, 0), "3.5.1", "cc", "Triton 3.6"),
        ((9, 0), "3.10.0", "", "compiler"),
    ],
)
def test_a_gpu_that_triton_cannot_serve_has_a_reason(monkeypatch, capability, version, compiler, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version, __spec__=SimpleNamespace()))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("PATH", "")
    assert reason in routing._inspect_gpu(0)
