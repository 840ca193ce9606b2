"""The layers for typed graphs that `accelerate` swaps in, against PyG's."""

import copy
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch_geometric
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import pyg_ext
from pyg_ext.kernels import cpu
from pyg_ext.nn.typed import hgt_conv, rgcn_conv
from tests.nn.twins import EDGES, NODES, ROUTES, WIDTH, assert_same, randomized, results, sample
from tests.support import assert_agree, graphs, largest_allocation, random_edges, with_gradients

RELATIONS = 5
KINDS = pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv], ids=lambda kind: kind.__name__)
EITHER_WAY = pytest.mark.usefixtures("_either_way")
SHARINGS = [{}, {"num_bases": WIDTH}, {"num_blocks": 2}]


@pytest.fixture(autouse=True)
def _without_pyg_lib(monkeypatch):
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", False)


@pytest.fixture(params=["some pairs", "all pairs"])
def _either_way(request):
    """A small graph would always take all pairs."""
    with some_pairs() if request.param == "some pairs" else nullcontext():
        yield


def some_pairs():
    return mock.patch.multiple(rgcn_conv, _FEW_RELATIONS=0, _FEW_VALUES=-1)


def twins(stock):
    return pyg_ext.accelerate(copy.deepcopy(randomized(stock))), stock


def types(count=EDGES):
    """The last relation has no edge."""
    return torch.randint(RELATIONS - 1, (count,))


@KINDS
@pytest.mark.parametrize("sharing", SHARINGS, ids=str)
@settings(max_examples=10)
@given(graph=graphs(bipartite=True), aggr=st.sampled_from(["sum", "mean"]), extras=st.booleans())
@EITHER_WAY
def test_rgcn(device, kind, sharing, graph, aggr, extras):
    edge_index, sources, targets = graph
    width = WIDTH * sharing.get("num_blocks", 1)
    stock = kind((width, 7), width, RELATIONS, aggr=aggr, root_weight=extras, bias=extras, **sharing).to(device)
    x = tuple(torch.randn(shape, device=device, requires_grad=True) for shape in [(sources, width), (targets, 7)])
    assert_same(*twins(stock), x, edge_index.to(device), types(edge_index.size(1)).to(device))


@KINDS
@pytest.mark.parametrize("sharing", SHARINGS[:2], ids=str)
@pytest.mark.parametrize("ids", [None, torch.arange(NODES).flip(0) // 2], ids=["None", "ids"])
@EITHER_WAY
def test_nodes_without_features(device, kind, sharing, ids):
    inputs = ids if ids is None else ids.to(device), random_edges(NODES, EDGES).to(device), types().to(device)
    assert_same(*twins(kind(NODES, WIDTH, RELATIONS, **sharing).to(device)), *inputs)


@pytest.mark.parametrize(
    "aggr",
    [
        *("max", "mul", "median", "lstm"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("min", "var", "std", "softmax", "powermean")),
        pytest.param("variance_preserving", marks=pytest.mark.slow),
    ],
)
@EITHER_WAY
def test_other_aggregations(aggr):
    options = {"lstm": {"in_channels": WIDTH, "out_channels": WIDTH}, "softmax": {"learn": True}, "powermean": {"p": 2}}
    routes = ["auto", "reference", "messages"] + ["fused"] * (aggr not in ("mul", "median", "lstm"))
    x, edge_index = sample()
    edge_index = edge_index[:, edge_index[1].argsort()]
    for features, width, sharing in [(x, WIDTH, {"num_blocks": 1}), (None, NODES, {})]:
        stock = pyg.RGCNConv(width, WIDTH, RELATIONS, aggr=aggr, aggr_kwargs=options.get(aggr), **sharing)
        assert_same(*twins(stock), features, edge_index, torch.arange(EDGES) % RELATIONS, routes=routes)


@EITHER_WAY
def test_a_product_over_no_edges_is_one():
    layers = twins(pyg.RGCNConv(WIDTH, WIDTH, RELATIONS, aggr="mul"))
    assert_same(*layers, sample()[0], random_edges(NODES, 0), types(0), routes=["auto"])


@KINDS
@EITHER_WAY
def test_forms_of_the_graph(kind):
    (x, edge_index), edge_type = sample(), types()
    layers = twins(kind(WIDTH, WIDTH, RELATIONS))
    assert_same(*layers, x, EdgeIndex(edge_index, sparse_size=(NODES, NODES)).sort_by("col")[0], edge_type)
    assert_agree(layers[0](x, edge_index.int(), edge_type.to(torch.uint8)), layers[1](x, edge_index, edge_type))
    assert_same(*twins(kind(WIDTH, WIDTH, RELATIONS, is_sorted=True)), x, edge_index, edge_type.sort()[0])
    assert_same(*twins(kind(WIDTH, WIDTH, RELATIONS, flow="target_to_source")), x, edge_index, edge_type)


@KINDS
def test_a_sparse_tensor(kind):
    (x, (source, target)), sparse = sample(), pytest.importorskip("torch_sparse").SparseTensor
    matrix = sparse(row=target, col=source, value=types(), sparse_sizes=(NODES, NODES))
    assert_same(*twins(kind(WIDTH, WIDTH, RELATIONS)), x, matrix)


@KINDS
@pytest.mark.parametrize("options", [{"bias": False}, {"num_bases": WIDTH}], ids=str)
@EITHER_WAY
def test_half_precision_and_autocast(kind, options):
    (x, edge_index), layers = sample(), twins(kind(WIDTH, WIDTH, RELATIONS, **options))
    with torch.autocast("cpu", cache_enabled=False):
        assert_same(*layers, x, edge_index, types(), tolerance=4e-2)
    assert_same(*[layer.bfloat16() for layer in layers], x.bfloat16(), edge_index, types(), tolerance=4e-2)


@EITHER_WAY
def test_an_output_may_be_edited_and_is_contiguous():
    (x, edge_index), edge_type = sample(), types()
    layers = twins(pyg.RGCNConv(WIDTH, WIDTH, RELATIONS, num_blocks=1, root_weight=False, bias=False))
    found, expected = (layer(x, edge_index, edge_type) for layer in layers)
    assert found.is_contiguous()
    assert_agree(with_gradients(found.relu_(), [x]), with_gradients(expected.relu_(), [x]))


@EITHER_WAY
@KINDS
def test_edits_of_either_index_are_seen(kind):
    (x, edge_index), edge_type, layers = sample(), types(), twins(kind(WIDTH, WIDTH, RELATIONS))
    with torch.inference_mode(), pyg_ext.backend("fused"):
        layers[0](x, edge_index, edge_type)
    for edited in (None, edge_type, edge_index):
        if edited is not None:
            edited.numpy()[..., :20] = 1
        assert_same(*layers, x, edge_index, edge_type)


@KINDS
@EITHER_WAY
def test_tools(kind):
    (x, edge_index), edge_type, (ours, stock) = sample(), types(), twins(kind(WIDTH, WIDTH, RELATIONS))
    assert_same(pickle.loads(pickle.dumps(ours)), stock, x, edge_index, edge_type)

    def derivatives(layer):
        (first,) = torch.autograd.grad(layer(x, edge_index, edge_type).sin().sum(), x, create_graph=True)
        mapped = torch.vmap(lambda x: layer(x, edge_index, edge_type))(torch.stack([x, -x]))
        return [mapped, *with_gradients(first, [x, *layer.parameters()])]

    assert_agree(derivatives(ours), derivatives(stock))
    seen = []
    for layer in (ours, stock):
        layer.register_message_forward_hook(lambda layer, inputs, out: seen.append(out))
        layer(x, edge_index, edge_type)
    assert_agree(seen[: len(seen) // 2], seen[len(seen) // 2 :])


@pytest.mark.slow
def test_fast_rgcn_compiles_whole():
    (x, edge_index), (ours, stock) = sample(), twins(pyg.FastRGCNConv(WIDTH, WIDTH, RELATIONS))
    inputs = x, edge_index, types()
    assert_agree(torch.compile(ours, backend="eager", fullgraph=True)(*inputs), stock(*inputs))


@KINDS
@pytest.mark.parametrize("has_features", [True, False])
def test_cost_follows_the_edges(kind, has_features):
    nodes, edges, relations = 1000, 20_000, 300
    layer = pyg_ext.accelerate(kind(WIDTH if has_features else nodes, WIDTH, relations, num_bases=WIDTH))
    inputs = torch.randn(nodes, WIDTH) if has_features else None, random_edges(nodes, edges)
    edge_type = torch.randint(relations, (edges,))
    with mock.patch.object(cpu, "segment_matmul", wraps=cpu.segment_matmul) as product:
        assert largest_allocation(lambda: results(layer, *inputs, edge_type)) <= edges * WIDTH * 4
    assert 0 < sum(len(call.args[1]) for call in product.call_args_list) <= 2 * edges
    assert str(pyg_ext.report(layer)) == f"(the model) ({kind.__name__}): fused by its own kernels"


@KINDS
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_type": torch.full((EDGES,), RELATIONS)}, "'edge_type' holds 5, but there are 5 relations"),
        ({"edge_type": torch.full((EDGES,), -1)}, "'edge_type' holds -1"),
        ({"edge_type": torch.zeros(3, dtype=torch.long)}, r"'edge_type' must have shape \[60\]"),
        ({"edge_type": None}, "'edge_type' must be a tensor"),
        ({"edge_index": torch.full((2, EDGES), NODES)}, "'edge_index' holds 12, but there are 12 nodes"),
        ({"x": torch.ones(NODES, 3)}, "'x' has 3 features, but the layer takes 16"),
        ({"x": torch.ones(NODES, WIDTH).long()}, "'x' must be features"),
        ({"x": torch.full((NODES,), WIDTH)}, "'x' holds 16, but there are 16 nodes"),
    ],
)
def test_bad_input(kind, route, change, message):
    arguments = {"x": sample()[0], "edge_index": sample()[1], "edge_type": types()} | change
    with pyg_ext.backend(route), pytest.raises((ValueError, IndexError, TypeError), match=message):
        pyg_ext.accelerate(kind(WIDTH, WIDTH, RELATIONS))(**arguments)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_hetero_linear(device, bias, is_sorted):
    layers = twins(pyg.HeteroLinear(WIDTH, WIDTH, RELATIONS, is_sorted, bias=bias).to(device))
    x = torch.randn(EDGES, WIDTH, device=device, requires_grad=True)
    assert_same(*layers, x, types().sort()[0].to(device))
    if device.type == "cpu" or not is_sorted:
        assert_same(*layers, x, types().to(device))
    with pytest.raises(IndexError, match="'type_vec' holds 5, but there are 5 types"):
        layers[0](x, torch.full((EDGES,), RELATIONS))


def test_typed_linear_layers_run_on_the_kernels_from_a_lazy_start_and_script_as_stock():
    layer, x, type_vec = pyg_ext.accelerate(pyg.HeteroLinear(-1, WIDTH, RELATIONS)), torch.randn(EDGES, WIDTH), types()
    with mock.patch.object(cpu, "segment_matmul", wraps=cpu.segment_matmul) as product, pyg_ext.backend("fused"):
        out = layer(x, type_vec)
    assert product.called
    assert_agree(out, (x[:, None] @ layer.weight[type_vec])[:, 0] + layer.bias[type_vec])
    assert_agree(torch.jit.script(layer)(x, type_vec), out)

    by_key = pyg_ext.accelerate(pyg.HeteroDictLinear(-1, 7, ["a", "b", "c"]))
    for _ in range(2):
        out = by_key({"b": x[:, :5], "a": x})
    assert list(out) == ["a", "b"]
    assert_agree(out["a"], x @ by_key.lins["a"].weight.T + by_key.lins["a"].bias)


NODE_TYPES = {"user": (12, 32), "item": (9, 7), "shop": (4, 32)}
EDGE_TYPES = [("user", "buys", "item"), ("shop", "has", "item"), ("item", "suits", "user"), ("user", "knows", "user")]


def hgt_twins():
    stock = pyg.HGTConv({kind: size[1] for kind, size in NODE_TYPES.items()}, 32, (list(NODE_TYPES), EDGE_TYPES), 2)
    for prior in stock.p_rel.values():
        torch.nn.init.normal_(prior)
    return twins(stock)


def typed_graph(kinds, length=30, device="cpu"):
    x = {kind: torch.randn(size, device=device, requires_grad=True) for kind, size in NODE_TYPES.items()}
    return x, {kind: random_edges(len(x[kind[0]]), length, len(x[kind[2]]), len(kind[1])).to(device) for kind in kinds}


def check_hgt(ours, stock, x, edges, routes=ROUTES):
    def step(layer):
        out = layer(x, edges)
        # Nothing reads the items, so some parameters get no gradient at all.
        grads = torch.autograd.grad(out["user"].sin().sum(), [*x.values(), *layer.parameters()], allow_unused=True)
        return [list(out), [grad is None for grad in grads]], [*out.values(), *(g for g in grads if g is not None)]

    expected = step(stock)
    for route in routes:
        with pyg_ext.backend(route):
            found = step(ours)
        assert found[0] == expected[0]
        assert_agree(found[1], expected[1])


@pytest.mark.parametrize("kinds", [EDGE_TYPES, EDGE_TYPES[1:3]], ids=["all", "some"])
def test_hgt(device, kinds):
    (x, edges), layers = typed_graph(kinds, device=device), [layer.to(device) for layer in hgt_twins()]
    check_hgt(*layers, x, edges)
    edges[kinds[1]].data[0, :9] = 1
    check_hgt(*layers, x, edges | {kinds[0]: edges[kinds[0]][:, :0]})
    check_hgt(*layers, x, edges)


def test_hgt_without_edges_in_another_order_and_with_hooks():
    (ours, stock), routes = hgt_twins(), ["auto", "reference"]
    with mock.patch.object(hgt_conv, "_FEW_MATRICES", 0):
        check_hgt(ours, stock, *typed_graph(EDGE_TYPES, 0), routes)
    check_hgt(ours, stock, *typed_graph(EDGE_TYPES[::-1]), routes)
    for layer in (ours, stock):
        layer.k_rel.register_forward_hook(lambda module, inputs, out: out.cumsum(0))
    check_hgt(ours, stock, *typed_graph(EDGE_TYPES), routes)


@pytest.mark.parametrize("route", ROUTES)
def test_hgt_names_the_edge_type_with_a_bad_index(route):
    x, edges = typed_graph(EDGE_TYPES)
    edges[EDGE_TYPES[1]][0, 0] = 4
    with (
        pyg_ext.backend(route),
        pytest.raises(IndexError, match=r"'shop', 'has', 'item'\)\]' holds 4, but there are 4 'shop' nodes"),
    ):
        hgt_twins()[0](x, edges)


def test_the_cost_of_hgt_follows_the_edges():
    nodes, kinds = 2000, [("node", f"r{number}", "node") for number in range(50)]
    layer = pyg_ext.accelerate(pyg.HGTConv(32, 32, (["node"], kinds), 2))
    x, edges = {"node": torch.randn(nodes, 32)}, {kind: random_edges(nodes, 40) for kind in kinds}
    assert largest_allocation(lambda: layer(x, edges)["node"].sum().backward()) <= 4 * x["node"].nbytes
