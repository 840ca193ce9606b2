"""The graph isomorphism network's convolution."""

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, Size

from pyg_ext.nn.layer import as_pair
from pyg_ext.nn.linear import project
from pyg_ext.nn.summing import SummingLayer


class GINConv(SummingLayer, pyg.GINConv):
    """The convolution of Xu et al. (2019), with PyG's arguments, parameters and numbers:
    `nn((1 + eps) x_i + Σ_j x_j)`. Sums and means are fused; other aggregations pass messages."""

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        """Takes `x [..., N, F]`, or a pair."""
        source, target = as_pair(x)
        out = self._neighbors((source, target), edge_index, size)
        return project(self.nn, out if target is None else out + (1 + self.eps) * target.to_dense())
