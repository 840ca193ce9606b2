import subprocess
import sys

import psutil
import pytest
import torch

from pyg_ext.nn import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limits and peaks")
CPU = torch.device("cpu")

# In a process of its own, where malloc gives large blocks back at once.
MEASURE = """
import torch
from pathlib import Path
from experiments.benchmark.worker import peak_resident_bytes
from pyg_ext.nn import GAT, GCN

def rise(model, nodes, edges):
    x, y, edge_index = torch.randn(nodes, 47), torch.randint(7, (nodes,)), torch.randint(nodes, (2, edges))
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_resident_bytes()
    torch.nn.functional.cross_entropy(model(x, edge_index), y).backward()
    return peak_resident_bytes() - before

for kind, options in [
    (GCN, {}),
    (GCN, {"batch_norm": True, "residual": True, "input_dropout": 0.1}),
    (GAT, {"heads": 3, "recompute": False}),
    (GAT, {"heads": 3, "recompute": False, "batch_norm": True}),
    (GAT, {"heads": 3, "recompute": True}),
    (GAT, {"heads": 3, "recompute": True, "batch_norm": True}),
]:
    model = kind(47, 150, 4, 7, 0.5, **options)
    rise(model, 10_000, 20_000)  # compiles
    print(rise(model, 50_000, 500_000) / model.step_bytes(50_000, 500_000))
"""


def test_step_bytes_is_what_a_step_takes(monkeypatch, pytestconfig):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
    done = subprocess.run([sys.executable, "-c", MEASURE], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert [float(ratio) for ratio in done.stdout.split()] == pytest.approx([1] * 6, abs=0.07), done.stderr


def test_a_containers_limit_counts_but_its_cached_files_do_not(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_CONTROL_GROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 650\nshmem 50\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.available_bytes(CPU) == 650
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.available_bytes(CPU) > 10**6


def test_a_limit_on_the_process_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 10**8, before[1]))
    try:
        room = memory.available_bytes(CPU)
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)
    assert room == pytest.approx(10**8, rel=0.1)
