"""Plans for a formula that is known beforehand, such as one of our own layers', on a `Graph`."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext.fusion.expression.values import Value, placeholder
from pyg_ext.fusion.plan.index import density_of
from pyg_ext.fusion.plan.plans import Plan
from pyg_ext.fusion.plan.stages import Density, IndexSlot
from pyg_ext.graph import Csr, Graph
from pyg_ext.kernels.interface import Kernels


class Rows(IntEnum):
    """What the rows of an input stand for. Each is a position among the lengths of a call."""

    SHARED = 1
    SOURCES = 2
    TARGETS = 3
    EDGES = 4


class Ends(NamedTuple):
    source: IndexSlot
    target: IndexSlot


class End(NamedTuple):
    """One end of a graph's edges, as a plan's index. Some edge ids may be left out."""

    rows: Csr
    kernels: Kernels

    def in_order_of(self, walk: "End | None") -> Tensor:
        assert walk is not None
        assert walk.rows.neighbor is not None
        return walk.rows.neighbor


class Ordering(NamedTuple):
    """The lengths and the indices of a call, and what a plan knows of those."""

    lengths: Sequence[int]
    ends: Sequence[End] = ()
    densities: tuple[Density, Density] = Density.SPARSE, Density.SPARSE


def ordering_of(graph: Graph, kernels: Kernels) -> Ordering:
    key = Ordering, torch.get_num_threads()
    if key not in graph.facts:
        by_source, by_target, count = cast(Csr, graph.by_source), graph.by_target, graph.num_edge_ids
        sources, targets = by_source.num_rows, by_target.num_rows
        densities = density_of(count, sources, kernels), density_of(count, targets, kernels)
        ends = End(by_source, kernels), End(by_target, kernels)
        graph.facts[key] = Ordering((0, 1, sources, targets, count), ends, densities)
    return graph.facts[key]


def variable(position: int) -> Value:
    """The call's number at `position`."""
    return Value("variable", (), Rows.SHARED, 1, position)


def plan_for(
    formula: Callable[[Ends, Sequence[Value | None]], Sequence[Value]],
    inputs: Sequence[tuple[Rows, int, bool] | None],
    densities: tuple[Density, Density],
    is_square: bool,
) -> Plan:
    """Each of `inputs` has its rows, its width and whether it needs a gradient, and gives `formula` a value.

    With `is_square`, the targets are the sources, so one input may be gathered by either end.
    """
    targets = Rows.SOURCES if is_square else Rows.TARGETS
    values = [
        given and placeholder(at, targets if given[0] == Rows.TARGETS else given[0], *given[1:])
        for at, given in enumerate(inputs)
    ]
    source = IndexSlot(0, Rows.EDGES, Rows.SOURCES, densities[0], skips_edges=True)
    target = IndexSlot(1, Rows.EDGES, targets, densities[1], skips_edges=True)
    return Plan(formula(Ends(source, target), values), [value for value in values if value], fresh=True)
