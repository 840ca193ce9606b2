"""Products with each segment's queries. Taking one query at a time needs no tensor `[T, M, D]`."""

from torch import Tensor

from pyg_ext.graph import Csr
from pyg_ext.kernels.cuda.aggregation import aggregate
from pyg_ext.kernels.cuda.csr import row_of_each_id
from pyg_ext.kernels.cuda.language.launch import sum_dtype


def segment_dots(rows: Csr, query: Tensor, key: Tensor) -> Tensor:
    segment, dtype = row_of_each_id(rows, key.size(0)), sum_dtype(query)
    scores = key.new_empty(key.size(0), query.size(1), dtype=dtype)
    for at, one in enumerate(query.to(dtype).unbind(1)):
        scores[:, at] = one.index_select(0, segment).mul_(key).sum(1)
    return scores


def segment_dots_backward(rows: Csr, query: Tensor, key: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    segment = row_of_each_id(rows, key.size(0))
    grad_query, grad_key = grad.new_zeros(query.shape), grad.new_zeros(key.shape)
    for at, column in enumerate(grad.T.contiguous()):
        grad_query[:, at] = aggregate(rows, key, column)
        grad_key.addcmul_(query[:, at].index_select(0, segment), column.unsqueeze(1))
    return grad_query, grad_key


def column_sums(x: Tensor) -> Tensor:
    return x.sum(0)
