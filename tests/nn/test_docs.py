"""The examples in the docs run, print what they say, and compute what they say."""

import re
from pathlib import Path

import torch
from torch_geometric.nn import GATConv

import pyg_ext
from tests.support import assert_agree, with_gradients


def code_of(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def test_moving_from_pyg(capsys):
    code = code_of("moving-from-pyg.md")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)


def test_your_own_layer():
    page = {}
    with pyg_ext.backend("fused"):
        exec(code_of("your-own-layer.md"), page)
    model, x, edge_index = page["model"], page["x"], page["edge_index"]
    source, target = edge_index

    state = {"lin.weight": model.first.weight, "att_src": model.vectors[:1], "att_dst": model.vectors[1:]}
    stock = GATConv(16, 5, 3, add_self_loops=False, bias=False)
    hidden, (_, weights) = torch.func.functional_call(stock, state, (x, edge_index), {"return_attention_weights": True})
    sent = model.second(torch.nn.functional.elu(hidden))[source] * weights.repeat_interleave(5, dim=1)
    expected = torch.zeros(100, 15).index_add(0, target, sent)
    assert_agree(with_gradients(page["out"], model.parameters()), with_gradients(expected, model.parameters()))

    bond, degree = torch.randn(len(source), 16), torch.ones(100).index_add(0, source, torch.ones(len(source)))
    sent = (x[source] + bond).relu() / (degree[source] * degree[target]).sqrt().unsqueeze(1)
    assert_agree(page["molecule_messages"](x, edge_index, bond), torch.zeros(100, 16).index_add(0, target, sent))
