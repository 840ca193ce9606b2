import csv
import json
import os
import shutil
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.class_weight import compute_class_weight

from pyg_ext.datasets.own_graph import read_graph
from pyg_ext.training import fit, own_graph
from pyg_ext.training.runs.checkpoints import load_tensors
from tests.commands import run

EXAMPLE = Path(__file__).parents[2] / "datasets" / "example"
FILES = ("--edges", "edges.csv", "--nodes", "nodes.csv")
TRAIN = ("train", *FILES, "--label", "department", "--out", "run")


@pytest.fixture(autouse=True)
def _example(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "example"))


def rows(name):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write(name, lines):
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(lines)


def accuracy_on_hidden(truth, hidden):
    predicted = {row["id"]: row["label"] for row in rows("predicted.csv")}
    return np.mean([predicted[node] == truth[node] for node in hidden])


@pytest.mark.parametrize("model", ["gcn", "gat"])
def test_hidden_labels_are_predicted_after_the_files_have_gone(model):
    nodes = rows("nodes.csv")
    truth = {row["id"]: row["department"] for row in nodes if row["department"]}
    hidden = list(truth)[::4]
    write(
        "nodes.csv",
        [nodes[0], *({**row, "department": ""}.values() if row["id"] in hidden else row.values() for row in nodes)],
    )
    assert "nearly unique to each row: 'title'" in run(*TRAIN, "--model", model).stderr
    os.remove("nodes.csv")
    os.remove("edges.csv")
    os.rename("run", "moved")

    run("predict", "moved", "--out", "predicted.csv")
    predicted = rows("predicted.csv")
    assert list(predicted[0]) == ["id", "label", "confidence"]
    assert [row["id"] for row in predicted] == [row["id"] for row in nodes]
    assert accuracy_on_hidden(truth, hidden) > 0.8


def test_confidence_is_the_mean_probability_of_the_seeds():
    graph = read_graph("edges.csv", "nodes.csv", "department")
    recipe = own_graph.default_recipe(graph)
    own_graph.train(graph, recipe, [0, 1], out="run")
    confidences, classes = (sum(fit(graph.data, recipe, seed=seed).logits.softmax(1) for seed in (0, 1)) / 2).max(1)
    predictions = own_graph.predict("run")
    assert predictions.labels == [graph.classes[each] for each in classes]
    assert predictions.confidences == pytest.approx(confidences.tolist(), abs=1e-6)


@pytest.mark.parametrize("clue", ["edges alone", "edges beside noise", "a column"])
def test_it_learns_from_whatever_tells_the_classes_apart(clue):
    random, count = np.random.default_rng(0), 400
    classes, value = np.arange(count) % 2, random.normal(size=count)
    source, target = random.integers(count, size=(2, 1600))
    if clue == "a column":
        value += 4 * classes
    else:
        target += classes[source] - classes[target]
    shown = ["ab"[each] if node >= 100 else "" for node, each in enumerate(classes)]
    write("nodes.csv", [("id", "value", "kind"), *zip(range(count), value, shown, strict=True)])
    write("edges.csv", [("source", "target"), *zip(source, target, strict=True)])
    result = run("train", *FILES, "--label", "kind", *(["--ignore", "value"] if clue == "edges alone" else []))
    assert ("structure alone" in result.stderr) == (clue == "edges alone")
    run("predict", "runs/own-graph-1")
    assert accuracy_on_hidden({str(node): "ab"[each] for node, each in enumerate(classes)}, map(str, range(100))) > 0.85


@pytest.mark.parametrize("flags", [[], ["--fanout", "5,5", "--batch-size", "512", "--epochs", "30"]])
def test_a_rare_class_is_learned_and_scored_as_much_as_a_common_one(flags):
    random, count = np.random.default_rng(0), 4000
    is_fraud = np.arange(count) % 67 == 0
    amount, truth = random.normal(size=count) + 2 * is_fraud, np.where(is_fraud, "fraud", "fine")
    shown = np.where(np.arange(count) < 1500, "", truth)
    write("nodes.csv", [("id", "amount", "kind"), *zip(range(count), amount, shown, strict=True)])
    write("edges.csv", [("source", "target"), *random.integers(count, size=(2 * count, 2))])
    summary = json.loads(run("train", *FILES, "--label", "kind", "--out", "run", "--json", *flags).stdout)
    predicted = np.array(own_graph.predict("run").labels)

    assert balanced_accuracy_score(truth[:1500], predicted[:1500]) > 0.75  # The best possible is 0.84.
    assert summary["metric"] == "balanced accuracy"
    data = read_graph("edges.csv", "nodes.csv", "kind").data
    for name, mask in [("valid", data.val_mask.numpy()), ("test", data.test_mask.numpy())]:
        assert summary[name] == pytest.approx([balanced_accuracy_score(truth[mask], predicted[mask])])


def test_the_balanced_loss_and_the_epoch_that_is_kept():
    graph = read_graph("edges.csv", "nodes.csv", "department")
    result = fit(graph.data, replace(own_graph.default_recipe(graph), epochs=20))
    y, logits = graph.data.y[graph.data.val_mask], result.logits[graph.data.val_mask]
    weight = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=y.numpy())).float()
    assert result.best.valid_loss == pytest.approx(F.cross_entropy(logits, y, weight).item(), rel=1e-5)
    assert result.best.valid == max(epoch.valid for epoch in result.history)


def test_a_score_that_a_constant_answer_would_win_is_refused():
    write("nodes.csv", [("id", "kind"), *((node, "ab"[node == 5]) for node in range(30))])
    write("edges.csv", [("source", "target"), (0, 1)])
    command = "train", *FILES, "--label", "kind", "--epochs", "1"
    assert "validation nodes are all of one class" in run(*command, status=1).stderr
    assert "own graph: accuracy" in run(*command, "--no-balance-classes").stdout


def test_formulas_stay_text_and_other_text_is_kept():
    risky = ["=1+1", "+A1", "-A1", "@SUM(A1)", "-1+2", "'=1+1"]
    plain = ["-5", "007", "NA", 'a "b", c', "a;=1", "a\rb", "'a", "戒"]
    texts = risky + plain
    own_graph.Predictions(texts, texts[::-1], [0.5] * len(texts)).write("predicted.csv")
    expected = [f"'{text}" for text in risky] + plain
    assert [row["id"] for row in rows("predicted.csv")] == expected
    assert [row["label"] for row in rows("predicted.csv")] == expected[::-1]
    assert b'"a;=1"' in Path("predicted.csv").read_bytes()


def test_no_file_is_overwritten_or_left_half_written():
    run(*TRAIN, "--epochs", "2")
    assert "nodes.csv already exists" in run("predict", "run", "--out", "nodes.csv", status=1).stderr
    assert Path("nodes.csv").read_bytes() == (EXAMPLE / "nodes.csv").read_bytes()
    assert "already in use" in run(*TRAIN, status=1).stderr
    with pytest.raises(ValueError, match="shorter"):
        own_graph.Predictions(["a", "b"], ["c", "d"], [0.5]).write("predicted.csv")
    assert not Path("predicted.csv").exists()


def test_an_interrupted_run_resumes_only_on_the_same_graph(monkeypatch):
    monkeypatch.setattr("pyg_ext.training.runs.checkpoints.SECONDS_BETWEEN_SAVES", 0)

    def interrupt(seed, epoch):
        raise KeyboardInterrupt

    graph = read_graph("edges.csv", "nodes.csv", "department")
    with pytest.raises(KeyboardInterrupt):
        own_graph.train(graph, own_graph.default_recipe(graph), out="run", on_epoch=interrupt)
    assert "has not finished" in run("predict", "run", status=1).stderr
    assert "digest of the encoded graph was" in run(*TRAIN, "--resume", "--directed", status=1).stderr
    assert "dropout was 0.5 and is now 0.1" in run(*TRAIN, "--resume", "--dropout", "0.1", status=1).stderr
    run(*TRAIN, "--resume")
    run("predict", "run")
    assert len(rows("predicted.csv")) == 300


def test_stored_runs_on_columns_that_are_now_left_out_or_refused():
    """Commit 4428e34 made the archive. It was interrupted in epoch 3 of each `-stopped` run."""
    with tarfile.open(Path(__file__).with_name("own_graph_runs_v1.tar.xz")) as archive:
        archive.extractall(filter="data")

    def assert_as_expected(name, expected, columns):
        found, expected = ([float(row[each]) for row in rows(file) for each in columns] for file in (name, expected))
        assert found == pytest.approx(expected, abs=2e-4)

    resume = "train", *FILES, "--hidden-channels", "2", "--epochs", "6", "--resume"
    for label in ("kind", "rating"):
        result = run(*resume, "--label", label, "--out", f"{label}-stopped", "--json")
        assert json.loads(result.stdout)["metric"] == "accuracy"
        assert_as_expected(f"{label}-stopped/seed-0/metrics.csv", f"expected/{label}.csv", ["train_loss", "valid"])
    for folder in ("kind", "kind-stopped", "rating-stopped"):
        run("predict", folder, "--out", found := f"{folder}.csv")
        expected = f"expected/{folder.removesuffix('-stopped')}-predicted.csv"
        assert [row["label"] for row in rows(found)] == [row["label"] for row in rows(expected)]
        assert_as_expected(found, expected, ["confidence"])


def test_a_new_run_resumes_by_the_rules_that_it_began_with():
    write(
        "nodes.csv", [("id", "split", "kind"), *((node, ["train", "test"][node % 2], node % 3) for node in range(30))]
    )
    write("edges.csv", [("source", "target"), (0, 1)])
    command = "train", *FILES, "--label", "kind", "--epochs", "1", "--out", "run", "--resume"
    for _ in range(2):
        assert "Left out, a split of the rows" in run(*command).stderr


def stored_graph():
    with Path("run/graph.pt").open("rb") as file:
        return load_tensors(file)


def test_a_run_that_holds_objects_is_not_loaded():
    run(*TRAIN, "--epochs", "2")
    # The object comes first: after a load fails, torch warns in the next one of the sparse tensors that it had read.
    torch.save({"note": Path("x"), **stored_graph()}, "run/graph.pt")
    assert "graph.pt is damaged, or is not the file" in run("predict", "run", status=1).stderr


@pytest.mark.slow
def test_the_linqs_cora_files_unedited():
    archive = Path(os.environ.get("PYG_EXT_DATA", "datasets"), "other", "cora_linqs.zip")
    if not archive.is_file():
        pytest.skip("needs other/cora_linqs.zip under PYG_EXT_DATA")
    with zipfile.ZipFile(archive) as files:
        files.extractall()
    files = "--edges", "cora/cora.cites", "--nodes", "cora/cora.content"
    summary = json.loads(run("train", *files, "--no-header", "--label", "-1", "--out", "run", "--json").stdout)
    run("predict", "run", "--out", "predicted.csv")

    truth = {line.split()[0]: line.split()[-1] for line in Path("cora/cora.content").read_text().splitlines()}
    assert [row["id"] for row in rows("predicted.csv")] == list(truth)
    is_held_out = stored_graph()["data"]["test_mask"]
    predicted = [row["label"] for row in rows("predicted.csv")]
    accuracy = balanced_accuracy_score(*np.array([list(truth.values()), predicted])[:, is_held_out.numpy()])
    assert accuracy == pytest.approx(summary["test"][0])
    assert accuracy >= 0.8
