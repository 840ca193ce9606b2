"""The tensors that an expression reads, later than the user's code meant to and perhaps again in backward."""

import torch
from torch import Tensor

from pyg_ext.fusion.expression import Value
from pyg_ext.fusion.routing import load_kernels


class Operand:
    """A matrix that is borrowed, until somebody is about to write to it or backward needs it.

    One of edges × width stays borrowed for backward too, since a copy would cost the memory that fusion saves.
    """

    def __init__(self, tensor: Tensor, borrowed: bool = False, is_wide: bool = False) -> None:
        self._tensor, self.borrowed, self.is_wide = tensor, borrowed, is_wide
        self._version = None if tensor.is_inference() else tensor._version

    @property
    def tensor(self) -> Tensor:
        if self.borrowed and self._version is not None and self._tensor._version != self._version:
            raise RuntimeError(
                f"A tensor of {self._tensor.size(0)} × {self._tensor.size(1)} values was edited in place while a fused "
                "layer still needed it; edit a copy, or call the layer under pyg_ext.backend('messages')"
            )
        return self._tensor

    def own(self) -> None:
        if self.borrowed:
            with torch.enable_grad():
                self._tensor, self.borrowed = copy_of(self.tensor, self._tensor.dtype), False


def copy_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous and differentiable, in the memory that the back end likes."""
    like = tensor.new_empty(0, dtype=dtype)
    return load_kernels(tensor.device.type).empty_like(like, *tensor.shape).copy_(tensor)


def input_of(operand: Operand) -> Value:
    tensor = operand.tensor
    return Value("input", (), tensor.size(0), tensor.size(1), operand, tensor.requires_grad)
