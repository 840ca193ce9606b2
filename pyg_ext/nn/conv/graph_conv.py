"""The convolution with a weighted sum of neighbours and a root term."""

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from pyg_ext.internals import child_of
from pyg_ext.nn.conv.root_weight import RootWeightLayer
from pyg_ext.nn.layer import as_pair


class GraphConv(RootWeightLayer, pyg.GraphConv):
    """The convolution of Morris et al. (2019), with PyG's arguments, parameters and numbers:
    `W_rel Σ_j w_ij x_j + W_root x_i`. Sums, means, maxima and minima are fused; other aggregations are not."""

    def forward(
        self, x: Tensor | OptPairTensor, edge_index: Adj, edge_weight: OptTensor = None, size: Size = None
    ) -> Tensor:
        """Maps `x [..., N, in_channels]`, or a pair, to `[..., N, out_channels]`."""
        lin, root = child_of(self, "lin_rel"), child_of(self, "lin_root")
        return self._neighbors(as_pair(x), edge_index, size, lin, root, edge_weight=edge_weight)
