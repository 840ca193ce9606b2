"""A small generated data set in Planetoid's layout, and a loopback server for it."""

import pickle
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import torch.nn.functional as F
from scipy.sparse import csr_matrix

from pyg_ext.datasets import synthetic_graph

NUM_NODES, NUM_TRAIN, NUM_KNOWN, NUM_CLASSES = 700, 80, 600, 8


def write_planetoid(root, folder="Cora", left_out=()):
    """Write the eight files, with the test nodes `left_out` in none of them. Returns their folder."""
    data = synthetic_graph(NUM_NODES, 6000, num_features=40, num_classes=NUM_CLASSES, homophily=0.9)
    words = (data.x > 1.3).float().numpy()
    labels = F.one_hot(data.y).int().numpy()
    shuffled = NUM_KNOWN + torch.randperm(NUM_NODES - NUM_KNOWN, generator=torch.Generator().manual_seed(0))
    test_ids = [node for node in shuffled.tolist() if node not in left_out]
    graph = defaultdict(list, {node: [] for node in range(NUM_NODES)})
    for source, target in data.edge_index.t().tolist():
        graph[source].append(target)

    parts = {"graph": graph}
    for prefix, rows in [("", slice(NUM_TRAIN)), ("all", slice(NUM_KNOWN)), ("t", test_ids)]:
        parts |= {f"{prefix}x": csr_matrix(words[rows]), f"{prefix}y": labels[rows]}
    raw = root / folder / "raw"
    raw.mkdir(parents=True)
    for part, content in parts.items():
        write_pickle(raw / f"ind.{folder.lower()}.{part}", content)
    (raw / f"ind.{folder.lower()}.test.index").write_text("".join(f"{node}\n" for node in test_ids))
    return raw


def write_pickle(path, content):
    path.write_bytes(pickle.dumps(content, protocol=4))


@contextmanager
def serve(folder):
    """Serve `folder` on loopback. The server's `requests` lists what was asked; `faults` spoils replies."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.lstrip("/")
            server.requests.append(name)
            fault = server.faults.get(name)
            if fault == "silent":
                self.rfile.read()  # Until the client gives up.
            elif fault == "absent":
                self.send_error(404)
            else:
                body = b"<html>Please log in</html>" if fault == "page" else (folder / name).read_bytes()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body[:-20] if fault == "cut" else body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.faults = f"http://127.0.0.1:{server.server_port}", [], {}
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def publisher(tmp_path, monkeypatch):
    """Stand in for the publisher of Cora, so that no test can reach the real one or the user's folders."""
    with serve(write_planetoid(tmp_path / "publisher")) as server:
        monkeypatch.setattr("pyg_ext.datasets.planetoid.URL", server.url)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.delenv("PYG_EXT_DATA", raising=False)
        monkeypatch.chdir(tmp_path)
        yield server
