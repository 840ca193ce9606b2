"""Fused graph convolution and attention for PyTorch Geometric."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_ext import loader, nn, ops
    from pyg_ext.nn.accelerating import accelerate
    from pyg_ext.ops.routing import backend

__all__ = ["accelerate", "backend", "loader", "nn", "ops"]

# Loaded on first use, so that the command's help does not wait for torch.
_FUNCTIONS = {"accelerate": "pyg_ext.nn.accelerating", "backend": "pyg_ext.ops.routing"}
_PACKAGES = ("datasets", "loader", "nn", "ops", "training")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"pyg_ext.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(_FUNCTIONS[name]), name)
    raise AttributeError(f"module 'pyg_ext' has no attribute {name!r}")
