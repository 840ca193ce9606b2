"""The tensors that an expression reads, later than the user's code meant to and perhaps again in backward."""

import torch
from torch import Tensor

from pyg_ext import internals
from pyg_ext.fusion.expression.values import Value
from pyg_ext.fusion.routing import load_kernels


class Operand:
    """A matrix that is borrowed, until somebody is about to write to it or backward needs it.

    One of edges × width is then copied only if a write comes, since a copy would cost the memory that fusion saves.
    """

    def __init__(self, tensor: Tensor, borrowed: bool = False, is_wide: bool = False) -> None:
        self._tensor, self.borrowed, self.is_wide = tensor, borrowed, is_wide
        self._version = internals.version_of(tensor)

    @property
    def tensor(self) -> Tensor:
        if self.borrowed and internals.version_of(self._tensor) != self._version:
            raise RuntimeError(
                f"A tensor of {self._tensor.size(0)} × {self._tensor.size(1)} values was edited in place, by native "
                "code or another thread, while a fused layer still needed it; edit a copy, or call the layer under "
                "pyg_ext.backend('messages')"
            )
        return self._tensor

    def own(self) -> None:
        if self.borrowed:
            with torch.inference_mode(False):  # which turns gradients on too
                x = self.tensor
                shared = internals.copy_on_write(x) if self.is_wide and x.is_contiguous() else None
                self._tensor, self.borrowed = copy_of(x, x.dtype) if shared is None else shared, False


def copy_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous and differentiable, in the memory that the back end likes."""
    like = tensor.new_empty(0, dtype=dtype)
    return load_kernels(tensor.device.type).empty_like(like, *tensor.shape).copy_(tensor)


def input_of(operand: Operand) -> Value:
    tensor = operand.tensor
    return Value("input", (), tensor.size(0), tensor.size(1), operand, tensor.requires_grad)
