"""Dropout as a module."""

import torch
from torch import Tensor

from pyg_ext.ops.dropping import dropout


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` in one pass and with no stored mask. Its functional form is `pyg_ext.ops.dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)
