"""Sampled training on real graphs, and on one that is larger than memory."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from pyg_ext.datasets import load
from pyg_ext.training import fit, recipe_for

pytestmark = pytest.mark.slow

LIMIT = 800_000_000  # Python with torch, PyG and Numba takes most of it.


def real(name):
    if not (path := Path(os.environ.get("PYG_EXT_DATA", "datasets"), name)).exists():
        pytest.skip(f"needs {name} under PYG_EXT_DATA")
    return path


def test_sampled_gat_reaches_80_percent_on_cora():
    recipe = replace(recipe_for("cora", "gat"), fanout=(10, 10), batch_size=70, epochs=200)
    result = fit(load("cora", real("Cora").parent), recipe)
    print(result.best)
    assert result.best.test >= 0.80


def test_sampled_training_runs_on_the_arxiv_topology():
    """The features are noise around a centre for each class, so the score only shows that it learns."""
    with np.load(real("other/arxiv_topology.npz")) as file:
        edge_index, y, year = (torch.from_numpy(file[key].astype(np.int64)) for key in ("edge_index", "label", "year"))
    y, year = y.flatten(), year.flatten()
    x = torch.randn(len(y), 128) + 0.1 * torch.randn(40, 128)[y]
    data = Data(x, edge_index, y=y, train_mask=year <= 2017, val_mask=year == 2018, test_mask=year >= 2019)
    recipe = replace(recipe_for("ogbn-arxiv"), hidden_channels=64, fanout=(15, 10, 5), batch_size=1024, epochs=1)
    best = fit(data, recipe).best
    print(best)
    assert best.train_loss < math.log(40)
    assert best.valid > 1.5 * y[data.val_mask].bincount().max() / data.val_mask.sum()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_the_features_may_be_twice_the_memory(tmp_path):
    features = 4096
    nodes = math.ceil(2 * LIMIT / (4 * features))
    start = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({LIMIT}, {LIMIT}))"
    command = [sys.executable, "-c", f"{start}; from pyg_ext.cli import main; main()", "train", "synthetic"]
    command += f"--num-nodes {nodes} --num-edges {2 * nodes} --num-features {features} --num-classes 7".split()
    command += ["--hidden-channels", "16", "--learning-rate", "0.001", "--epochs", "1", "--json"]
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Each thread's stack and buffers count.
    environment = os.environ | threads | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def train(*flags):
        return subprocess.run([*command, *flags], cwd=Path(__file__).parents[2], env=environment, capture_output=True)

    assert b"sample with --fanout" in train().stderr
    try:
        result = train("--fanout", "2,2", "--batch-size", "256")
        assert result.returncode == 0, result.stderr.decode()
        (file,) = tmp_path.glob("cache/pyg_ext/mapped/synthetic-*/x")
        assert file.stat().st_size >= 2 * LIMIT
    finally:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    print(result.stdout)
    assert json.loads(result.stdout)["test"][0] > 1.25 / 7
