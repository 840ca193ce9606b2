"""The tools of PyG and torch that work on stock layers give the same numbers on ours."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.loader import DataLoader
from torch_geometric.utils import trim_to_layer

import pyg_ext
from tests.nn.twins import (
    ATTENTION,
    EDGES,
    LAYERS,
    NODES,
    WIDTH,
    assert_same,
    build,
    flattened,
    results,
    sample,
    twins,
)
from tests.support import assert_agree, random_edges

every_layer = pytest.mark.parametrize("name", LAYERS)


def assert_not_fused(layer, reason, *args):
    with pyg_ext.backend("fused"), pytest.raises(RuntimeError, match=reason):
        layer(*args)


def explain(layer, algorithm, x, edge_index, **masks):
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    torch.manual_seed(0)
    explainer = Explainer(layer, algorithm, "model", config, edge_mask_type="object", **masks)
    return explainer(x, edge_index, index=0).edge_mask


@every_layer
def test_gnn_explainer(name):
    (ours, stock), (x, edge_index) = twins(name), sample()
    masks = [
        explain(layer, GNNExplainer(5), x.detach(), edge_index, node_mask_type="object") for layer in (ours, stock)
    ]
    assert masks[0].std() > 0
    assert_agree(*masks, tolerance=1e-3)
    assert_same(ours, stock, x, edge_index)  # and it is fused again


def test_accelerating_a_decomposed_layer_leaves_the_others_explainable():
    (ours, stock), (x, edge_index) = twins("GCNConv"), sample()
    pyg_ext.accelerate(build(pyg, "GCNConv", decomposed_layers=2))
    assert_agree(*(explain(layer, GNNExplainer(5), x.detach(), edge_index) for layer in (ours, stock)), tolerance=1e-3)


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_explainer(name):
    x, edge_index = sample()
    assert_agree(*(explain(layer, AttentionExplainer(), x, edge_index) for layer in twins(name)))


@pytest.mark.parametrize("when", ["forward_pre", "forward"])
@pytest.mark.parametrize(
    ("name", "step"),
    [
        *((name, step) for name in LAYERS for step in ("propagate", "message", "aggregate")),
        *((name, "edge_update") for name in ATTENTION),
        *((name, "message_and_aggregate") for name in LAYERS if name not in ATTENTION),
    ],
)
def test_hooks_see_what_they_see_in_pyg(name, step, when):
    (ours, stock), (x, graph), seen = twins(name), sample(), []
    if step == "message_and_aggregate":
        graph = torch.sparse_coo_tensor(graph, torch.rand(EDGES), (NODES, NODES)).to_sparse_csr()

    def hook(module, inputs, output=None):
        kwargs = inputs[-1]
        seen.append([part.to_dense() for part in flattened([inputs, [kwargs[key] for key in sorted(kwargs)], output])])
        return None if output is None else output * 2

    handles = [getattr(layer, f"register_{step}_{when}_hook")(hook) for layer in (ours, stock)]
    assert_same(ours, stock, x, graph, routes=["auto"])
    assert_agree(*seen)
    assert_not_fused(ours, f"register_{step}_{when}_hook", x, graph)
    for handle in handles:
        handle.remove()
    assert_same(ours, stock, x, graph, routes=["fused"])


def overriding(library, step):
    if step == "message":

        class Differences(library.GATConv):
            def message(self, x_j, x_i, alpha):
                return alpha.unsqueeze(-1) * (x_j - x_i)

        return Differences(WIDTH, 5, 3)

    if step == "edge_update":

        class Gated(library.GATv2Conv):
            def edge_update(self, x_j, x_i):
                return (x_j * x_i * self.att).sum(-1).sigmoid()

        return Gated(WIDTH, 5, 3)

    if step == "aggregate":

        class BoundedMessages(library.GCNConv):
            def aggregate(self, inputs, index, dim_size):
                return super().aggregate(inputs.tanh(), index, None, dim_size)

        return BoundedMessages(WIDTH, 7)

    if step == "update":

        class BoundedMean(library.SAGEConv):
            def update(self, inputs):
                return inputs.tanh()

        return BoundedMean(WIDTH, 7)

    if step == "message_and_aggregate":

        class BoundedProduct(library.GraphConv):
            def message_and_aggregate(self, edge_index, x):
                return (edge_index @ x[0]).tanh()

        return BoundedProduct(WIDTH, 7)

    class BoundedSum(library.LGConv):
        def propagate(self, *args, **kwargs):
            return super().propagate(*args, **kwargs).tanh()

    return BoundedSum()


@pytest.mark.parametrize(
    "step", ["message", "edge_update", "aggregate", "update", "message_and_aggregate", "propagate"]
)
def test_subclass_that_overrides_a_step(step):
    ours, (x, graph) = overriding(pyg_ext.nn, step), sample()
    stock = overriding(pyg, step)
    stock.load_state_dict(ours.state_dict())
    if step == "message_and_aggregate":
        graph = torch.rand(NODES, NODES).to_sparse_csr()
    assert_same(ours, stock, x, graph, routes=["auto"])
    assert_not_fused(ours, f"'{step}' is overridden", x, graph)


class GCNConv(pyg_ext.nn.GCNConv):
    """With its parent's name, which PyG's code generation trips over."""

    def forward(self, x, edge_index):
        return super().forward(x, edge_index) * 2


def test_subclass_that_overrides_only_forward_is_fused_and_can_be_explained():
    (parent, stock), (x, edge_index) = twins("GCNConv"), sample()
    ours = GCNConv(WIDTH, 7)
    ours.load_state_dict(parent.state_dict())
    stock.register_forward_hook(lambda module, args, out: out * 2)
    assert_same(ours, stock, x, edge_index)
    assert_agree(*(explain(layer, GNNExplainer(3), x.detach(), edge_index) for layer in (ours, stock)), tolerance=1e-3)


def test_subclass_with_a_module_called_norm():
    class Normalized(pyg_ext.nn.GCNConv):
        def __init__(self):
            super().__init__(WIDTH, 7)
            self.norm = torch.nn.LayerNorm(7, elementwise_affine=False)

        def forward(self, x, edge_index):
            return self.norm(super().forward(x, edge_index))

    ours, stock = Normalized(), twins("GCNConv")[1]
    ours.load_state_dict(stock.state_dict())
    stock.register_forward_hook(lambda module, args, out: ours.norm(out))
    assert_same(ours, stock, *sample())


@pytest.mark.parametrize("step", ["message", "propagate"])
def test_step_replaced_on_an_instance(step):
    layers = twins("GCNConv")
    for layer in layers:
        method = getattr(layer, step)
        setattr(layer, step, lambda *args, method=method, **kwargs: method(*args, **kwargs).tanh())
    assert_same(*layers, *sample(), routes=["auto"])


def test_each_other_reason_not_to_fuse_is_named():
    x, edge_index = sample()
    assert_not_fused(build(pyg_ext.nn, "SAGEConv", aggr="std"), "StdAggregation", x, edge_index)
    assert_not_fused(build(pyg_ext.nn, "GCNConv", decomposed_layers=2), "decomposed_layers", x, edge_index)
    layer = build(pyg_ext.nn, "GCNConv")
    layer.aggr_module.register_forward_hook(lambda *args: None)
    assert_not_fused(layer, "aggr_module", x, edge_index)
    layer.explain = True
    assert_not_fused(layer, "explainer", x, edge_index)


@every_layer
def test_the_fused_route_keeps_nothing_of_edges_by_width(name):
    layer, x, edge_index = build(pyg_ext.nn, name), sample()[0], random_edges(NODES, 20_000)
    largest = {}
    for route in ("auto", "messages"):
        with pyg_ext.backend(route), torch.profiler.profile(profile_memory=True) as profile:
            layer(x, edge_index).sum().backward()
        largest[route] = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest["auto"] < 20_000 * 5 * 4 <= largest["messages"]


class LowRank(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.down = torch.nn.Parameter(torch.ones(base.in_channels, 1))

    def forward(self, x):
        return self.base(x) + x @ self.down


def adapt(layer, attribute, how):
    lin = getattr(layer, attribute)
    torch.manual_seed(0)
    if how == "hook":
        lin.register_forward_hook(lambda module, args, out: out.tanh())
    elif how == "pruning":
        prune.l1_unstructured(lin, "weight", 0.5)
    elif how == "parametrization":
        parametrizations.weight_norm(lin)
    else:
        setattr(layer, attribute, LowRank(lin))


@pytest.mark.parametrize("how", ["hook", "pruning", "parametrization", "adapter"])
@pytest.mark.parametrize(
    ("name", "attribute", "out"),
    [("GCNConv", "lin", 47), ("GATConv", "lin", None), ("GATConv", "lin_edge", None), ("SAGEConv", "lin_l", 7)],
)
def test_linear_modules_that_do_more(name, attribute, out, how):
    has_features = attribute == "lin_edge"
    layers = twins(name, WIDTH, out, **({"edge_dim": 7} if has_features else {}))
    for layer in layers:
        adapt(layer, attribute, how)
    assert_same(*layers, *sample(), *([torch.randn(EDGES, 7)] if has_features else []))


@every_layer
def test_double_backward(device, name):
    x, edge_index = (part.to(device) for part in sample())
    found = []
    for layer in twins(name):
        (slope,) = torch.autograd.grad(layer.to(device)(x, edge_index).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()]))
    assert_agree(*found, tolerance=2e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@every_layer
def test_func_transforms(name):
    (x, edge_index), tangent, found = sample(), torch.randn(NODES, WIDTH), []
    layers = twins(name, **({"edge_dim": 1} if name in ATTENTION else {}))
    per_edge = [] if name in ("SAGEConv", "GINConv") else [torch.rand(EDGES)]
    for layer in layers:

        def run(x, *per_edge, layer=layer):
            return layer(x, edge_index, *per_edge)

        def loss(parameters, x, layer=layer):
            return torch.func.functional_call(layer, parameters, (x, edge_index)).sin().sum()

        batch = torch.stack([x, tangent]).detach()
        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), batch)
        _, slope = torch.func.jvp(run, (x, *per_edge), (tangent, *per_edge))
        jacobians = torch.func.jacrev(run, tuple(range(1 + len(per_edge))))(x, *per_edge)
        found.append([torch.vmap(run)(batch), slope, *jacobians, *per_sample.values()])
    assert_agree(*found)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@every_layer
def test_trace_does_not_bake_in_the_graph(name):
    (ours, stock), (x, edge_index) = twins(name), sample()
    traced = torch.jit.trace(ours, (x, edge_index), check_trace=False)
    x, edge_index = torch.randn(20, WIDTH), random_edges(20, 30, seed=1)
    assert_agree(traced(x, edge_index), stock(x, edge_index))


@every_layer
@pytest.mark.parametrize("explained", [False, True])
def test_pickling_and_deep_copies(name, explained):
    (ours, stock), (x, edge_index) = twins(name), sample()
    size = len(pickle.dumps(ours))
    ours(x, random_edges(NODES, 5000))
    assert len(pickle.dumps(ours)) == size  # the graph stays behind
    if explained:
        ours.explain = True
        ours.explain = None
    file = io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    for clone in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        assert type(clone) is type(ours)
        assert_same(clone, stock, x, edge_index)


@every_layer
def test_it_is_a_stock_layer(name):
    ours, stock = twins(name)
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    stock.load_state_dict(ours.state_dict())


@every_layer
def test_data_loader_batches(name):
    molecules = [Data(torch.randn(size, WIDTH), random_edges(size, 2 * size, seed=size)) for size in range(1, 9)]
    layers = twins(name)
    for batch in DataLoader(molecules, batch_size=3):
        assert_same(*layers, batch.x.requires_grad_(), batch.edge_index, routes=["fused"])


@every_layer
def test_trim_to_layer(name):
    (ours, stock), x = twins(name), sample()[0]
    edge_index = torch.tensor([[2, 3, 4, 5, 6, 7, 8, 9, 10, 11], [0, 0, 1, 1, 2, 3, 3, 4, 5, 5]])
    for layer in range(2):  # the trimmed graph is a view of the same memory
        x, edge_index, _ = trim_to_layer(layer, [2, 4, 6], [4, 6], x, edge_index)
        assert_agree(results(ours, x, edge_index), results(stock, x, edge_index))
