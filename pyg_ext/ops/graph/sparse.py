"""`torch.sparse` matrices, read as lists of entries."""

import torch
from torch import Tensor

from pyg_ext.fusion.routing import current_route, kernel_obstacle, load_kernels
from pyg_ext.graph import check_ptr, derive


def entries(matrix: Tensor, distinct: bool = False) -> tuple[Tensor, Tensor]:
    """The rows and columns `[2, nnz]`, and the values, through which gradients reach `matrix`.

    A coalesced COO matrix and a CSR matrix give the same index memory each time, so the graph cache knows them again.
    PyG makes CSR matrices that repeat an entry: with `distinct` those are summed, as a COO matrix's always are.
    """
    if matrix.layout == torch.sparse_csr and matrix.crow_indices().dim() == 1:
        values = _values(matrix)
        index, is_coalesced = csr_index(matrix.crow_indices(), matrix.col_indices())
        if is_coalesced or not distinct:
            return index, values
        matrix = torch.sparse_coo_tensor(index, values, matrix.shape, check_invariants=False)
    matrix = matrix.to_sparse_coo().coalesce()
    return matrix.indices(), _values(matrix)


def _values(matrix: Tensor) -> Tensor:
    """`torch.compile` runs code on sparse tensors as it is, but fails on meeting a view of one further on."""
    return matrix.values().clone() if matrix.requires_grad else matrix.values().detach()


@torch.compiler.disable
def csr_index(ptr: Tensor, columns: Tensor) -> tuple[Tensor, bool]:
    """The rows and columns `[2, nnz]`, and whether the columns of each row rise."""

    def expand() -> tuple[Tensor, bool]:
        check_ptr(ptr, columns.size(0))
        rows = torch.repeat_interleave(ptr.long().diff(), output_size=columns.size(0))
        return torch.stack([rows, columns.long()]), bool(((rows.diff() > 0) | (columns.diff() > 0)).all())

    like = torch.empty(0, device=ptr.device)
    if current_route() in ("messages", "reference") or kernel_obstacle(like):
        return expand()
    fingerprinter = load_kernels(ptr.device.type)
    same_offsets = derive(ptr, "identity", object, fingerprinter)  # a new object whenever `ptr` changes
    return derive(columns, (same_offsets, torch.is_inference_mode_enabled()), expand, fingerprinter)


def with_values(matrix: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """A matrix of the same shape and layout, from its `entries` with other values."""
    if matrix.layout == torch.sparse_csr and matrix.crow_indices().dim() == 1:
        ptr, columns = matrix.crow_indices(), matrix.col_indices()
        return torch.sparse_csr_tensor(ptr, columns, values, matrix.shape, check_invariants=False)
    coo = torch.sparse_coo_tensor(index, values, matrix.shape, is_coalesced=True, check_invariants=False)
    return coo if matrix.is_sparse else coo.to_sparse(layout=matrix.layout)
