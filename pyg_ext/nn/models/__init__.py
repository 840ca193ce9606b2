"""Whole models: the ones that `pyg-ext train` trains."""

from pyg_ext.nn.models.node import GAT, GCN

__all__ = ["GAT", "GCN"]
