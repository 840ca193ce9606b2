"""GraphSAGE's convolution."""

from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, Size

from pyg_ext.internals import child_of
from pyg_ext.nn.conv.root_weight import RootWeightLayer
from pyg_ext.nn.layer import as_pair
from pyg_ext.nn.linear import project


class SAGEConv(RootWeightLayer, pyg.SAGEConv):
    """The convolution of Hamilton et al. (2017), with PyG's arguments, parameters and numbers:
    `W_l mean_j x_j + W_r x_i`. Sums, means, maxima and minima are fused; other aggregations are not."""

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        """Maps `x [..., N, in_channels]`, or a pair, to `[..., N, out_channels]`."""
        source, target = as_pair(x)
        if self.project and hasattr(self, "lin"):
            source = project(self.lin, source).relu()
        root = child_of(self, "lin_r") if self.root_weight else None
        out = self._neighbors((source, target), edge_index, size, child_of(self, "lin_l"), root)
        return normalize(out, dim=-1) if self.normalize else out
