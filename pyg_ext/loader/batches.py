"""Cuts a sample's attributes out of the whole graph's."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch_geometric.data import Batch, Data
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import SamplerOutput

from pyg_ext.graph import check_ids
from pyg_ext.loader.arrays import as_tensor


def make_batch(data: Data, sample: SamplerOutput, num_edges: int) -> Data:
    """What node and link batches share. `num_edges` is the sampler's, since `data` may not hold the graph."""
    batch = copy.copy(data)
    if isinstance(data, Batch):  # A sample is one graph, and a Batch would answer `batch_size` with its graphs.
        plain = next(kind for kind in type(data).__mro__ if issubclass(kind, Data) and not issubclass(kind, Batch))
        object.__setattr__(batch, "__class__", plain)
    for key, value in data.items():
        if key == "num_nodes":
            batch.num_nodes = len(sample.node)
        elif key == "num_edges":
            batch[key] = len(sample.row)
        elif key == "adj_t":
            batch.adj_t = _sub_matrix(value, sample)
        elif key != "edge_index":
            is_array = isinstance(value, Tensor | np.ndarray) and value.ndim
            dim = data.__cat_dim__(key, value, data._store) if is_array else 0
            if data.is_node_attr(key):
                batch[key] = select(key, value, sample.node, dim)
            elif _length(value, dim) == num_edges:
                batch[key] = None if sample.edge is None else select(key, value, sample.edge, dim)
    if "edge_index" in data or "adj_t" not in data:
        device = data.edge_index.device if isinstance(data.edge_index, Tensor) else "cpu"
        batch.edge_index = torch.stack([sample.row, sample.col]).to(device)
    for key, ids in (("n_id", sample.node), ("e_id", sample.edge)):
        if key not in batch:  # or else it maps to a still larger graph
            batch[key] = ids
    batch.batch = sample.batch
    batch.num_sampled_nodes, batch.num_sampled_edges = sample.num_sampled_nodes, sample.num_sampled_edges
    return batch


def _length(value: Any, dim: Any) -> int | None:
    if isinstance(value, list | tuple):
        return len(value)
    return value.shape[dim] if isinstance(value, Tensor | np.ndarray) and value.ndim and isinstance(dim, int) else None


def select(key: str, value: Any, index: Tensor, dim: int) -> Any:
    """Reads only the chosen rows, and copies them once."""
    from pyg_ext.kernels.cpu.gather import can_gather, gather_rows

    if (length := _length(value, dim)) is None:  # a TensorFrame
        return index_select(value, index.to(value.device), dim)
    check_ids(index, length, "the batch", f"entries in '{key}'")
    if isinstance(value, list | tuple):
        return [value[at] for at in index.tolist()]
    dim %= value.ndim
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            return torch.from_numpy(np.ascontiguousarray(value[(slice(None),) * dim + (index.numpy(),)]))
        value = as_tensor(value)
    index = index.to(value.device)
    if value.layout != torch.strided:
        return _select_sparse(value, index, dim)
    if not value.is_contiguous():  # `index_select` may copy all of it first
        return value[(slice(None),) * dim + (index,)].contiguous()
    # In a worker, PyG's function writes straight into the shared memory that carries the batch.
    plain = type(value) is Tensor and value.is_cpu and not (value.requires_grad or value.is_conj() or value.is_neg())
    if plain and dim == 0 and get_worker_info() is None and can_gather(value):
        return gather_rows(value, index)
    return index_select(value, index, dim)


def _select_sparse(value: Tensor, index: Tensor, dim: int) -> Tensor:
    """torch's `index_select` scans every entry. Where rows are stored in order, this reads only the chosen ones."""
    if dim == 0 and value.is_sparse and value.is_coalesced():
        rows, columns = value.indices()[0].contiguous(), value.indices()[1:]
        start, stop = torch.searchsorted(rows, index), torch.searchsorted(rows, index, right=True)
    elif dim == 0 and value.layout == torch.sparse_csr and value.crow_indices().dim() == 1:
        start, stop, columns = value.crow_indices()[index], value.crow_indices()[index + 1], value.col_indices()[None]
    else:
        chosen = value.to_sparse_coo().index_select(dim, index).coalesce()
        return chosen if value.is_sparse else chosen.to_sparse(layout=value.layout)
    row = torch.repeat_interleave((stop - start).long())
    entry = torch.arange(len(row), device=row.device) + (stop - (stop - start).cumsum(0))[row]
    indices, shape = torch.cat([row[None], columns[:, entry]]), (len(index), *value.shape[1:])
    chosen = torch.sparse_coo_tensor(indices, value.values()[entry], shape, check_invariants=False, is_coalesced=True)
    return chosen if value.is_sparse else chosen.to_sparse_csr()


def _sub_matrix(matrix: Any, sample: SamplerOutput) -> Any:
    """The sampled edges as a matrix of the same kind."""
    entries, shape = torch.stack([sample.col, sample.row]), (len(sample.node),) * 2
    if not isinstance(matrix, Tensor):
        (target, source), values = entries.to(matrix.device()), matrix.storage.value()
        values = None if values is None else select("adj_t", values, sample.edge, 0)
        return type(matrix)(row=target, col=source, value=values, sparse_sizes=shape)
    values = select("adj_t", matrix.values(), sample.edge, 0)
    part = torch.sparse_coo_tensor(entries.to(values.device), values, shape + values.shape[1:], check_invariants=False)
    return part.coalesce() if matrix.is_sparse else part.to_sparse_csr()
