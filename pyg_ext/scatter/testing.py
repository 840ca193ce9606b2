"""What programs that test themselves against torch-scatter import from it."""

import torch
from torch import Tensor

reductions = ["sum", "add", "mean", "min", "max"]
grad_dtypes = [torch.float32, torch.float64]
dtypes = [torch.float16, torch.bfloat16, *grad_dtypes, torch.int32, torch.int64]
devices = [torch.device(name) for name in ("cpu", "cuda:0")[: 1 + torch.cuda.is_available()]]


def tensor(x: object, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """`torch.tensor`, which leaves None alone."""
    return None if x is None else torch.tensor(x).to(device, dtype)
