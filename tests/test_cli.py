import csv
import json
import re
import subprocess
import sys
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
from typer.main import get_command
from typer.testing import CliRunner

from pyg_ext.cli import app
from pyg_ext.cli.tables import print_summary
from pyg_ext.datasets import load
from pyg_ext.nn import GCN
from pyg_ext.training import Recipe, Summary, minmax, recipe_for
from tests.planetoid_files import publisher, write_planetoid

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    with publisher(tmp_path, monkeypatch) as server:
        yield server


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "pyg_ext", "train", "--help"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True)
    assert "cora" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "numba"}


def test_train_downloads_trains_and_saves_what_it_reports():
    result = run("train", "Cora", "--seeds", "2", "--epochs", "150", "--json", "--out", "a/[red]run")
    assert "Downloading" in result.stderr
    assert "seed 0, epoch 1" in result.stderr
    assert "a/[red]run" in result.stderr
    summary, folder = json.loads(result.stdout), Path("a/[red]run")
    assert (summary["dataset"], summary["model"], summary["metric"]) == ("cora", "gcn", "accuracy")
    assert summary["seconds_per_epoch"] > 0
    assert summary == json.loads((folder / "summary.json").read_text())
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((folder / "run.json").read_text())["recipe"]["epochs"] == 150

    data, model = load("cora"), GCN(40, 16, 2, 8).eval()
    for seed, valid, test in zip((0, 1), summary["valid"], summary["test"], strict=True):
        rows = list(csv.DictReader((folder / f"seed-{seed}/metrics.csv").read_text().splitlines()))
        assert [int(row["epoch"]) for row in rows] == list(range(1, 151))
        assert valid == max(float(row["valid"]) for row in rows)
        model.load_state_dict(torch.load(folder / f"seed-{seed}/best.pt", weights_only=True))
        predicted = model(torch.nn.functional.normalize(data.x, p=1), data.edge_index).argmax(1)
        assert (predicted == data.y)[data.test_mask].double().mean().item() == pytest.approx(test)
        assert test > 0.5


def test_the_table_shows_the_mean_beside_the_published_figure(tmp_path, monkeypatch):
    write_planetoid(tmp_path / "root", "PubMed")
    arguments = ("train", "pubmed", "--root", "root", "--model", "gat", "--seeds", "3", "--epochs", "2")
    test = [100 * score for score in json.loads(run(*arguments, "--json").stdout)["test"]]
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = run(*arguments)
    assert re.search(rf"GAT +3 .* {mean(test):.1f} ± {stdev(test):.1f} +79\.0 ", result.stdout)
    assert "seed 2, epoch 2" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "[bold]x"), "Unknown data set '[bold]x': choose from cora"),
        (("train", "cora", "--device", "cuda:99"), "'cuda:99' is not available"),
        (("train", "cora", "--dropout", "1.5"), "dropout must be at least 0 and below 1, got 1.5"),
        (("train", "cora", "--epochs", "0"), "epochs must be"),
        (("train", "cora", "--root", "publisher", "--resume"), "--out"),
        (("demo", "--device", "tpu"), "'tpu' is not available"),
        (("train", "cora", "--root", "publisher", "--out", "publisher"), "publisher is already in use"),
        (("train", "cora", "--root", "publisher", "--out", "publisher/Cora/raw/ind.cora.x/run"), "ind.cora.x"),
        (("minmax", "--out", "publisher"), "publisher is already in use"),
        (("minmax", "--seed", "-1"), "'seed' must be"),
    ],
)
def test_expected_failures_are_one_line(arguments, message):
    result = run(*arguments, status=1)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_an_error_is_not_shown_as_a_percentage(capsys):
    print_summary(Summary("ogbg-molesol", "gcn", "RMSE", [0, 1], [1.0, 1.0], [1.1, 1.3], [5, 6], 0.1, 1.114))
    table = capsys.readouterr().out
    assert re.search(r"1\.200 ± 0\.141 +1\.114", table)
    assert "%" not in table


def test_every_recipe_field_has_a_documented_flag():
    options = {option.name: option for option in get_command(app).commands["train"].params}
    for field in fields(Recipe):
        assert options[field.name].opts == ["--" + field.name.replace("_", "-")]
        assert options[field.name].help.endswith("."), field.name


def test_flags_change_only_their_fields():
    flags = ("--dropout", "0", "--patience", "0", "--no-normalize-features", "--symmetrize", "--epochs", "1")
    run("train", "cora", "--model", "gat", *flags, "--out", "run")
    changes = {"dropout": 0, "patience": None, "normalize_features": False, "symmetrize": True, "epochs": 1}
    assert json.loads(Path("run/run.json").read_text())["recipe"] == asdict(recipe_for("cora", "gat")) | changes


def test_a_recipe_that_cannot_be_trained_leaves_no_run():
    result = run("train", "cora", "--model", "gat", "--heads", "7", "--out", "run", status=1)
    assert "multiple of heads" in result.stderr
    assert not Path("run").exists()


def test_a_failed_download_leaves_no_run(server):
    server.faults["ind.cora.x"] = "absent"
    result = run("train", "cora", "--out", "run", status=1)
    assert re.match(r"Error: .*404.* Put ind\.cora\.x, .* in datasets.Cora.raw$", result.stderr.splitlines()[-1])
    assert not Path("run").exists()


@pytest.mark.parametrize(("option", "value"), [("--seeds", "0"), ("--epochs", "many"), ("--model", "mlp")])
def test_bad_options_are_refused_before_any_download(server, option, value):
    assert "Invalid value" in run("train", "cora", option, value, status=2).stderr
    assert server.requests == []


def test_minmax_repeats_the_published_run_and_saves_a_figure(monkeypatch):
    monkeypatch.setattr(minmax, "run", partial(minmax.run, long_sequences=2))
    result = json.loads(run("minmax", "--json").stdout)
    assert (result["error_min"], result["error_max"]) == pytest.approx((14 / 800, 12 / 800))
    assert list(result["error_by_length"]) == ["100", "1000", "10000"]
    assert Path("runs/minmax-1/attention.png").read_bytes().startswith(b"\x89PNG")


def test_demo_needs_no_data_and_writes_nothing(server, tmp_path, monkeypatch):
    monkeypatch.setattr("pyg_ext.training.demo.NUM_NODES", 200)
    monkeypatch.setattr("pyg_ext.training.demo.NUM_EDGES", 2000)
    table = run("demo").stdout
    for row in ("GCN, PyG", "GCN, pyg_ext", "GAT, PyG", "GAT, pyg_ext"):
        assert re.search(rf"{row} +[\d.,]+ ms +[\d.]+ MB +[\d.]+%", table)
    assert re.search(r"minimum +1\.750% +1\.75%", table)
    assert server.requests == []
    assert {path.name for path in tmp_path.iterdir()} <= {"publisher", "cache"}
