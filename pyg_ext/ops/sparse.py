"""`torch.sparse` matrices, read as lists of entries."""

import torch
from torch import Tensor


def entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns `[2, nnz]`, and the values, through which gradients reach `matrix`.

    A coalesced COO matrix gives its own index memory, so the graph cache knows it again.
    """
    matrix = matrix.to_sparse_coo().coalesce()
    return matrix.indices(), matrix.values()


def with_values(matrix: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """A matrix of the same shape and layout, from its `entries` with other values."""
    coo = torch.sparse_coo_tensor(index, values, matrix.shape, is_coalesced=True, check_invariants=False)
    return coo if matrix.is_sparse else coo.to_sparse(layout=matrix.layout)
