"""PyG's two neighbour loaders, on our sampler and gather."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch_geometric.loader
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, NegativeSampling, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from pyg_ext.graph import check_ids, check_integers
from pyg_ext.loader.arrays import Array, by_reference
from pyg_ext.loader.batches import make_batch
from pyg_ext.loader.sampler import NeighborSampler, check_nodes, refuse_unsupported


class _Loading:
    """What the two loaders share."""

    data: Data
    transform: Callable[[Data], Any] | None
    transform_sampler_output: Callable[[SamplerOutput], SamplerOutput] | None

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are not forked get the loader by pickle, and must open memory maps for themselves."""
        data = copy.copy(self.data)
        for key, value in self.data.items():
            if isinstance(value, np.memmap):
                data[key] = by_reference(value)
        return vars(self) | {"data": data}

    def _keep_arguments(self, **arguments: object) -> None:
        """Lightning builds a loader again from the attributes that are named like its arguments. PyG keeps some of
        them, and the sampler stands for all that say how to sample."""
        vars(self).update(arguments)

    def _filter(self, out: SamplerOutput, sampler: NeighborSampler) -> Any:
        if self.transform_sampler_output:
            out = self.transform_sampler_output(out)
        batch = make_batch(self.data, out, sampler.num_edges)
        self._label(batch, out)
        return batch if self.transform is None else self.transform(batch)

    def _label(self, batch: Data, out: SamplerOutput) -> None:
        raise NotImplementedError


class NeighborLoader(_Loading, torch_geometric.loader.NeighborLoader):
    """PyG's `NeighborLoader` for homogeneous graphs, with its arguments and batches.

    A batch starts with its `batch_size` seeds. `n_id` and `e_id` map its nodes and edges to those of `data`.

    Args:
        csr: A ready graph, as for `NeighborSampler`.
        input_id: What batches report as each input's `input_id`, in place of its position.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int],
        input_nodes: Array | Sequence[int] | None = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Data], Any] | None = None,
        transform_sampler_output: Callable[[SamplerOutput], SamplerOutput] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        csr: Sequence[Array] | None = None,
        input_id: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unsupported(data, time_attr=time_attr, input_time=input_time)
        if neighbor_sampler is None:
            options = num_neighbors, subgraph_type, replace, disjoint
            neighbor_sampler = NeighborSampler(data, *options, weight_attr=weight_attr, directed=directed, csr=csr)
        super().__init__(
            data,
            num_neighbors,
            None if input_nodes is None else _seeds(input_nodes, data.num_nodes),
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            input_id=input_id,
            **kwargs,
        )
        self._keep_arguments(num_neighbors=num_neighbors, neighbor_sampler=neighbor_sampler)

    def filter_fn(self, out: SamplerOutput) -> Any:
        ours = isinstance(self.node_sampler, NeighborSampler)
        return self._filter(out, self.node_sampler) if ours else super().filter_fn(out)

    def _label(self, batch: Data, out: SamplerOutput) -> None:
        batch.input_id, batch.seed_time = out.metadata
        batch.batch_size = len(batch.input_id)
        if out.orig_row is not None:
            batch._orig_edge_index = torch.stack([out.orig_row, out.orig_col])


class LinkNeighborLoader(_Loading, torch_geometric.loader.LinkNeighborLoader):
    """PyG's `LinkNeighborLoader` for homogeneous graphs, with its arguments and batches.

    A batch holds the neighbourhoods of both ends of `batch_size` links, and of their negatives.

    Args:
        csr: A ready graph, as for `NeighborSampler`.
        input_id: What batches report as each input's `input_id`, in place of its position.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int],
        edge_label_index: Tensor | None = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: NegativeSampling | dict[str, Any] | str | None = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Data], Any] | None = None,
        transform_sampler_output: Callable[[SamplerOutput], SamplerOutput] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        csr: Sequence[Array] | None = None,
        input_id: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unsupported(data, time_attr=time_attr, edge_label_time=edge_label_time)
        if neighbor_sampler is None:
            options = num_neighbors, subgraph_type, replace, disjoint
            neighbor_sampler = NeighborSampler(data, *options, weight_attr=weight_attr, directed=directed, csr=csr)
        _check_links(data.edge_index if edge_label_index is None else edge_label_index, edge_label, data.num_nodes)
        super().__init__(
            data,
            num_neighbors,
            edge_label_index,
            edge_label,
            neg_sampling=neg_sampling,
            neg_sampling_ratio=neg_sampling_ratio,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            input_id=input_id,
            **kwargs,
        )
        self._keep_arguments(
            num_neighbors=num_neighbors, neighbor_sampler=neighbor_sampler, edge_label=edge_label, input_id=input_id
        )

    def filter_fn(self, out: SamplerOutput) -> Any:
        ours = isinstance(self.link_sampler, NeighborSampler)
        return self._filter(out, self.link_sampler) if ours else super().filter_fn(out)

    def _label(self, batch: Data, out: SamplerOutput) -> None:
        names: tuple[str, ...] = "input_id", "edge_label_index", "edge_label", "edge_label_time"
        if self.neg_sampling is not None and self.neg_sampling.is_triplet():
            names = "input_id", "src_index", "dst_pos_index", "dst_neg_index", "seed_time"
            del batch.edge_label_index, batch.edge_label_time  # they would be the whole graph's
        for name, value in zip(names, out.metadata, strict=True):
            batch[name] = value


def _seeds(given: Array | Sequence[int], num_nodes: int) -> Tensor:
    """A mask or node ids, checked."""
    seeds = given if isinstance(given, Tensor) else torch.tensor(given, dtype=None if len(given) else torch.int64)
    if seeds.dtype != torch.bool:
        check_nodes(seeds, num_nodes, "input_nodes")
    elif seeds.shape not in ((num_nodes,), (num_nodes, 1)):
        raise ValueError(f"As a mask, 'input_nodes' must have shape [{num_nodes}], but has {list(seeds.shape)}")
    return seeds.flatten()


def _check_links(links: Tensor | None, labels: Tensor | None, num_nodes: int) -> None:
    if links is None:
        raise ValueError("'data' has no 'edge_index' to take the links from; pass 'edge_label_index'")
    check_integers(links, "edge_label_index")
    if links.dim() != 2 or len(links) != 2:
        raise ValueError(f"'edge_label_index' must have shape [2, links], but has {list(links.shape)}")
    check_ids(links, num_nodes, "edge_label_index", "nodes")
    if labels is not None and len(labels) != links.size(1):
        raise ValueError(f"'edge_label' must have a label for each of {links.size(1)} links, but has {len(labels)}")
