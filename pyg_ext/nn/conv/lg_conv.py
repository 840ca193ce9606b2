"""LightGCN's convolution."""

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor

from pyg_ext.nn.conv.normalized import NormalizedLayer


class LGConv(NormalizedLayer, pyg.LGConv):
    """The convolution of He et al. (2020), with PyG's arguments and numbers: `Σ_j w_ij x_j / sqrt(d_i d_j)`.

    It has no parameters and adds no self loops. `normalize=False` leaves out the degrees.
    """

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        """Takes the same forms as `GCNConv.forward`, and keeps the width of `x`."""
        return self._convolve(x, edge_index, edge_weight, "sym" if self.normalize else None)
