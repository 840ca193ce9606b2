"""The functions of torch-scatter, with its arguments, results and module paths. A gather fuses with them."""

import sys
from types import ModuleType

from pyg_ext.scatter import testing  # noqa: F401 (nothing else imports it)
from pyg_ext.scatter.composite import scatter_log_softmax, scatter_logsumexp, scatter_softmax, scatter_std
from pyg_ext.scatter.scatter import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_sum,
)
from pyg_ext.scatter.segment_coo import (
    gather_coo,
    segment_add_coo,
    segment_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from pyg_ext.scatter.segment_csr import (
    gather_csr,
    segment_add_csr,
    segment_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)

__version__ = "2.1.2"  # of the library that this follows

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

_PATHS = (
    *("", ".scatter", ".segment_coo", ".segment_csr", ".testing", ".utils"),
    *(".composite", ".composite.logsumexp", ".composite.softmax", ".composite.std"),
)
# What stands in for each of that library's modules.
MODULES: dict[str, ModuleType] = {f"torch_scatter{path}": sys.modules[__name__ + path] for path in _PATHS}
