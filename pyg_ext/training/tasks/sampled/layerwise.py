"""Exact outputs for some nodes: one layer at a time, over all edges, for only the rows that the next layer reads."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_ext.loader.batches import select
from pyg_ext.training import ranks
from pyg_ext.training.tasks.sampled.blocks import Block, Neighborhoods, OnBlocks, Rows
from pyg_ext.training.tasks.sampled.prefetch import Map

# A chunk has as many targets as have this many values in their own and their neighbours' rows.
VALUES_IN_CHUNK = 2**23
_WINDOW = 2**20  # nodes of a mask that are listed at a time
_ALL_EDGES = (-1,)


class Layerwise(NamedTuple):
    """Runs a model in chunks of bounded size. Sets of nodes are masks, which take a byte a node."""

    graph: Neighborhoods
    features: Callable[[Tensor], Rows]
    sparse_features: bool
    device: torch.device
    disk: Path | None  # where outputs wait, for a graph that is not in memory
    mapper: Map  # reads the chunks, in turn or one ahead

    def targets(self, wanted: Tensor, num_layers: int) -> list[Tensor]:
        """For each layer, the nodes that it must compute if the last is to give the `wanted` ones."""
        masks = [wanted]
        for _ in range(num_layers - 1):
            reached = masks[0].clone()
            if not reached.all():
                for chunk in self._chunks(masks[0], width=16):  # An edge takes that many floats' room while drawn.
                    reached[self.graph.sample(chunk, _ALL_EDGES, torch.Generator()).node] = True
            masks.insert(0, reached)
        return masks

    @torch.no_grad()
    def output(self, network: OnBlocks, targets: list[Tensor], shared: bool = False) -> Tensor:
        """The rows of the last layer's targets, in order, on the CPU. If `shared`, every rank must make this call."""
        rows = self.features
        for depth, mask in enumerate(targets):
            inputs, outputs = network.model.widths[depth : depth + 2]
            chunks = self._chunks(mask, outputs if self.sparse_features and not depth else max(inputs, outputs))
            mine = islice(chunks, ranks.rank(), None, ranks.count()) if shared else chunks
            parts = (
                network.layer(depth, x.to(self.device), block.to(self.device)).cpu()
                for x, block in self.mapper(partial(self._read, rows), mine)
            )
            output = self._joined(ranks.interleaved(parts) if shared else parts, outputs, shared)
            rows = partial(_rows, output, mask.cumsum(0, dtype=torch.int32))
        return output

    def _chunks(self, mask: Tensor, width: int) -> Iterator[Tensor]:
        limit, ptr = max(VALUES_IN_CHUNK // width, 1), self.graph.ptr
        for first in range(0, len(mask), _WINDOW):
            nodes = mask[first : first + _WINDOW].nonzero().view(-1) + first
            ends = (ptr[nodes + 1] - ptr[nodes] + 1).cumsum(0)
            start = done = 0
            while start < len(nodes):
                stop = max(int(torch.searchsorted(ends, done + limit, right=True)), start + 1)
                yield nodes[start:stop]
                start, done = stop, int(ends[stop - 1])

    def _read(self, rows: Callable[[Tensor], Rows], chunk: Tensor) -> tuple[Rows, Block]:
        # The sampler draws a seed even to take all edges, and evaluating must not change the training that follows.
        nodes, (block,) = self.graph.draw(chunk, _ALL_EDGES, torch.Generator())
        return rows(nodes), block

    def _joined(self, parts: Iterable[Tensor], width: int, shared: bool) -> Tensor:
        """In memory, or in a nameless file. The ranks of one machine share that."""
        if self.disk is None:
            return torch.cat(list(parts))
        with ranks.machine_file(self.disk) if shared else TemporaryFile(dir=self.disk) as file:
            for part in parts:
                if not (shared and ranks.local_rank()):
                    file.write(part.contiguous().numpy().data)
            file.flush()
            if shared:
                ranks.barrier()
            return torch.from_numpy(np.memmap(file, part.numpy().dtype, "r+")).view(-1, width)


def _rows(output: Tensor, counts: Tensor, nodes: Tensor) -> Tensor:
    """`counts` has, for each node, how many up to and including it have a row in `output`."""
    return select("x", output, counts[nodes].long() - 1, 0)
