import json

import pytest
import torch

from pyg_ext.training.runs.files import read_json, write_json, writing
from pyg_ext.training.runs.folder import RunFolder, unused_folder


def start(path, **settings):
    with RunFolder(path).started(settings):
        return path


def test_a_run_records_its_format_settings_and_versions(tmp_path):
    start(tmp_path, seed=3)
    content = json.loads((tmp_path / "run.json").read_text())
    assert (content["format_version"], content["seed"]) == (1, 3)
    assert torch.__version__.startswith(content["environment"]["torch"])


@pytest.mark.parametrize("target", [".", "notes.txt"])
def test_nothing_is_overwritten(tmp_path, target):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="already in use"):
        start(tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_kill_while_the_settings_are_written_does_not_spoil_the_folder(tmp_path):
    (tmp_path / ".lock").touch()
    writer = writing(tmp_path / "run.json")  # It stays in the middle of its work.
    file = writer.__enter__()
    assert RunFolder(start(tmp_path, seed=3)).settings()["seed"] == 3
    assert not list(tmp_path.glob(".*partial*"))
    file.close()


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    write_json(path := tmp_path / "result.json", {"loss": 1})
    with pytest.raises(KeyboardInterrupt), writing(path) as file:  # noqa: PT012
        file.write(b"{")
        raise KeyboardInterrupt
    assert read_json(path) == {"loss": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_unused_folders_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [start(unused_folder("task")).as_posix() for _ in range(2)] == ["runs/task-1", "runs/task-2"]
