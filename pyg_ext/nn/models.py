"""Whole models for node classification: the ones that `pyg-ext train` trains."""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch_geometric.nn import Linear

from pyg_ext import ops
from pyg_ext.nn.gat_conv import GATConv
from pyg_ext.nn.gcn_conv import GCNConv
from pyg_ext.nn.linear import project


class _LayerStack(nn.Module):
    """Graph layers with normalisation and an activation between them, and dropout before each."""

    def __init__(
        self,
        convs: list[nn.Module],
        widths: list[int],
        activation: nn.Module,
        dropout: float,
        input_dropout: float,
        batch_norm: bool,
        residual: bool,
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:-1] if batch_norm)
        self.residuals = nn.ModuleList(Linear(*pair, bias=False) for pair in pairwise(widths) if residual)
        self.activation = activation
        self.dropout = dropout
        self.input_dropout = input_dropout

    def reset_parameters(self) -> None:
        for module in (*self.convs, *self.norms, *self.residuals):
            module.reset_parameters()  # type: ignore[operator]

    def _run(self, x: Tensor, *graph: Tensor | None) -> Tensor:
        x = ops.dropout(x, self.input_dropout, self.training)
        for depth, conv in enumerate(self.convs):
            x = conv(x, *graph) + project(self.residuals[depth], x) if self.residuals else conv(x, *graph)
            if depth < len(self.convs) - 1:
                x = self.norms[depth](x) if self.norms else x
                x = ops.dropout(self.activation(x), self.dropout, self.training)
        return x


def _widths(in_channels: int, hidden_channels: int, num_layers: int, out_channels: int) -> list[int]:
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}")
    return [in_channels, *[hidden_channels] * (num_layers - 1), out_channels]


class GCN(_LayerStack):
    """`GCNConv` layers with ReLU between them (Kipf and Welling 2017).

    Args:
        in_channels: The width of the input, which may be a sparse COO tensor.
        hidden_channels: The width between layers.
        num_layers: The number of layers.
        out_channels: The width of the output, which has no activation.
        dropout: The probability of dropping a hidden value.
        input_dropout: The probability of dropping an input value.
        batch_norm: Whether a `BatchNorm1d` comes before each activation.
        residual: Whether each layer adds a learned projection of its input to its output.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        dropout: float = 0.0,
        *,
        input_dropout: float = 0.0,
        batch_norm: bool = False,
        residual: bool = False,
    ) -> None:
        widths = _widths(in_channels, hidden_channels, num_layers, out_channels)
        convs: list[nn.Module] = [GCNConv(*pair) for pair in pairwise(widths)]
        super().__init__(convs, widths, nn.ReLU(), dropout, input_dropout, batch_norm, residual)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """Map `x [N, in_channels]` to `[N, out_channels]`."""
        return self._run(x, edge_index, edge_weight)


class GAT(_LayerStack):
    """`GATConv` layers with ELU between them (Veličković et al. 2018).

    Args:
        in_channels: The width of the input, which may be a sparse COO tensor.
        hidden_channels: The width between layers, all heads together.
        num_layers: The number of layers.
        out_channels: The width of the output, which has no activation.
        dropout: The probability of dropping a hidden value.
        heads: The number of heads of each hidden layer, which are concatenated.
        out_heads: The number of heads of the last layer, which are averaged.
        input_dropout: The probability of dropping an input value.
        attention_dropout: The probability of dropping an attention weight.
        value_dropout: The probability of dropping a projected value, after the scores are computed.
        batch_norm: Whether a `BatchNorm1d` comes before each activation.
        residual: Whether each layer adds a learned projection of its input to its output.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        dropout: float = 0.0,
        *,
        heads: int = 1,
        out_heads: int = 1,
        input_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        value_dropout: float = 0.0,
        batch_norm: bool = False,
        residual: bool = False,
    ) -> None:
        if heads < 1 or hidden_channels % heads:
            raise ValueError(f"hidden_channels ({hidden_channels}) must be a multiple of heads ({heads})")
        widths = _widths(in_channels, hidden_channels, num_layers, out_channels)
        *hidden, last = pairwise(widths)
        conv = partial(GATConv, dropout=attention_dropout, value_dropout=value_dropout)
        convs: list[nn.Module] = [conv(width_in, width_out // heads, heads) for width_in, width_out in hidden]
        convs.append(conv(*last, out_heads, concat=False))
        super().__init__(convs, widths, nn.ELU(), dropout, input_dropout, batch_norm, residual)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """Map `x [N, in_channels]` to `[N, out_channels]`."""
        return self._run(x, edge_index)
