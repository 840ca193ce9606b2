"""The position of the greatest score within segments."""

import torch
from torch import Tensor

from pyg_ext.ops.arguments import check_tensor
from pyg_ext.ops.segmenting import segments


def segment_argmax(
    src: Tensor, index: Tensor | None = None, ptr: Tensor | None = None, num_segments: int | None = None
) -> Tensor:
    """For each segment and each column of `src [T, K]`, the first row that holds the greatest value.

    The result is `[segments, K]`, with -1 where a segment is empty or all `-inf`. As in `torch.argmax`, NaN is
    the greatest value. `index` and `ptr` are those of `segment_softmax`.
    """
    check_tensor(src, "src", src, elements=None, columns=None)
    src, length = src.detach(), src.size(0)
    listed = segments(src, index, ptr, num_segments).listed()
    segment, shape = listed.target.unsqueeze(1).expand_as(src), (listed.num_targets, src.size(1))
    greatest = src.new_full(shape, -torch.inf).scatter_reduce(0, segment, src, "amax").gather(0, segment)
    wins = ((src == greatest) & (src > -torch.inf)) | src.isnan()
    rows = torch.where(wins, listed.ids.unsqueeze(1), length)
    first = rows.new_full(shape, length).scatter_reduce(0, segment, rows, "amin")
    return first.masked_fill(first == length, -1)
