"""Says what was fused in each layer's latest call, and what stopped the rest."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.nn import Module
from torch_geometric.nn import MessagePassing

from pyg_ext.dropin.captured import Captured, latest_call
from pyg_ext.nn.layer import Layer


class Outcome(NamedTuple):
    """What happened in one module."""

    name: str  # as in `named_modules`
    kind: str  # its class
    fused: tuple[str, ...]
    stops: tuple[str, ...]  # why the rest ran as stock

    def __str__(self) -> str:
        parts = [f"fused {', '.join(self.fused)}"] * bool(self.fused) + [f"stock: {stop}" for stop in self.stops]
        return f"{self.name or '(the model)'} ({self.kind}): {'; '.join(parts)}"


class Report(list[Outcome]):
    def __str__(self) -> str:
        return "\n".join(map(str, self))

    __repr__ = __str__


def report(model: Module) -> Report:
    """An `Outcome` for each graph layer of `model`, and for each other module whose latest call gathered or scattered.

    Example:
        >>> model = pyg_ext.accelerate(TransformerConv(64, 16, heads=4))
        >>> model(x, edge_index).sum().backward()
        >>> print(pyg_ext.report(model))
        (the model) (TransformerConv): fused max of width 4, sum of width 4, sum of width 64
    """
    if not isinstance(model, Module):
        raise TypeError(f"'model' must be a torch.nn.Module, but is a {type(model).__name__}")
    return Report(_outcomes(model))


def _outcomes(model: Module) -> Iterator[Outcome]:
    for name, module in model.named_modules():
        call, kind = latest_call(module), type(module).__name__
        log = None if call is None else call.log
        if log is not None and (log.fused or log.stops):
            yield Outcome(name, kind, tuple(log.fused), tuple(log.stops))
        elif isinstance(module, Layer) and module._need_for_messages() is None:
            yield Outcome(name, kind, ("by its own kernels",), ())
        elif call is not None and call.obstacle and (module is model or isinstance(module, MessagePassing)):
            yield Outcome(name, kind, (), (call.obstacle,))
        elif isinstance(module, MessagePassing):
            if call is not None:
                reason = "it gathered and scattered nothing that is large enough to gain"
            else:
                reason = "it has not been called" if isinstance(module, Captured) else "`accelerate` has not seen it"
            yield Outcome(name, kind, (), (reason,))
