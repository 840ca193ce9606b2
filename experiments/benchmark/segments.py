"""Softmax over groups and attention over sequences, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .work import CONTENDERS, Job, Sample, Work, with_gradients


@dataclass(frozen=True)
class Softmax(Work):
    """Over each node's incoming edges. The peers that need `ptr` get it ready made."""

    columns: int
    ordered: bool = True

    @property
    def title(self) -> str:
        return f"Softmax, edges × {self.columns}, {'sorted' if self.ordered else 'unsorted'}"

    def tensors(self, sample: Sample) -> Sample:
        index = sample["edge_index"][1].sort().values
        ptr = torch.searchsorted(index, torch.arange(sample["nodes"] + 1, device=self.device))
        if not self.ordered:
            index = index[torch.randperm(len(index), generator=torch.Generator().manual_seed(0))]
        scores, upstream = (self.noise(name, len(index), self.columns) for name in ("x", "upstream"))
        return {"scores": scores.requires_grad_(), "upstream": upstream, "index": index, "ptr": ptr}

    def job(self, contender: str, samples: list[Sample]) -> Job:
        (sample,) = samples
        scores, ptr, groups = sample["scores"], sample["ptr"], len(sample["ptr"]) - 1
        library = import_module(
            "pyg_ext.ops" if CONTENDERS[contender].ours else CONTENDERS[contender].package or "torch_geometric.utils"
        )
        calls: dict[str, Callable[[Tensor], Tensor]] = {
            "ours": lambda index: library.segment_softmax(scores, index, num_nodes=groups),
            "pyg": lambda index: library.softmax(scores, index, num_nodes=groups),
            "pyg-ptr": lambda index: library.softmax(scores, ptr=ptr),
            "pyg-lib": lambda index: library.ops.softmax_csr(scores, ptr),
            "torch-scatter": lambda index: library.scatter_softmax(scores, index, 0, dim_size=groups),
        }
        softmax = calls["ours" if CONTENDERS[contender].ours else contender]
        return Job(
            lambda index: with_gradients(softmax(index), [scores], sample["upstream"]),
            lambda: (self.renewed(sample["index"]),),
        )


@dataclass(frozen=True)
class Attention(Work):
    """Of a few queries over each sequence. The padded peers get their padding and mask ready made."""

    width: int
    queries: int = 2

    @property
    def title(self) -> str:
        return f"Attention, width {self.width}, {self.queries} queries"

    def tensors(self, sample: Sample) -> Sample:
        batch = torch.repeat_interleave(sample["lengths"])
        shape = len(sample["lengths"]), self.queries, self.width
        query = self.noise("query", *shape) / self.width**0.5
        key, value = (self.noise(name, len(batch), self.width) for name in ("key", "value"))
        inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
        return sample | {"batch": batch, "inputs": inputs, "upstream": self.noise("upstream", *shape)}

    def job(self, contender: str, samples: list[Sample]) -> Job:
        (sample,) = samples
        if contender in PADDED:
            return padded_job(PADDED[contender], sample)
        ours = CONTENDERS[contender].ours
        attend: Callable[..., Tensor] = import_module("pyg_ext.ops").ragged_attention if ours else by_scatter
        inputs = sample["inputs"]
        return Job(
            lambda batch: with_gradients(attend(*inputs, batch), inputs, sample["upstream"]),
            lambda: (self.renewed(sample["batch"]),),
        )


def by_scatter(query: Tensor, key: Tensor, value: Tensor, batch: Tensor) -> Tensor:
    from torch_geometric.utils import scatter, softmax

    scores = (query.index_select(0, batch) * key[:, None]).sum(-1)
    weights = softmax(scores, batch, num_nodes=len(query))
    return scatter(weights[..., None] * value[:, None], batch, dim_size=len(query))


def by_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    # torch's fused kernels want an axis of heads.
    query, key, value, mask = (tensor.unsqueeze(1) for tensor in (query, key, value, mask))
    return scaled_dot_product_attention(query, key, value, mask, scale=1.0).squeeze(1)


def by_matmul(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    return torch.baddbmm(mask, query, key.mT).softmax(-1).bmm(value)


PADDED = {"sdpa": by_sdpa, "matmul": by_matmul}


def padded_job(attend: Callable[..., Tensor], sample: Sample) -> Job:
    from torch_geometric.utils import to_dense_batch

    query, *ragged = sample["inputs"]
    (key, kept), (value, _) = (to_dense_batch(tensor.detach(), sample["batch"]) for tensor in ragged)
    mask = kept[:, None].to(query.dtype).log()
    inputs = [query, key.requires_grad_(), value.requires_grad_()]

    def step() -> list[Tensor]:
        return with_gradients(attend(*inputs, mask), inputs, sample["upstream"])

    def unpadded() -> list[Tensor]:
        out, of_query, of_key, of_value = step()
        return [out, of_query, of_key[kept], of_value[kept]]

    return Job(step, outputs=unpadded)
