import json

import pytest
import torch

from pyg_ext.training.runs import RunFolder, unused_folder


def test_a_run_records_its_format_settings_and_versions(tmp_path):
    RunFolder.create(tmp_path, {"seed": 3})
    content = json.loads((tmp_path / "run.json").read_text())
    assert (content["format_version"], content["seed"]) == (1, 3)
    assert torch.__version__.startswith(content["environment"]["torch"])


@pytest.mark.parametrize("target", [".", "notes.txt"])
def test_nothing_is_overwritten(tmp_path, target):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="already in use"):
        RunFolder.create(tmp_path / target, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    run = RunFolder.create(tmp_path, {})
    run.write_json("result.json", {"loss": 1})
    with pytest.raises(KeyboardInterrupt), run.writing("result.json") as path:  # noqa: PT012
        path.write_text("{")
        raise KeyboardInterrupt
    assert json.loads((tmp_path / "result.json").read_text()) == {"loss": 1}
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "result.json"}


def test_unused_folders_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [RunFolder.create(unused_folder("task"), {}).path.as_posix() for _ in range(2)]
    assert names == ["runs/task-1", "runs/task-2"]
