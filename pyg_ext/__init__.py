"""Fused graph convolution and attention for PyTorch Geometric."""

from pyg_ext import nn, ops
from pyg_ext.ops.routing import backend

__all__ = ["backend", "nn", "ops"]
