"""The steps of docs/architecture.md are all that a new function or reducer takes."""

import pytest
import torch

from pyg_ext.fusion.expression.functions import DERIVATIVES, REDUCER_DERIVATIVES
from pyg_ext.fusion.expression.values import apply, gather, reduce
from pyg_ext.fusion.plan.evaluation import prepare
from pyg_ext.fusion.plan.index import index_of
from pyg_ext.fusion.plan.operands import Operand, input_of
from pyg_ext.kernels import cpu
from pyg_ext.kernels.cpu.generated.functions import FUNCTIONS
from pyg_ext.kernels.program import REDUCERS, Reducer
from tests.support import assert_agree, random_edges, with_gradients


@pytest.fixture
def graph():
    source, target = random_edges(20, 50)
    x = torch.rand(20, 7, dtype=torch.float64).add(0.5).requires_grad_()
    return x, source, target, gather(input_of(Operand(x)), index_of(source, 20, cpu)), index_of(target, 20, cpu)


def test_a_new_function(monkeypatch, graph):
    monkeypatch.setitem(DERIVATIVES, "frac", lambda grad, y, x: (grad,))
    monkeypatch.setitem(FUNCTIONS, "frac", lambda x: x - x.call("trunc"))
    x, source, target, sent, index = graph
    (found,) = prepare([reduce("sum", apply("frac", sent * 3), index)], x)()
    expected = torch.zeros_like(x).index_add(0, target, (x[source] * 3).frac())
    assert_agree(with_gradients(found, [x]), with_gradients(expected, [x]))


def test_a_new_reducer(monkeypatch, graph):
    monkeypatch.setitem(REDUCERS, "prod", Reducer(1.0, "mul", "prod"))
    monkeypatch.setitem(REDUCER_DERIVATIVES, "prod", lambda grad, y, x, empty: (gather(grad * y, y.index) / x, None))
    x, source, target, sent, index = graph
    (found,) = prepare([reduce("prod", sent, index, empty=1)], x)()
    expected = torch.ones_like(x).scatter_reduce(0, target[:, None].expand(-1, 7), x[source], "prod")
    assert_agree(with_gradients(found, [x]), with_gradients(expected, [x]))
