"""The memory of two ranks on a generated graph in ogbn-papers100M's layout. It needs Linux.

    python -m experiments.papers100m --out papers100m.json

Each rank runs one epoch of `pyg-ext train ogbn-papers100M`, from the conversion to the evaluation, under a limit on
what it may allocate (RLIMIT_DATA). The default size takes 20 GB in a temporary folder, which is deleted at the end.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from pyg_ext.cli.errors import reporting
from pyg_ext.datasets import Size, synthetic_source
from pyg_ext.training.runs.files import require_new_file, write_json
from pyg_ext.training.runs.folder import environment

RANKS, FEATURES, CLASSES = 2, 128, 172


@reporting()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--num-nodes", type=int, default=10_000_000)
    parser.add_argument("--num-edges", type=int, default=100_000_000, help="before their reverses are added")
    parser.add_argument("--split", type=int, nargs=3, default=[20_480, 1000, 1000], help="train, valid and test nodes")
    parser.add_argument("--limit", type=float, default=2.5, help="GB that a rank may allocate")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if min(args.split) < 1 or sum(args.split) > args.num_nodes:
        raise ValueError("--split needs a node or more in each part, and at most --num-nodes in all")
    require_new_file(args.out)
    with tempfile.TemporaryDirectory() as root:
        generate(Path(root, "ogbn_papers100M"), args.num_nodes, args.num_edges, args.split)
        result = train(root, int(args.limit * 1e9))
    settings = {name: value for name, value in vars(args).items() if name != "out"}
    write_json(args.out, {**settings, **result, "environment": environment()})
    print(json.dumps(result, indent=1))


def generate(folder: Path, nodes: int, edges: int, split: list[int]) -> None:
    """The files that ogb's `DatasetSaver` writes, but in blocks, and deflated at level 0 to save time."""
    source = synthetic_source(Size(nodes, 2 * edges, FEATURES, CLASSES))

    def ends(blocks: Iterable[tuple[str, np.ndarray]], column: int) -> Iterator[np.ndarray]:
        return (rows[: len(rows) // 2, column] for _, rows in blocks)  # The other half is their reverses.

    def edge_blocks() -> Iterator[tuple[str, np.ndarray]]:
        return takewhile(lambda block: block[0] == "edges", source.blocks())

    (folder / "split/time").mkdir(parents=True)
    (folder / "raw").mkdir()
    with zipfile.ZipFile(folder / "raw/data.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        save(archive, "edge_index", "<i8", (2, edges), chain(ends(edge_blocks(), 0), ends(edge_blocks(), 1)))
        rest = (rows for name, rows in source.blocks() if name in ("y", "x"))
        y = next(rest)
        save(archive, "node_feat", "<f4", (nodes, FEATURES), rest)
        save(archive, "num_nodes_list", "<i8", (1,), [np.array([nodes])])
        save(archive, "num_edges_list", "<i8", (1,), [np.array([edges])])
    labelled = np.random.default_rng(0).choice(nodes, sum(split), replace=False)
    labels = np.full((nodes, 1), np.nan, np.float32)
    labels[labelled, 0] = y[labelled]
    np.savez_compressed(folder / "raw/node-label.npz", node_label=labels)
    for part, ids in zip(("train", "valid", "test"), np.split(labelled, np.cumsum(split[:2])), strict=True):
        np.savetxt(folder / f"split/time/{part}.csv.gz", ids, "%d")


def save(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...], blocks: Iterable[np.ndarray]) -> None:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        for block in blocks:
            file.write(block.astype(dtype, copy=False).tobytes())


def train(root: str, limit: int) -> dict[str, Any]:
    """Starts the ranks with the variables that torchrun would set, so that each can be limited and watched."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"TORCHELASTIC_RUN_ID": "papers", "WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": root}
    command = [sys.executable, "-m", "pyg_ext", "train", "ogbn-papers100M", "--root", root, "--epochs", "1", "--json"]
    start, ranks = time.perf_counter(), []
    figures = [{"allocated_bytes": 0, "cpu_seconds": 0.0} for _ in range(RANKS)]
    try:
        for rank in map(str, range(RANKS)):
            variables = os.environ | job | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(psutil.Popen(command, env=variables, stdout=subprocess.PIPE))
            ranks[-1].rlimit(psutil.RLIMIT_DATA, (limit, limit))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            for rank, status, seen in zip(ranks, statuses, figures, strict=True):
                if status is None:
                    seen["allocated_bytes"] = max(seen["allocated_bytes"], rank.memory_info().data)
                    seen["cpu_seconds"] = round(sum(rank.cpu_times()[:2]), 1)
            time.sleep(0.01)
        if any(statuses):
            raise ChildProcessError(f"The ranks ended with the statuses {statuses}")
        summary = json.loads(ranks[0].stdout.read())
    finally:
        for rank in ranks:
            with rank:
                if rank.poll() is None:
                    rank.kill()
    return {"ranks": figures, "seconds": round(time.perf_counter() - start, 1), "summary": summary}


if __name__ == "__main__":
    main()
