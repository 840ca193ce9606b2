"""Builds graphs on the device, by stable sorting."""

import torch
from torch import Tensor

from pyg_ext.graph import Csr, Graph
from pyg_ext.kernels.cuda.language.pieces import plan_of, publish


def build_graph(source: Tensor, target: Tensor, num_sources: int, num_targets: int, num_loops: int | None) -> Graph:
    source, target = source.int(), target.int()
    num_entries = source.size(0)
    if num_loops is not None:
        left_out = source == target
        loops = torch.arange(num_loops, dtype=torch.int32, device=source.device)
        # One past the last row, they sort to the end.
        source = torch.cat([source.masked_fill(left_out, num_sources), loops])
        target = torch.cat([target.masked_fill(left_out, num_targets), loops])
        num_entries += num_loops - int(left_out.sum())
    by_target = _sorted(target, source, num_targets, num_entries)
    by_source = _sorted(source, target, num_sources, num_entries)
    return Graph(by_target, by_source, source.size(0))


def group(index: Tensor, num_rows: int) -> Csr:
    return _sorted(index.int(), None, num_rows, index.size(0))


def inverse_counts(rows: Csr, dtype: torch.dtype, root: bool) -> Tensor:
    return rows.ptr.diff().to(dtype).pow(-0.5 if root else -1).nan_to_num(posinf=0.0)


def row_of_each_id(rows: Csr, num_ids: int) -> Tensor:
    """The row that holds each edge id, or -1 if it is left out."""
    found = rows.plans.get("row of each id")
    if found is None:
        found = torch.repeat_interleave(rows.ptr.diff(), output_size=rows.num_entries).int()
        if rows.edge is not None:
            found = found.new_full((num_ids,), -1).index_put_((rows.edge,), found)
        publish(found)
        rows.plans["row of each id"] = found
    return found


def _sorted(row: Tensor, neighbor: Tensor | None, num_rows: int, num_entries: int) -> Csr:
    ordered, edge = row.contiguous().sort(stable=True)
    ptr = torch.searchsorted(ordered, torch.arange(num_rows + 1, dtype=torch.int32, device=row.device))
    edge = edge[:num_entries].to(torch.int32 if row.size(0) < 2**31 else torch.int64)
    rows = Csr(ptr, edge if neighbor is None else neighbor.index_select(0, edge), edge, num_entries)
    plan_of(rows)  # now, so that no later call has to wait for the device
    return rows
