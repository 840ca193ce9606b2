"""Run folders of format version 1 must open for ever. Never write an archive of them anew: add another beside it.

Commit 8704091 made `runs_v1.tar.xz` with the first five commands below, on generated data, and 4428e34 made
`runs_v1_preprocessed.tar.xz` with the others. Each `-stopped` run was interrupted in epoch 4.
`expected/` has the metrics of unbroken runs, and the predictions. Only `curves.png` was left out, for its size.
"""

import csv
import json
from pathlib import Path

import pytest

from tests.commands import run, unpack_old_runs
from tests.ogb_files import write_ogb

OWN = "--edges edges.csv --nodes nodes.csv --label kind --hidden-channels 1"
SAMPLED = "--model gat --hidden-channels 7 --heads 1 --batch-norm --fanout 3,3 --batch-size 32"
GAT = f"{OWN} --model gat --heads 1 --hidden-channels 7 --directed --symmetrize --normalize-features"
SMOOTHED = "--hidden-channels 7 --smoothing-hops 2 --normalize-features --node-dropout 0.2"
RUNS = {
    "own-graph": f"{OWN} --seeds 2",
    "own-graph-stopped": OWN,
    "sampled-stopped": f"synthetic --num-nodes 100 --num-features 7 --num-classes 7 {SAMPLED}",
    "molecules-stopped": "ogbg-molesol --hidden-channels 1 --num-layers 2",
    "links-stopped": "ogbl-ddi --hidden-channels 1 --eval-every 1",
    "gat": GAT,
    "gat-stopped": GAT,
    "smoothed-stopped": f"synthetic --num-nodes 100 --num-features 7 --num-classes 7 {SMOOTHED}",
    "molecule-gat-stopped": "ogbg-molesol --model gat --heads 1 --hidden-channels 1 --num-layers 2",
}


@pytest.fixture(autouse=True)
def _old_runs(tmp_path, monkeypatch):
    unpack_old_runs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **options: None)  # It is slow.


def columns(path):
    names, *rows = csv.reader(Path(path).read_text().splitlines())
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def assert_close(found, expected, tolerance):
    assert [float(cell or 0) for cell in found] == pytest.approx([float(cell or 0) for cell in expected], abs=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_and_ends_as_it_would_have(name):
    arguments, metrics = RUNS[name].split(), f"{name}/seed-0/metrics.csv"
    if arguments[0].startswith("ogb"):
        write_ogb(Path("root"), arguments[0])
    before = columns(metrics)["seconds"]
    result = run("train", *arguments, "--epochs", "6", "--root", "root", "--out", name, "--resume", "--json")
    found, expected = columns(metrics), columns(f"expected/{name}.csv")
    assert found["seconds"][: len(before)] == before, "the saved epochs must not be trained again"
    for column in ("epoch", "train_loss", "valid", "test", "valid_loss"):
        assert_close(found[column], expected[column], 2e-4)
    assert json.loads(result.stdout) == json.loads(Path(name, "summary.json").read_text())


@pytest.mark.parametrize(("name", "file"), [("own-graph", "predicted.csv"), ("gat", "gat-predicted.csv")])
def test_it_predicts_what_it_did(name, file):
    run("predict", name)
    found, expected = columns("predicted.csv"), columns(f"expected/{file}")
    assert (found["id"], found["label"]) == (expected["id"], expected["label"])
    assert_close(found["confidence"], expected["confidence"], 2e-4)
