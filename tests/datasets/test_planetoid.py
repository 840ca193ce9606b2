import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix
from torch_geometric.io import read_planetoid_data

from pyg_ext.datasets import DatasetError, load, planetoid
from tests.planetoid_files import NUM_NODES, publisher, write_pickle, write_planetoid

REAL_ROOT = os.environ.get("PYG_EXT_DATA")
FILES = sorted(f"ind.cora.{part}" for part in planetoid.PARTS)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with publisher(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def raw(tmp_path):
    return write_planetoid(tmp_path / "root")


def assert_same(data, expected):
    assert sorted(data.keys()) == sorted(expected.keys())
    for key, value in expected.items():
        torch.testing.assert_close(data[key], value, rtol=0, atol=0)


def published():
    return read_planetoid_data("publisher/Cora/raw", "cora")


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(("folder", "left_out"), [("Cora", ()), ("CiteSeer", (610, 650, 651))])
def test_reads_what_pyg_reads(tmp_path, server, folder, left_out):
    raw = write_planetoid(tmp_path / "root", folder, left_out)
    assert_same(load(folder, "root"), read_planetoid_data(raw, folder))
    assert server.requests == []
    assert listing(raw.parent) == ["raw"]


@pytest.mark.filterwarnings("ignore")  # PyG's reader loads deprecated module names.
@pytest.mark.parametrize(("folder", "num_nodes"), [("Cora", 2708), ("CiteSeer", 3327), ("PubMed", 19717)])
def test_reads_the_published_files(folder, num_nodes):
    if not REAL_ROOT or not Path(REAL_ROOT, folder).is_dir():
        pytest.skip(f"PYG_EXT_DATA has no {folder}")
    data = load(folder, REAL_ROOT)
    assert data.num_nodes == num_nodes
    assert_same(data, read_planetoid_data(f"{REAL_ROOT}/{folder}/raw", folder))


def test_root_is_the_argument_then_the_environment_then_datasets(monkeypatch):
    load("cora")
    monkeypatch.setenv("PYG_EXT_DATA", "from-environment")
    load("cora", "from-argument")
    assert not Path("from-environment").exists()
    load("cora")
    for root in ("datasets", "from-argument", "from-environment"):
        assert listing(f"{root}/Cora/raw") == FILES


def test_unknown_name_lists_the_known():
    with pytest.raises(DatasetError, match=r"'corra'.*cora, citeseer, pubmed"):
        load("corra")


def test_names_are_checked_without_torch():
    code = "import sys, pyg_ext.datasets as d; d.canonical_name('CORA'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_downloads_only_what_is_missing(raw, server):
    (raw / "ind.cora.tx").unlink()
    assert_same(load("cora", "root"), published())
    load("cora", "root")
    assert server.requests == ["ind.cora.tx"]


def test_racing_callers_download_once_and_clear_what_a_killed_one_left(server):
    left = Path("root/Cora/raw/.ind.cora.allx.partial")
    left.mkdir(parents=True)
    (left / "ind.cora.allx").write_bytes(b"the first half")
    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(load, ["cora"] * 4, ["root"] * 4):
            assert_same(data, published())
    assert sorted(server.requests) == listing("root/Cora/raw") == FILES


@pytest.mark.parametrize("folder", ["Citeseer", "citeseer"])
def test_a_folder_that_pyg_named_in_another_case_is_found(tmp_path, server, folder):
    raw = write_planetoid(tmp_path / "root", folder)
    assert_same(load("CiteSeer", "root"), read_planetoid_data(raw, folder))
    assert server.requests == []


def test_an_empty_reply_is_not_kept():
    Path("publisher/Cora/raw/ind.cora.test.index").write_bytes(b"")
    with pytest.raises(DatasetError, match=r"something other than ind\.cora\.test\.index"):
        load("cora", "root")
    assert "ind.cora.test.index" not in listing("root/Cora/raw")


def test_a_root_that_cannot_be_made_downloads_to_the_cache(server):
    Path("file").touch()
    for _ in range(2):
        assert_same(load("cora", "file/root"), published())
    assert sorted(server.requests) == listing("cache/pyg_ext/datasets/Cora/raw") == FILES


def test_a_read_only_root_is_completed_from_the_cache(raw, monkeypatch):
    (raw / "ind.cora.tx").unlink()
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # chmod does not stop the superuser.
    assert_same(load("cora", "root"), published())
    assert listing("cache/pyg_ext/datasets/Cora/raw") == ["ind.cora.tx"]
    assert "ind.cora.tx" not in listing(raw)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("absent", "404"), ("cut", "ended after"), ("page", "something other than"), ("silent", "timed out")],
)
def test_a_failed_download_says_what_to_put_where_and_can_be_retried(server, monkeypatch, fault, cause):
    server.faults["ind.cora.graph"] = fault
    with monkeypatch.context() as patch, pytest.raises(DatasetError, match=cause) as caught:  # noqa: PT012
        patch.setattr("pyg_ext.datasets.downloads.TIMEOUT_SECONDS", 1 if fault == "silent" else 30)
        load("cora", "root")
    raw = Path("root/Cora/raw")
    assert f"Put ind.cora.graph, ind.cora.test.index from {server.url} in {raw}" in str(caught.value)
    kept = [name for name in FILES if name not in ("ind.cora.graph", "ind.cora.test.index")]
    assert [name for name in listing(raw) if not name.endswith(".lock")] == kept

    server.faults.clear()
    assert_same(load("cora", "root"), published())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


@pytest.mark.parametrize("part", [part for part in planetoid.PARTS if part != "test.index"])
def test_a_pickle_that_calls_a_function_is_refused_unrun(raw, part):
    write_pickle(raw / f"ind.cora.{part}", MakesAFolder())
    with pytest.raises(DatasetError, match=rf"ind\.cora\.{part} \(refused.*mkdir"):
        load("cora", "root")
    assert not Path("made-by-the-pickle").exists()


def column_out_of_range():
    matrix = csr_matrix(np.eye(3))
    matrix.indices[1] = 10**6
    return matrix


@pytest.mark.parametrize(
    ("part", "content", "message"),
    [
        ("allx", "text", "not a matrix"),
        ("allx", np.array([[{}, None]]), "not a matrix"),
        ("ty", np.zeros(100), "not a matrix"),
        ("tx", column_out_of_range(), "indices must be < 3"),
        ("tx", np.zeros((100, 39)), r"tx has shape \(100, 39\), not \(100, 40\)"),
        ("allx", np.zeros((599, 40)), "allx has shape"),
        ("ally", np.zeros((300, 8)), "ally has 300 rows"),
        ("graph", np.zeros((2, 2)), "not a list of neighbours"),
        ("graph", {0: [1], 1: [-1]}, "node -1 in a graph of 2 nodes"),
        ("graph", {0: [1], 1: [2]}, "node 2 in a graph of 2 nodes"),
    ],
)
def test_wrong_content_is_named(raw, part, content, message):
    write_pickle(raw / f"ind.cora.{part}", content)
    with pytest.raises(DatasetError, match=message):
        load("cora", "root")


@pytest.mark.parametrize("size", [0, 10, 500])
def test_a_cut_file_is_named_and_kept(raw, size):
    path = raw / "ind.cora.allx"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DatasetError, match=r"Can't read .*ind\.cora\.allx"):
        load("cora", "root")
    assert path.stat().st_size == size


def test_reads_python_2_module_names(raw):
    for part in ("allx", "graph"):
        path = raw / f"ind.cora.{part}"
        stream = pickle.dumps(pickle.loads(path.read_bytes()), protocol=3)
        for new, old in [(b"._core.", b".core."), (b"._csr", b".csr"), (b"builtins", b"__builtin__")]:
            stream = stream.replace(new, old)
        path.write_bytes(stream)
    assert_same(load("cora", "root"), published())


@pytest.mark.parametrize(
    ("first_id", "message"),
    [
        ("", "99 ids for the 100 rows"),
        ("5", "node 5, outside 600 to 699"),
        (str(NUM_NODES), "node 700, outside"),
        ("650", "node 650 twice"),
        ("id", r"test\.index .*'id'"),
    ],
)
def test_wrong_test_ids_are_named(raw, first_id, message):
    path = raw / "ind.cora.test.index"
    path.write_text("\n".join([first_id, *path.read_text().split()[1:]]))
    with pytest.raises(DatasetError, match=message):
        load("cora", "root")


def test_test_ids_saved_on_windows(raw):
    path = raw / "ind.cora.test.index"
    path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert_same(load("cora", "root"), published())
