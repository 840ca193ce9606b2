"""Graph attention whose ranking of neighbours depends on the target."""

from typing import Any, Optional

from torch import Tensor
from torch.nn.functional import leaky_relu
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor, PairTensor, Size

from pyg_ext.kernels.interface import Score
from pyg_ext.nn.conv.attention import AttentionLayer, Pair
from pyg_ext.nn.layer import widened
from pyg_ext.ops.base.structures import Edges


class GATv2Conv(AttentionLayer, pyg.GATv2Conv):
    """The graph attention of Brody et al. (2022), with PyG's arguments, parameters and numbers.

    Each head of node `i` gets `Σ_j α_ij W_l x_j`, where `α_ij` is the softmax over the neighbours `j` of
    `a · leaky_relu(W_l x_j + W_r x_i)`. The arguments are those of `GATConv`, without `value_dropout`, and with
    `share_weights`, which makes `W_r` the same as `W_l`.

    Edge features go inside the `leaky_relu`, so they are projected to a tensor `[E, heads, out_channels]`.
    """

    def forward(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Takes and returns the same forms as `GATConv.forward`, but a pair needs the targets' features."""
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError("'edge_attr' needs a layer that is built with 'edge_dim'")
        return self._attend(x, edge_index, edge_attr, None, bool(return_attention_weights))

    def _project(self, source: Tensor, target: OptTensor, is_pair: bool) -> Pair:
        if target is None:
            raise ValueError("GATv2Conv scores with the targets' features; pass x=(x_source, x_target)")
        h_source = self._by_head(self.lin_l, source)
        return h_source, h_source if self.share_weights and not is_pair else self._by_head(self.lin_r, target)

    def _vector(self) -> Tensor:
        return self.att

    def _score(self, h: Pair, edges: Edges, edge_attr: OptTensor) -> tuple[Score, bool]:
        assert h[1] is not None
        edge = None if edge_attr is None else self._by_head(self.lin_edge, edge_attr, "edge_attr")
        return Score(self.negative_slope, None, h[1], edge, self.att.squeeze(0)), False

    def _edge_weights(self, h: Pair, edge_index: Tensor, edge_attr: OptTensor, size: Size) -> Tensor:
        return self.edge_updater(edge_index, x=h, edge_attr=edge_attr)

    def edge_update(
        self,
        x_j: Tensor,
        x_i: Tensor,
        edge_attr: OptTensor,
        index: Tensor,
        ptr: OptTensor,
        dim_size: Optional[int],  # noqa: UP045 (PyG's inspector can't read `int | None`)
    ) -> Tensor:
        joined = widened(x_j) + x_i
        if edge_attr is not None and self.lin_edge is not None:
            edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
            joined = joined + self._by_head(self.lin_edge, edge_attr, "edge_attr")
        return self._normalize((leaky_relu(joined, self.negative_slope) * self.att).sum(-1), index, ptr, dim_size)
