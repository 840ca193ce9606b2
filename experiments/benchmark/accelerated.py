"""A layer of one of the families, as it is and through `accelerate`."""

from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor

from .families import LAYERS
from .work import CONTENDERS, Job, Sample, Work


@dataclass(frozen=True)
class Accelerated(Work):
    name: str
    width: int = 64

    @property
    def title(self) -> str:
        return LAYERS[self.name].title

    @property
    def tolerance(self) -> float:
        return 5e-3  # Rounding moves a few values across ReLU's kink.

    def edge_tensor_bytes(self, samples: list[Sample]) -> int:
        return samples[0]["edge_index"].size(1) * self.width * getattr(torch, self.dtype).itemsize

    def tensors(self, sample: Sample) -> Sample:
        layer, edge_index = LAYERS[self.name], sample["edge_index"]
        x = self.noise("x", sample["nodes"], self.width)
        upstream = self.noise("upstream", *(edge_index[0] if layer.scores_edges else x).shape)
        torch.manual_seed(0)
        return {"arguments": (x.requires_grad_(), edge_index, *layer.extras(x, edge_index)), "upstream": upstream}

    def job(self, contender: str, samples: list[Sample]) -> Job:
        (sample,) = samples
        torch.manual_seed(0)
        module = LAYERS[self.name].build(self.width).to(self.device, getattr(torch, self.dtype))
        if CONTENDERS[contender].ours:
            import_module("pyg_ext").accelerate(module)
        call = torch.compile(module) if contender == "compiled" else module
        inputs = [sample["arguments"][0], *module.parameters()]

        def step() -> list[Tensor]:
            out = call(*sample["arguments"])
            # Some layers have parameters that they don't use.
            of_x, *of_parameters = torch.autograd.grad(out, inputs, sample["upstream"], materialize_grads=True)
            # As one vector, because some, such as that of a bias under a softmax, are nothing but rounding.
            return [out, of_x, torch.cat([out.new_empty(0), *(each.flatten() for each in of_parameters)])]

        return Job(step)
