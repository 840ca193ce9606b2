import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.utils import to_undirected

from pyg_ext import backend
from pyg_ext.nn import GCN, LinkPredictor, MoleculeGAT, MoleculeGCN
from tests.support import assert_agree, random_edges, with_gradients

ATOMS, BONDS, NUM_ATOMS = (5, 3), (4, 2), 30
EDGES = to_undirected(random_edges(NUM_ATOMS, 50))
EDGES = EDGES[:, EDGES[0] != EDGES[1]]
BATCH = torch.arange(NUM_ATOMS) // 10


def categories(rows, counts):
    return torch.stack([torch.randint(count, (rows,)) for count in counts], dim=1)


def embed(table, columns, counts):
    return sum(part[column] for part, column in zip(table[: sum(counts)].split(counts), columns.t(), strict=True))


def dense_gcn_layer(conv, x, edge_attr, mask=1.0):
    """The paper's layer, with the atom's own term apart."""
    h, (source, target) = conv.lin(x), EDGES
    degree = 1 + F.one_hot(target, NUM_ATOMS).sum(0).unsqueeze(1)
    messages = (h[source] + embed(conv.bond_embeddings, edge_attr, BONDS)).relu()
    messages = mask * messages / (degree[source] * degree[target]).sqrt()
    return F.one_hot(target, NUM_ATOMS).t().float() @ messages + (h + conv.bond_embeddings[-1]).relu() / degree


def stock_gat_layer(conv, x, edge_attr):
    stock = torch_geometric.nn.GATConv(15, 5, 3, edge_dim=sum(BONDS), fill_value=0.0)
    bonds = torch.cat([F.one_hot(column, count) for column, count in zip(edge_attr.t(), BONDS, strict=True)], dim=1)
    return torch.func.functional_call(stock, dict(conv.named_parameters()), (x, EDGES, bonds.float()))


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_agrees_with_the_formulas(name):
    model = MoleculeGCN(ATOMS, BONDS, 16, 2, 3) if name == "gcn" else MoleculeGAT(ATOMS, BONDS, 15, 2, 3, heads=3)
    layer = dense_gcn_layer if name == "gcn" else stock_gat_layer
    x, edge_attr = categories(NUM_ATOMS, ATOMS), categories(EDGES.size(1), BONDS)
    with backend("fused"):
        actual = with_gradients(model(x, EDGES, edge_attr, BATCH), model.parameters())
    h = embed(model.atom_embeddings, x, ATOMS)
    h = model.norms[0](layer(model.convs[0], h, edge_attr)).relu()
    h = model.norms[1](layer(model.convs[1], h, edge_attr))
    assert_agree(actual, with_gradients(model.head(h.view(3, 10, -1).mean(dim=1)), model.parameters()))


def test_an_edge_mask_scales_the_messages_of_bonds_alone():
    model, mask = MoleculeGCN(ATOMS, BONDS, 16, 1, 3).eval(), torch.rand(EDGES.size(1), requires_grad=True)
    x, edge_attr = categories(NUM_ATOMS, ATOMS), categories(EDGES.size(1), BONDS)
    set_masks(model, mask, EDGES, apply_sigmoid=False)
    h = dense_gcn_layer(model.convs[0], embed(model.atom_embeddings, x, ATOMS), edge_attr, mask.unsqueeze(1))
    expected = model.head(model.norms[0](h).view(3, 10, -1).mean(dim=1))
    assert_agree(with_gradients(model(x, EDGES, edge_attr, BATCH), [mask]), with_gradients(expected, [mask]))


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("kind", [MoleculeGCN, MoleculeGAT])
def test_gnn_explainer_weighs_the_bonds_and_leaves_the_model_as_it_was(kind, loop):
    edges = torch.cat([torch.zeros(2, int(loop), dtype=torch.long), EDGES], dim=1)
    model, x = kind(ATOMS, BONDS, 16, 2, 1).eval(), categories(NUM_ATOMS, ATOMS)
    options = {"edge_attr": categories(edges.size(1), BONDS), "batch": BATCH}
    before, task = model(x, edges, **options), {"mode": "regression", "task_level": "graph", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=3), "model", task, edge_mask_type="object")
    mask = explainer(x, edges, **options).edge_mask
    assert mask.shape == (edges.size(1),)
    assert mask[loop:].min() > 0  # An edge without a gradient gets 0.
    with backend("fused"):
        assert torch.equal(model(x, edges, **options), before)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[5, 0]], "outside its column's categories"),
        ([[0, -1]], "outside its column's categories"),
        ([[0.0, 0.0]], "must hold integers"),
        ([[0]], r"of shape \[rows, 2\]"),
    ],
)
def test_atoms_must_be_categories(x, message):
    none = torch.zeros(2, 0, dtype=torch.long)
    with pytest.raises(ValueError, match=f"'x' .*{message}"):
        MoleculeGCN(ATOMS, BONDS, 16, 1, 1).eval()(torch.tensor(x), none, none.t())


def test_the_link_predictor_agrees_with_stock_layers():
    model, stock = LinkPredictor(NUM_ATOMS, 16, GCN(16, 16, 2, 16)), torch_geometric.nn.GCN(16, 16, 2, 16)
    pairs = torch.randint(NUM_ATOMS, (2, 40))
    with backend("fused"):
        actual = with_gradients(model(EDGES, pairs), model.parameters())
    nodes = torch.func.functional_call(stock, dict(model.network.named_parameters()), (model.embedding.weight, EDGES))
    expected = model.mlp[1](model.mlp[0](nodes[pairs].prod(dim=0)).relu()).squeeze(1)
    assert_agree(actual, with_gradients(expected, model.parameters()))
