"""Reductions that are made of several."""

from pyg_ext.scatter.composite.logsumexp import scatter_logsumexp
from pyg_ext.scatter.composite.softmax import scatter_log_softmax, scatter_softmax
from pyg_ext.scatter.composite.std import scatter_std

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]
