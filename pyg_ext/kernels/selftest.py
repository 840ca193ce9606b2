"""Compares a back end with the reference, forward and backward, on a small graph with a hub at each end.

This is what admits a GPU, or a version of Triton, that the test suite has never run on.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pyg_ext.graph import Csr, EdgeList, Graph
from pyg_ext.kernels import eager, reference
from pyg_ext.kernels.interface import Dropout, Kernels, Score
from pyg_ext.kernels.program import Axes, Operands, Output, Place, Program, Step

_NODES, _EDGES, _HEADS, _CHANNELS = 40, 700, 2, 8
_HUB_EDGES = 300  # more than a GPU takes in one piece
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# A gated message with dropout. It is summed within each head, over all edges, and by row, beside its maximum there.
_STEPS = (
    Step("load", Axes.BOTH, source=0, place=0),
    Step("load", Axes.BOTH, source=0, place=Place.ROW),
    Step("tanh", Axes.BOTH, (1,)),
    Step("mul", Axes.BOTH, (0, 2)),
    Step("noise", Axes.BOTH, source=1),
    Step("number", Axes.BOTH),
    Step("lt", Axes.BOTH, (4, 5)),
    Step("mul", Axes.BOTH, (3, 6)),
    Step("fold", Axes.HEADS, (7,)),
    Step("constant", Axes.BOTH, constant=-1.0),
)
_OUTPUTS = (
    Output(8, Place.EDGE),
    Output(7, Place.SHARED, "sum"),
    Output(7, Place.ROW, "sum"),
    Output(7, Place.ROW, "max", 9),
)


class Mismatch(Exception):
    """A kernel ran, and gave other numbers than the reference."""


class SelfTest:
    """Each check raises `Mismatch`, or whatever keeps a kernel from compiling or running."""

    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self.kernels, self.device, self.dtype = kernels, device, dtype
        self.generator = torch.Generator().manual_seed(0)
        self.dropout = Dropout(0.3, torch.tensor([2**31 - 1, 12345]))
        self.dropout_there = self.dropout._replace(seed=self.dropout.seed.to(device))

    def check_dropout(self) -> None:
        """The quickest check, which shows whether kernels can be built and launched at all."""
        x = self._random(5000)
        found = self.kernels.dropout(x, self.dropout_there)
        self._compare("dropout", lambda x: reference.dropout(x, self.dropout), [x], found)

    def check_graph_kernels(self) -> None:
        index = self._edge_index()
        ids, there = torch.arange(_EDGES), index.to(self.device)
        graph = self.kernels.build_graph(there[0], there[1], _NODES, _NODES, None)
        edges = EdgeList(index[0], index[1], ids, _NODES, _EDGES)
        segments = Graph(self.kernels.group(there[1], _NODES), None, _EDGES)
        self._check_fingerprint(there)
        self._check_sum(graph, edges)
        self._check_node_scores()
        self._check_softmax(segments, edges)
        self._check_attention("GAT", graph, edges)
        self._check_attention("GATv2", graph, edges)
        self._check_attention("dot-product", segments, edges._replace(source=ids))

    def check_programs(self) -> None:
        """Generated kernels, on both schedules: by rows, and in the order of the edges. And the segment products,
        which have not run on a card either."""
        source, target = self._edge_index().to(self.device, torch.int32)
        rows, x = self.kernels.group(target, _NODES), self._random(_NODES, _HEADS * _CHANNELS)
        assert rows.edge is not None
        lengths = _EDGES, 1, _NODES, _NODES
        operands = Operands([x, self.dropout_there.seed], [2.0**23], rows, [source[rows.edge]], _EDGES, lengths)
        self._check_program(Program(_STEPS, _OUTPUTS, _HEADS, _CHANNELS), operands)
        steps = tuple(step._replace(place=1) if step.place == Place.ROW else step for step in _STEPS)
        operands = operands._replace(rows=None, columns=[source, target], lengths=lengths[:2])
        self._check_program(Program(steps, _OUTPUTS[:2], _HEADS, _CHANNELS), operands)
        self._check_segment_matmul(rows, target.cpu().long())

    def _check_segment_matmul(self, rows: Csr, segment: Tensor) -> None:
        x, weight, grad = (self._random(*shape) for shape in ((_EDGES, 20), (_NODES, 20, 24), (_EDGES, 24)))
        out = self.kernels.segment_matmul(rows, x, weight)
        grads = self.kernels.segment_matmul(rows, grad, weight.mT), self.kernels.outer_sums(rows, x, grad)
        self._compare("segment_matmul", lambda x, w: (x[:, None] @ w[segment])[:, 0], [x, weight], out, grad, grads)

    def _check_program(self, program: Program, operands: Operands) -> None:
        x = operands.tensors[0]
        found = self.kernels.run_program(program, operands, x.new_empty(0))
        exact = eager.run_program(program, operands, x.new_empty(0, dtype=torch.float64))
        for out, wanted in zip(found, exact, strict=True):
            self._compare("a generated kernel", wanted.cpu, [], out)

    def _edge_index(self) -> Tensor:
        index = torch.randint(_NODES - 1, (2, _EDGES), generator=self.generator)  # the last node has no edge
        index[0, :_HUB_EDGES], index[1, -_HUB_EDGES:] = 1, 2
        return index

    def _check_fingerprint(self, index: Tensor) -> None:
        known, unchanged = self.kernels.fingerprint(index), self.kernels.unchanged
        if not (unchanged(index, known) and unchanged(index.clone(), known)) or unchanged(index.flip(1), known):
            raise Mismatch("the checksum of an index is wrong")

    def _check_sum(self, graph: Graph, edges: EdgeList) -> None:
        x, weight, grad = self._random(_NODES, _CHANNELS), self._random(_EDGES), self._random(_NODES, _CHANNELS)
        assert graph.by_source is not None
        out = self.kernels.aggregate(graph.by_target, x, weight)
        grad_x = self.kernels.aggregate(graph.by_source, grad, weight)
        grads = grad_x, self.kernels.edge_gradients(graph, grad, x, weight)[1]
        self._compare("a sum", lambda *parts: reference.aggregate(edges, *parts), [x, weight], out, grad, grads)

    def _check_node_scores(self) -> None:
        x, vector = self._random(_NODES, _HEADS, _CHANNELS), self._random(_HEADS, _CHANNELS)
        (out,) = self.kernels.node_scores(x, (vector,))
        grad = self._random(_NODES, _HEADS).to(out.dtype)
        grads = self.kernels.node_scores_backward(x, (vector,), (grad,), None)
        self._compare("node scores", lambda x, a: reference.node_scores(x, (a,))[0], [x, vector], out, grad, grads)

    def _check_softmax(self, segments: Graph, edges: EdgeList) -> None:
        src, grad = self._random(_EDGES, _HEADS), self._random(_EDGES, _HEADS)
        out, stats = self.kernels.segment_softmax(segments.by_target, src, False)
        grads = [self.kernels.segment_softmax_backward(segments.by_target, src, stats, grad, False)]
        self._compare("softmax", partial(reference.segment_softmax, edges, log=False), [src], out, grad, grads)

    def _check_attention(self, form: str, graph: Graph, edges: EdgeList) -> None:
        full, per_head, shared = (_NODES, _HEADS, _CHANNELS), (_NODES, _HEADS), (_EDGES, _CHANNELS)
        shapes = {
            "GAT": {"value": full, "source": per_head, "target": per_head},
            "GATv2": {"value": full, "target": full, "vector": (_HEADS, _CHANNELS)},
            "dot-product": {"value": shared, "source": shared, "target": full},
        }[form]
        inputs, grad = [self._random(*shape) for shape in shapes.values()], self._random(*full)
        here, there = (None, None) if form == "dot-product" else (self.dropout, self.dropout_there)

        def score_of(parts: Sequence[Tensor]) -> Score:
            named = dict(zip(shapes, parts, strict=True))
            return Score(0.2, named.get("source"), named["target"], None, named.get("vector"))

        def expected(*parts: Tensor) -> Tensor:
            return reference.attention(edges, score_of(parts), parts[0], None, here)[0]

        call = graph, score_of(inputs), inputs[0]
        out, unbiased, stats, _ = self.kernels.attention(*call, None, there, for_backward=True, with_weights=False)
        assert unbiased is not None
        found = self.kernels.attention_backward(*call, there, unbiased, stats, grad, None, None, with_edge=False)
        self._compare(f"{form} attention", expected, inputs, out, grad, [getattr(found, name) for name in shapes])

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).to(self.device, self.dtype)

    def _compare(
        self,
        name: str,
        formula: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        out: Tensor,
        grad: Tensor | None = None,
        grads: Sequence[Tensor] = (),
    ) -> None:
        """`grads` are the gradients of `inputs` for the output's `grad`. The formula runs on the CPU, in float64."""
        exact = [x.cpu().double().detach().requires_grad_() for x in inputs]
        expected = [formula(*exact)]
        if grad is not None:
            expected += torch.autograd.grad(expected[0], exact, grad.cpu().double())
        for found, wanted in zip([out, *grads], expected, strict=True):
            error = ((found.cpu() - wanted).abs().max() / wanted.abs().max()).item()
            if not error <= _TOLERANCES[self.dtype]:  # NaN fails too
                raise Mismatch(f"{name} differs from plain torch by {error:.2g} of its largest value")
