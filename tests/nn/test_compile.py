"""`torch.compile` keeps the kernels; `torch.export` gives a program without them."""

import pytest
import torch

import pyg_ext
from tests.nn.twins import LAYERS, WIDTH, results, twins
from tests.support import assert_agree, random_edges

CASES = [
    *(pytest.param(name, {}, None, id=name) for name in LAYERS),
    pytest.param("GCNConv", {"improved": True}, (), id="GCNConv-weights"),
    pytest.param("GATConv", {"edge_dim": 7, "concat": False, "residual": True}, (7,), id="GATConv-features"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def _dynamic_shapes():
    """Messages drop the loops with `nonzero`, which torch 2.9 compiles only with this, for PyG too."""
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


def inputs(nodes, edges, per_edge, device="cpu"):
    values = [] if per_edge is None else [torch.rand(edges, *per_edge, device=device, requires_grad=True)]
    edge_index = random_edges(nodes, edges).to(device)
    if per_edge == () and edge_index.is_cuda:  # where PyG takes any one of a node's loops
        values[0].detach()[edge_index[0] == edge_index[1]] = 0.7
    return torch.randn(nodes, WIDTH, device=device, requires_grad=True), edge_index, *values


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "options", "per_edge"), CASES)
def test_one_fused_program_serves_every_graph(device, compiler, name, options, per_edge):
    ours, stock = (layer.to(device) for layer in twins(name, **options))
    compiled = torch.compile(ours, backend=compiler, fullgraph=True, dynamic=True)
    for nodes, edges, stance in [(12, 60, "default"), (30, 45, "fail_on_recompile"), (21, 200, "fail_on_recompile")]:
        args = inputs(nodes, edges, per_edge, device)
        with pyg_ext.backend("fused"), torch.compiler.set_stance(stance), torch.profiler.profile() as profile:
            actual = results(compiled, *args)
        assert_agree(actual, results(stock, *args))
        assert {"pyg_ext::forward", "pyg_ext::backward"} <= {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch reads it at a graph break
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs_compile_with_graph_breaks(layout):
    (ours, stock), (x, edge_index) = twins("GCNConv"), inputs(12, 60, None)
    adj = torch.sparse_coo_tensor(edge_index, torch.rand(60), (12, 12)).to_sparse_csr()
    actual = torch.compile(ours, backend="eager")(x.detach().to_sparse(layout=layout), adj.to_sparse(layout=layout))
    assert_agree(actual, stock(x, adj))


@pytest.mark.usefixtures("_dynamic_shapes")
def test_compiled_dropout_and_returned_attention():
    ours, stock = twins("GATConv")
    ours.dropout = ours.value_dropout = 0.5
    compiled, args = torch.compile(ours, backend="aot_eager", fullgraph=True), inputs(12, 600, None)
    _, (edge_index, weights) = compiled(*args, return_attention_weights=True)
    _, (expected_index, expected) = stock(*args, return_attention_weights=True)
    assert torch.equal(edge_index, expected_index)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_agree(weights, 2 * expected * (weights != 0))


@pytest.mark.parametrize(("name", "options"), [("SAGEConv", {"aggr": "std"}), ("GATConv", {"aggr": "max"})])
@pytest.mark.usefixtures("_dynamic_shapes")
def test_compiled_message_passing(name, options):
    (ours, stock), args = twins(name, **options), inputs(12, 60, None)
    assert_agree(results(torch.compile(ours, backend="eager", fullgraph=True), *args), results(stock, *args))


@pytest.mark.parametrize(("name", "options", "per_edge"), CASES)
def test_export(name, options, per_edge):
    (ours, stock), example = twins(name, **options), inputs(12, 60, per_edge)
    nodes, edges = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = ({0: nodes}, {1: edges}, {0: edges})[: len(example)]
    program = torch.export.export(ours, example, dynamic_shapes=shapes)
    assert not any("pyg_ext" in str(node.target) for node in program.graph.nodes)
    args = inputs(30, 45, per_edge)
    assert_agree(program.module()(*args), stock(*args))
