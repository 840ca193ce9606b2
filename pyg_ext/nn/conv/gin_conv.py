"""The graph isomorphism network's convolution."""

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, Size

from pyg_ext.nn.conv.root_weight import RootWeightLayer
from pyg_ext.nn.layer import as_pair


class GINConv(RootWeightLayer, pyg.GINConv):
    """The convolution of Xu et al. (2019), with PyG's arguments, parameters and numbers:
    `nn((1 + eps) x_i + Σ_j x_j)`. Sums, means, maxima and minima are fused; other aggregations are not."""

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        """Takes `x [..., N, F]`, or a pair."""
        return self._neighbors(as_pair(x), edge_index, size, self.nn, 1 + self.eps)
