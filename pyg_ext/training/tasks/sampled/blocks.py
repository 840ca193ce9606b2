"""A model's layers on a part of the graph."""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.sampler import SamplerOutput
from torch_geometric.typing import EdgeType
from torch_geometric.utils import add_remaining_self_loops

from pyg_ext import ops
from pyg_ext.loader import NeighborSampler
from pyg_ext.loader.arrays import Array, as_tensor
from pyg_ext.nn import GATConv, activate
from pyg_ext.nn.linear import project
from pyg_ext.training.tasks.few_labels import drop_nodes

Key = TypeVar("Key")


class ByType(dict[Key, Tensor]):
    """A tensor for each type of node or each relation."""

    def to(self, device: torch.device) -> "ByType[Key]":
        return ByType({key: tensor.to(device) for key, tensor in self.items()})


Rows = Tensor | ByType[str]


class Block(NamedTuple):
    """The edges that one layer sums over. The targets are the first of its sources."""

    edge_index: Tensor
    weight: Tensor | None  # GCN's normalisation; its self loops are then among the edges
    num_sources: int
    num_targets: int
    # In a typed graph: where each type is among the sources, and the edges again, numbered within their types.
    places: ByType[str] | None = None
    relations: ByType[EdgeType] | None = None

    def to(self, device: torch.device) -> "Block":
        tensors = {name: each for name, each in self._asdict().items() if isinstance(each, Tensor | ByType)}
        moved: dict[str, Any] = {name: each.to(device) for name, each in tensors.items()}
        return self._replace(**moved)


class _Weights(NamedTuple):
    edge: Tensor
    loop: Tensor
    degree: Tensor


def incoming(edges: Tensor, num_nodes: int) -> Any:
    """The loaders' `csr` of these edges."""
    return NeighborSampler(Data(edge_index=edges, num_nodes=num_nodes), []).graph


class Neighborhoods:
    """Draws blocks from a graph, given as the loaders' `csr`. With `normalize` they are GCN's, which adds the loops."""

    def __init__(self, csr: tuple[Array, ...], normalize: bool, weights: _Weights | None = None) -> None:
        self.ptr, self._normalize, self._weights = as_tensor(csr[0]), normalize, weights
        self.num_nodes = len(self.ptr) - 1
        self._sampler = NeighborSampler(Data(num_nodes=self.num_nodes), [], csr=csr)

    @classmethod
    def of_edges(cls, num_nodes: int, normalize: bool, edges: Tensor, weight: Tensor | None = None) -> "Neighborhoods":
        edges, weights = edges.cpu(), None
        csr = incoming(edges[:, edges[0] != edges[1]], num_nodes)
        if weight is not None:
            edges, weight = add_remaining_self_loops(edges.long(), weight.cpu().flatten(), num_nodes=num_nodes)
            degree = weight.new_zeros(num_nodes).index_add_(0, edges[1], weight)
            if degree.min() < 0:
                raise ValueError(f"The weights of the edges into node {int(degree.argmin())} sum to less than 0")
            weights = _Weights(weight[:-num_nodes], weight[-num_nodes:], degree)
        return cls(csr, normalize, weights)

    def sample(self, seeds: Tensor, fanout: tuple[int, ...], generator: torch.Generator | None) -> SamplerOutput:
        sampler = copy.copy(self._sampler)  # Another thread may be drawing too.
        sampler.num_neighbors, sampler.generator = list(fanout), generator
        return sampler._sample(seeds)

    def draw(
        self, seeds: Tensor, fanout: tuple[int, ...], generator: torch.Generator | None = None
    ) -> tuple[Tensor, list[Block]]:
        """The nodes whose features are needed, and a block for each layer. The last one's targets are `seeds`."""
        sample = self.sample(seeds, fanout, generator)
        return sample.node, self._blocks(sample)

    def _blocks(self, sample: SamplerOutput) -> list[Block]:
        edges = torch.stack([sample.row, sample.col])
        weight, loop = self._normalized(sample) if self._normalize else (None, None)
        blocks = []
        for hops in range(len(sample.num_sampled_edges), 0, -1):
            targets, sources = (sum(sample.num_sampled_nodes[:end]) for end in (hops, hops + 1))
            count = sum(sample.num_sampled_edges[:hops])
            if weight is None or loop is None:
                blocks.append(Block(edges[:, :count], None, sources, targets))
            else:
                with_loops = torch.cat([edges[:, :count], torch.arange(targets).expand(2, -1)], dim=1)
                blocks.append(Block(with_loops, torch.cat([weight[:count], loop[:targets]]), sources, targets))
        return blocks

    def _normalized(self, sample: SamplerOutput) -> tuple[Tensor, Tensor]:
        """GCN's weights of the edges and the loops, by the whole graph's degrees.

        Each drawn edge also stands for those of its target that were not drawn, so the sum is right on average.
        """
        nodes, weights, dtype = sample.node, self._weights, torch.get_default_dtype()
        edges_in = (self.ptr[nodes + 1] - self.ptr[nodes]).to(dtype)
        degree = edges_in + 1 if weights is None else weights.degree[nodes]
        scale = degree.rsqrt().masked_fill_(degree == 0, 0)
        target_scale = scale * edges_in / sample.col.bincount(minlength=len(nodes)).clamp_(min=1)
        edge, loop = scale[sample.row] * target_scale[sample.col], scale.square()
        return (edge, loop) if weights is None else (edge * weights.edge[sample.edge], loop * weights.loop[nodes])


class OnBlocks(nn.Module):
    """A `GCN` or `GAT` whose layers each compute only the rows that the next one needs."""

    def __init__(self, model: nn.Module, node_dropout: float = 0.0) -> None:
        super().__init__()
        self.node_dropout = node_dropout
        self.model: Any = model

    def forward(self, x: Tensor, blocks: list[Block]) -> Tensor:
        x = ops.dropout(drop_nodes(x, self.node_dropout), self.model.input_dropout, self.model.training)
        for depth, block in enumerate(blocks):
            x = self.layer(depth, x, block)
        return x

    def layer(self, depth: int, x: Any, block: Block) -> Tensor:
        """From the sources' input to one layer, the targets' input to the next."""
        model, conv = self.model, self.model.convs[depth]
        own = x.narrow_copy(0, 0, block.num_targets) if x.is_sparse else x[: block.num_targets]
        out = conv((x, own), block.edge_index) if isinstance(conv, GATConv) else _convolve(conv, x, block)
        if model.residuals:
            out = out + project(model.residuals[depth], own)
        if depth == len(model.convs) - 1:
            return out
        norm = model.norms[depth].train(model.training and len(out) > 1) if model.norms else None  # One has no spread.
        return activate(out, norm, model.activation, model.dropout, model.training)


def _convolve(conv: Any, x: Tensor, block: Block) -> Tensor:
    def summed(rows: Tensor) -> Tensor:
        return ops.aggregate(rows, block.edge_index, block.weight, num_targets=block.num_targets)

    # Summing first leaves fewer rows to project.
    return (summed(project(conv.lin, x)) if x.is_sparse else project(conv.lin, summed(x))) + conv.bias
