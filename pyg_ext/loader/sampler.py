"""Samples a neighbourhood, hop by hop."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch_geometric.sampler
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import SamplerOutput
from torch_geometric.sampler.base import DataType, NumNeighbors, SubgraphType

from pyg_ext.graph import Csr, check_ids, check_integers, check_node_count
from pyg_ext.loader.arrays import Array, as_tensor, by_reference
from pyg_ext.loader.incoming import Incoming, from_csr, from_data

_USE_PYG = "use torch_geometric's loaders with pyg-lib for that"


class NeighborSampler(torch_geometric.sampler.NeighborSampler):
    """PyG's `NeighborSampler` for homogeneous graphs, with its arguments and outputs.

    Each hop draws up to `num_neighbors[hop]` incoming edges (-1 for all) of the nodes that the hop before found. The
    draws follow torch's seed, and do not depend on the number of threads. `is_sorted`, `share_memory` and
    `temporal_strategy` have no effect.

    Args:
        csr: The graph, in place of the one in `data`, as `(ptr, neighbor)` or `(ptr, neighbor, edge)`: node `i` has
            edges from `neighbor[ptr[i]:ptr[i + 1]]`, whose ids are that slice of `edge` or else their places.
            Contiguous int32 and int64 tensors, arrays and memory maps are neither copied nor scanned.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int] | NumNeighbors,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: Literal["forward", "backward"] = "forward",
        *,
        csr: Sequence[Array] | None = None,
    ) -> None:
        # PyG's constructor is left out: it would sort a copy of the graph, and ask for pyg-lib.
        refuse_unsupported(data, time_attr=time_attr)
        if sample_direction not in ("forward", "backward"):
            raise ValueError(f"'sample_direction' must be 'forward' or 'backward', but is {sample_direction!r}")
        if sample_direction == "backward" and csr is not None:
            raise ValueError("'csr' holds incoming edges, so it can't be sampled with sample_direction='backward'")
        self.data_type, self.temporal_strategy = DataType.homogeneous, "uniform"
        self.sample_direction = sample_direction
        self.node_time = self.edge_time = self.perm = None
        self.subgraph_type = SubgraphType(subgraph_type if directed else "induced")
        self.replace, self.disjoint, self.keep_orig_edges = replace, disjoint, False
        self.generator: torch.Generator | None = None  # of the draws; None is the global one
        self.num_neighbors = num_neighbors
        self._fanouts()

        if (num_nodes := data.num_nodes) is None:
            raise ValueError("'data' does not tell how many nodes it has; set data.num_nodes")
        self.num_nodes = int(num_nodes)
        check_node_count(self.num_nodes)
        backward = sample_direction == "backward"
        self.graph = from_data(data, self.num_nodes, backward) if csr is None else from_csr(csr, self.num_nodes)
        self.num_edges = len(self.graph.neighbor)
        self.edge_weight = None if weight_attr is None else _entry_weights(data, weight_attr, self.graph.csr())
        # This loads the kernels. Forked workers would otherwise each do that again in every epoch.
        no_seeds = torch.empty(0, dtype=torch.int64, device="cpu")
        _Walk(self.graph.csr(), no_seeds, disjoint=False).hop(1, False, self.edge_weight, seed=0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"graph": Incoming(*map(by_reference, self.graph))}

    def _fanouts(self) -> list[int]:
        given: Any = self.num_neighbors
        if isinstance(given.values, dict):
            raise NotImplementedError(
                f"Heterogeneous sampling ('num_neighbors' by edge type) is not supported; {_USE_PYG}"
            )
        try:
            fanouts = [max(operator.index(count), -1) for count in given.values]
        except TypeError:
            raise TypeError(f"'num_neighbors' must list an integer for each hop, but is {given.values!r}") from None
        if self.replace:
            check_node_count(max([0, *fanouts]), "draws for each node in 'num_neighbors'")
        return fanouts

    def _sample(self, seed: Tensor, seed_time: Tensor | None = None, **kwargs: Any) -> SamplerOutput:
        """PyG builds both node and link sampling on this method."""
        refuse_temporal(seed_time=seed_time)
        check_nodes(seed, self.num_nodes, "seed")
        walk = _Walk(self.graph.csr(), seed.to("cpu", torch.int64, copy=True), self.disjoint)
        for fanout in self._fanouts():
            key = torch.randint(2**63 - 1, (), generator=self.generator, device="cpu")
            walk.hop(fanout, bool(self.replace), self.edge_weight, int(key))
        induced = self.subgraph_type == SubgraphType.induced
        found, expanded, edge = walk.induced_edges() if induced else walk.sampled_edges()
        row, col = (found, expanded) if self.sample_direction == "forward" else (expanded, found)
        return SamplerOutput(
            node=walk.nodes(walk.keys),
            row=row,
            col=col,
            edge=edge,
            batch=walk.keys // self.num_nodes if self.disjoint else None,
            num_sampled_nodes=None if induced else walk.node_counts,
            num_sampled_edges=None if induced else [len(edges[0]) for edges in walk.hops],
        )


_Edges = tuple[Tensor, Tensor, Tensor]  # the end that was found, the end that was expanded, and the id


class _Walk:
    """One batch as it grows. A node's key is its id, plus, if `disjoint`, its seed's place times the graph's size."""

    def __init__(self, csr: Csr, seeds: Tensor, disjoint: bool) -> None:
        self.csr, self.disjoint = csr, disjoint
        self.keys = seeds + csr.num_rows * torch.arange(len(seeds), device="cpu") if disjoint else seeds.contiguous()
        self.span = csr.num_rows * (len(seeds) if disjoint else 1)
        self.node_counts = [len(seeds)]
        self.hops: list[_Edges] = []

    def nodes(self, keys: Tensor) -> Tensor:
        return keys % self.csr.num_rows if self.disjoint else keys

    def hop(self, fanout: int, replace: bool, weight: Tensor | None, seed: int) -> None:
        before = len(self.keys)
        self.keys, edges = self._expand(before - self.node_counts[-1], fanout, replace, weight, seed)
        self.node_counts.append(len(self.keys) - before)
        self.hops.append(edges)

    def sampled_edges(self) -> _Edges:
        nothing = self.keys.new_empty(0)
        found, expanded, edge = (torch.cat([nothing, *(hop[column] for hop in self.hops)]) for column in range(3))
        return found, expanded, edge

    def induced_edges(self) -> _Edges:
        _, (found, expanded, edge) = self._expand(0)
        inside = (found < len(self.keys)).nonzero().squeeze(1)
        return found[inside], expanded[inside], edge[inside]

    def _expand(self, first: int, *how: Any) -> tuple[Tensor, _Edges]:
        """Draws edges of the nodes from `first` on. Gives the keys with the new ones appended, and the edges."""
        from pyg_ext.kernels.cpu.relabel import relabel_
        from pyg_ext.kernels.cpu.sampling import draw_edges

        frontier = self.keys[first:]
        nodes = self.nodes(frontier)
        position, found, edge = draw_edges(self.csr, nodes, *how)
        check_ids(found, self.csr.num_rows, "neighbor", "nodes")
        check_ids(edge, self.csr.num_entries, "edge", "edges")
        if self.disjoint:
            found += (frontier - nodes).index_select(0, position)
        keys = relabel_(found, self.keys, self.span)
        return keys, (found, position.add_(first), edge)


def _entry_weights(data: Data, name: str, csr: Csr) -> Tensor:
    if name not in data:
        raise ValueError(f"'weight_attr' is {name!r}, but 'data' has only {sorted(data.keys())}")
    weight = as_tensor(data[name]).detach()
    if weight.shape not in ((csr.num_entries,), (csr.num_entries, 1)):
        raise ValueError(
            f"'{name}' must have shape [{csr.num_entries}], a weight an edge, but has {list(weight.shape)}"
        )
    weight = weight.flatten().to("cpu", torch.float64 if weight.dtype == torch.float64 else torch.float32)
    for extreme in map(float, torch.aminmax(weight) if len(weight) else ()):
        if not 0 <= extreme < torch.inf:
            raise ValueError(f"'{name}' holds {extreme}, but sampling weights must be finite and at least 0")
    return weight.clone(memory_format=torch.contiguous_format) if csr.edge is None else weight.index_select(0, csr.edge)


def check_nodes(nodes: Tensor, num_nodes: int, name: str) -> None:
    check_integers(nodes, name)
    if nodes.dim() != 1:
        raise ValueError(f"'{name}' must have one dimension, but has shape {list(nodes.shape)}")
    check_ids(nodes, num_nodes, name, "nodes")


def refuse_unsupported(data: Any, **times: Any) -> None:
    if isinstance(data, HeteroData):
        raise NotImplementedError(f"Heterogeneous sampling (HeteroData) is not supported; {_USE_PYG}")
    if isinstance(data, tuple | list):
        raise NotImplementedError(f"Sampling from a FeatureStore and a GraphStore is not supported; {_USE_PYG}")
    if not isinstance(data, Data):
        raise TypeError(f"'data' must be a torch_geometric.data.Data, but is a {type(data).__name__}")
    refuse_temporal(**times)


def refuse_temporal(**times: Any) -> None:
    for name, value in times.items():
        if value is not None:
            raise NotImplementedError(f"Temporal sampling ('{name}') is not supported; {_USE_PYG}")
