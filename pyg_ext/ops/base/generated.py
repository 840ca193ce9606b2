"""An operation whose kernels and derivatives are generated from its formula."""

import functools
import math
from abc import abstractmethod
from collections.abc import Collection, Hashable, Sequence
from itertools import compress
from typing import ClassVar, NamedTuple, cast

from torch import Tensor

from pyg_ext import internals
from pyg_ext.fusion.expression.values import Value
from pyg_ext.fusion.plan.formula import Ends, Ordering, Rows, ordering_of, plan_for
from pyg_ext.fusion.plan.launches import Bindings
from pyg_ext.fusion.plan.operands import copy_of
from pyg_ext.fusion.plan.plans import Plan
from pyg_ext.fusion.plan.stages import Density
from pyg_ext.graph import EdgeList, Graph
from pyg_ext.kernels.interface import Kernels
from pyg_ext.ops.base.operation import Gradients, Inputs, Needed, Operation, Outputs, Tensors

_MAX_PLANS = 1024


class _Prepared(NamedTuple):
    plan: Plan
    names: list[str]  # of the inputs that are given
    unread: list[str]


class Generated(Operation[Inputs]):
    """On a GPU it runs `handwritten` instead, whose kernels have passed on a card."""

    rows: ClassVar[tuple[Rows, ...]]  # of each input
    is_square: ClassVar[bool] = False  # whether the targets are always the sources
    _call: tuple[_Prepared, Bindings] | None = None
    _twin: Operation[Inputs] | None = None

    @staticmethod
    @abstractmethod
    def formula(ends: Ends, values: Sequence[Value | None], shape: tuple[int, ...], option: int) -> Sequence[Value]:
        """The outputs, from a value for each input that is given. `shape` is that of a row of the first."""

    @property
    def option(self) -> int:
        return 0

    def numbers(self, like: Tensor) -> Sequence[float]:
        """What the formula's variables stand for."""
        return ()

    def handwritten(self) -> Operation[Inputs] | None:
        return None

    def reference(self, edges: EdgeList, inputs: Inputs) -> Outputs:
        return cast(Operation[Inputs], self.handwritten()).reference(edges, inputs)

    def shaped(self, matrices: Sequence[Tensor], inputs: Inputs) -> Outputs:
        return tuple(matrices)

    def forward(self, kernels: Kernels, graph: Graph, needed: Needed, inputs: Inputs) -> tuple[Outputs, Tensors]:
        self._prepare(kernels, graph, needed, inputs)
        if self._call is None:
            return cast(Operation[Inputs], self._twin).forward(kernels, graph, needed, inputs)
        (plan, _, _), bindings = self._call
        tensors = [x if x.is_contiguous() else _dense(x) for x in inputs if x is not None]
        results = plan.run(bindings, tensors, kernels.run_program)
        return self.shaped(results[: plan.num_roots], inputs), results[plan.num_roots :]

    def unread(self, needed: Needed, inputs: Inputs) -> Collection[str]:
        return self._call[0].unread if self._call else cast(Operation[Inputs], self._twin).unread(needed, inputs)

    def backward(
        self, kernels: Kernels, graph: Graph, needed: Needed, grads: Tensors, saved: Tensors, inputs: Inputs
    ) -> Gradients:
        if self._call is self._twin is None:  # a compiled program has made this operation anew
            self._prepare(kernels, graph, needed, inputs)
        if self._call is None:
            return cast(Operation[Inputs], self._twin).backward(kernels, graph, needed, grads, saved, inputs)
        (plan, names, _), bindings = self._call
        given = [grad is not None and value.requires_grad for grad, value in zip(grads, plan.outputs, strict=False)]
        gradient = plan.gradient((*given, *[False] * len(saved)), ())
        everything = [*[getattr(inputs, name) for name in names], *grads, *saved]
        available = cast(list[Tensor], [*[everything[at] for at in plan.saved_at], *compress(grads, given)])
        tensors = [x if (x := available[at]).is_contiguous() else _dense(x) for at in gradient.reads]
        found = gradient.plan((False,) * len(tensors)).run(bindings, tensors, kernels.run_program)
        return {names[at]: grad for at, grad in zip(gradient.targets, found, strict=True)}

    def _prepare(self, kernels: Kernels, graph: Graph | None, needed: Needed, inputs: Inputs) -> None:
        main = cast(Tensor, inputs[0])
        if (kernels.HAS_OWN_BODIES or main.is_cuda) and (twin := self.handwritten()):
            self._twin = twin
            return
        lengths, ends, densities = Ordering((0, 1, main.size(0))) if graph is None else ordering_of(graph, kernels)
        # The other inputs' widths follow from the main one's shape and from their dimensions.
        shape, dims = main.shape[1:], tuple([None if x is None else x.dim() for x in inputs])
        key = (
            type(self),
            self.option,
            shape if type(main) is Tensor else tuple(map(int, shape)),
            dims,
            tuple(needed),
            densities,
        )
        if (prepared := _prepared.get(key)) is None:
            if len(_prepared) >= _MAX_PLANS:
                _prepared.clear()
            prepared = _prepared[key] = self._plan(needed, inputs, densities)
        self._call = prepared, Bindings(lengths, self.numbers(main), ends, main.new_empty(0), generated=True)

    def _plan(self, needed: Needed, inputs: Inputs, densities: tuple[Density, Density]) -> _Prepared:
        described = [
            None if x is None else (rows, int(math.prod(x.shape[rows != Rows.SHARED :])), name in needed)
            for name, rows, x in zip(self.names, self.rows, inputs, strict=True)
        ]
        shape = tuple(map(int, cast(Tensor, inputs[0]).shape[1:]))
        formula = functools.partial(self.formula, shape=shape, option=self.option)
        plan = plan_for(formula, described, densities, self.is_square)
        names = list(compress(self.names, described))
        return _Prepared(plan, names, [names[at] for at in plan.unread])


_prepared: dict[Hashable, _Prepared] = {}


def by_head(matrix: Tensor, like: Tensor) -> Tensor:
    """`[rows, H · C]` as `[rows, H, C]`, in a tensor that is no view."""
    return internals.untracked_view(matrix, (matrix.size(0), *like.shape[1:]))


def _dense(x: Tensor) -> Tensor:
    return copy_of(x.detach(), x.dtype) if internals.has_memory(x) else x  # a compiler only plans
