"""One layer, forward and backward, as each contender would run it."""

import itertools
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .work import CONTENDERS, Job, Sample, Work, with_gradients

# A module, how to call it as `call(x, graph, *edge_values)`, and the graph in the form that it wants.
Route = tuple[Module, Callable[..., Tensor], Callable[[Sample], Any]]


@dataclass(frozen=True)
class Layer(Work):
    kind: str  # The class's name without "Conv".
    inputs: int
    width: int  # Of one head.
    heads: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    weighted: bool = False
    backward: bool = True

    @property
    def title(self) -> str:
        width = f"{self.heads} × {self.width}" if self.heads else self.width
        notes = [f"{name}={value}" for name, value in self.options.items()]
        notes += ["edge weights"] * self.weighted + ["inference"] * (not self.backward)
        return ", ".join([f"{self.kind}Conv {self.inputs} → {width}", *notes])

    @property
    def outputs(self) -> int:
        return self.width * ((self.heads or 1) if self.options.get("concat", True) else 1)

    def edge_tensor_bytes(self, samples: list[Sample]) -> int:
        edges = max(sample["edge_index"].size(1) + sample["nodes"] for sample in samples)
        return edges * self.width * (self.heads or 1) * getattr(torch, self.dtype).itemsize

    def tensors(self, sample: Sample) -> Sample:
        nodes, edges = sample["nodes"], sample["edge_index"].size(1)
        edge_values = [self.noise("weight", edges).abs()] if self.weighted else []
        if "edge_dim" in self.options:
            edge_values = [self.noise("edge_attr", edges, self.options["edge_dim"])]
        x = self.noise("x", nodes, self.inputs).requires_grad_()
        upstream = self.noise("upstream", nodes, self.outputs)
        return sample | {"x": x, "upstream": upstream, "edge_values": edge_values}

    def job(self, contender: str, samples: list[Sample]) -> Job:
        layer, call, convert = ROUTES.get(contender, plain)(self, contender)
        parameters = list(layer.parameters())
        graphs = [(sample, convert(sample)) for sample in samples]
        feed = ((sample, self.renewed(graph)) for sample, graph in itertools.cycle(graphs))

        def step(sample: Sample, graph: Any) -> list[Tensor]:
            with torch.set_grad_enabled(self.backward):
                out = call(sample["x"], graph, *sample["edge_values"])
            if not self.backward:
                return [out]
            return with_gradients(out, [sample["x"], *parameters], sample["upstream"])[:2]

        def without_dropout() -> list[Tensor]:
            layer.eval()
            outputs = step(*next(feed))
            layer.train()
            return outputs

        return Job(step, feed.__next__, without_dropout if "dropout" in self.options else None)

    def module(self, library: str, **options: Any) -> Module:
        conv = getattr(import_module(f"{library}.nn"), f"{self.kind}Conv")
        widths: tuple[Any, ...] = (self.inputs, self.width, *([self.heads] if self.heads else []))
        if self.kind == "GIN":
            widths = (torch.nn.Linear(*widths),)
        layer = conv(*(() if self.kind == "LG" else widths), **self.options, **options)
        layer.to(self.device, getattr(torch, self.dtype))
        for name, parameter in layer.named_parameters():
            parameter.data = self.parameter(name, *parameter.shape)
        return layer

    def parameter(self, name: str, *shape: int) -> Tensor:
        return self.noise(name, *shape) / shape[-1] ** 0.5


def plain(work: Layer, contender: str) -> Route:
    layer = work.module("pyg_ext" if CONTENDERS[contender].ours else "torch_geometric")
    call = torch.compile(layer) if contender == "compiled" else layer
    return layer, call, lambda sample: sample["edge_index"]


def adjacency(work: Layer, sample: Sample) -> Tensor:
    """A sparse matrix whose rows are targets, normalised ahead of time for the layers that normalise."""
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    edges, nodes = sample["edge_index"], sample["nodes"]
    values = torch.ones(edges.size(1), device=work.device)
    if work.kind in ("GCN", "LG"):
        edges, values = gcn_norm(edges, values, nodes, add_self_loops=work.kind == "GCN")
    matrix = torch.sparse_coo_tensor(edges.flip(0), values, (nodes, nodes), check_invariants=True)
    return matrix.coalesce().to(getattr(torch, work.dtype))


def csr(work: Layer, contender: str) -> Route:
    layer = work.module("torch_geometric", **({"normalize": False} if work.kind in ("GCN", "LG") else {}))
    return layer, layer, lambda sample: adjacency(work, sample).to_sparse_csr()


def torch_sparse(work: Layer, contender: str) -> Route:
    from torch_sparse import SparseTensor

    layer, call, _ = csr(work, contender)
    return layer, call, lambda sample: SparseTensor.from_torch_sparse_coo_tensor(adjacency(work, sample))


class CachedProduct(torch.autograd.Function):
    """torch's own backward would transpose the sparse matrix in every call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose @ gradient, None, None


def cusparse(work: Layer, contender: str) -> Route:
    layer: Any = work.module("torch_geometric")

    def compressed(matrix: Tensor) -> Tensor:
        matrix = matrix.coalesce().to_sparse_csr()
        indices = matrix.crow_indices().int(), matrix.col_indices().int()
        return torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape, check_invariants=True)

    def convert(sample: Sample) -> tuple[Tensor, Tensor]:
        matrix = adjacency(work, sample)
        return compressed(matrix), compressed(matrix.t())

    return layer, lambda x, matrices: CachedProduct.apply(layer.lin(x), *matrices) + layer.bias, convert


def import_dgl() -> Any:
    os.environ["DGLBACKEND"] = "pytorch"
    # This part of DGL fails to import beside a current torchdata, and nothing here uses it.
    sys.modules["dgl.graphbolt"] = types.ModuleType("dgl.graphbolt")
    import dgl.nn

    return dgl


def dgl(work: Layer, contender: str) -> Route:
    dgl = import_dgl()
    weight = work.parameter("lin.weight", work.outputs, work.inputs)
    state = {"bias": work.parameter("bias", work.outputs)}
    # The graph has its loops, so DGL may skip its search for nodes without edges.
    if work.heads:
        layer = dgl.nn.GATConv(work.inputs, work.width, work.heads, allow_zero_in_degree=True)
        source, target = (work.parameter(name, 1, work.heads, work.width) for name in ("att_src", "att_dst"))
        layer.load_state_dict(state | {"fc.weight": weight, "attn_l": source, "attn_r": target})
    else:
        layer = dgl.nn.GraphConv(work.inputs, work.width, allow_zero_in_degree=True)
        layer.load_state_dict(state | {"weight": weight.T})

    def convert(sample: Sample) -> Any:
        return dgl.graph(tuple(sample["edge_index"]), num_nodes=sample["nodes"]).add_self_loop()

    return layer, lambda x, graph: layer(graph, x).flatten(1), convert


ROUTES = {"csr": csr, "torch-sparse": torch_sparse, "cusparse": cusparse, "dgl": dgl}


@dataclass(frozen=True)
class Dropout(Work):
    width: int
    p: float = 0.5

    @property
    def title(self) -> str:
        return f"Dropout {self.p}, width {self.width}"

    @property
    def tolerance(self) -> float:
        return 2e-2  # Masks differ, so only shares can be compared.

    def tensors(self, sample: Sample) -> Sample:
        x, upstream = (self.noise(name, sample["nodes"], self.width) for name in ("x", "upstream"))
        return {"x": x.requires_grad_(), "upstream": upstream}

    def job(self, contender: str, samples: list[Sample]) -> Job:
        dropout = import_module("pyg_ext.ops" if contender == "ours" else "torch.nn.functional").dropout
        x, upstream = samples[0]["x"], samples[0]["upstream"]

        def step() -> list[Tensor]:
            return with_gradients(dropout(x, self.p, True), [x], upstream)

        def shares() -> list[Tensor]:
            """Of entries kept, and of outputs and gradients that are right for that mask."""
            out, gradient = step()
            scale = (out != 0) / (1 - self.p)
            facts = out != 0, out.isclose(x * scale), gradient.isclose(upstream * scale)
            return [fact.float().mean() for fact in facts]

        return Job(step, outputs=shares)
