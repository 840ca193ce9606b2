"""Dropout as a module."""

import torch
from torch import Tensor

from pyg_ext.ops.dense.dropout import dropout


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` in one pass and with no stored mask. Its functional form is `pyg_ext.ops.dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one condition)
            if isinstance(input, torch.fx.Proxy) and input.tracer.path_of_module(self):
                # Stay one step, as torch's own does: tracing on would fix the mode, and drop values in evaluation too.
                return input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input,), {})
        return dropout(input, self.p, self.training, self.inplace)
