"""Small generated data sets in OGB's layout."""

import gzip
import shutil

import numpy as np
import torch

from pyg_ext.datasets import synthetic_graph
from pyg_ext.datasets.ogb.sets import ATOM_CATEGORIES, BOND_CATEGORIES, SETS

PARTS = ("train", "valid", "test")


def write_table(path, rows):
    """NaN is written as ogb's pandas writes it: an empty field, which is quoted when it is alone on its line."""
    rows = np.asarray(rows).reshape(len(rows), -1).tolist()
    lines = (",".join("" if value != value else str(value) for value in row) or '""' for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode(), compresslevel=1))


def write_set(root, name, tables, split=()):
    """Write `raw/KEY.csv.gz` for each table, and the split's ids. Returns the set's folder."""
    folder = root / name.replace("-", "_")
    for key, rows in tables.items():
        write_table(folder / "raw" / f"{key}.csv.gz", rows)
    for part, ids in zip(PARTS, split, strict=False):
        write_table(folder / "split" / SETS[name].split / f"{part}.csv.gz", ids)
    return folder


def graph_tables(num_nodes, edges):
    return {"edge": edges, "num-node-list": [num_nodes], "num-edge-list": [len(edges)]}


def _split(count):
    return np.split(np.random.default_rng(0).permutation(count), [count * 3 // 5, count * 4 // 5])


def _graph(num_nodes=200):
    data = synthetic_graph(num_nodes, 10 * num_nodes, num_features=16, num_classes=7, homophily=0.95)
    edges = data.edge_index.t().numpy()
    return data, edges[edges[:, 0] < edges[:, 1]]


def write_nodes(root, name):
    data, edges = _graph()
    y = data.y.numpy()
    tables = graph_tables(len(y), edges)
    if name == "ogbn-proteins":
        tables["node-label"] = (y[:, None] == np.arange(112) % 7).astype(int)
        tables["edge-feat"] = np.eye(7)[y[edges]].mean(axis=1)
        tables["species"] = y % 2
    else:
        tables |= {"node-label": y, "node-feat": data.x.numpy()}
    if name == "ogbn-arxiv":
        tables["node_year"] = 2000 + y
    return write_set(root, name, tables, _split(len(y)))


def write_binary(root, name):
    """As ogb's `DatasetSaver` does. Half of the nodes have no label."""
    data, edges = _graph()
    y, (labelled, _) = np.full((200, 1), np.nan, np.float32), np.split(np.random.default_rng(1).permutation(200), 2)
    y[labelled, 0] = data.y[labelled]
    folder = write_set(root, name, {}, [labelled[ids] for ids in _split(len(labelled))])
    (folder / "raw").mkdir()
    counts = {"num_nodes_list": [200], "num_edges_list": [len(edges)], "node_year": np.full((200, 1), 2000)}
    np.savez_compressed(folder / "raw/data.npz", edge_index=edges.T.copy(), node_feat=data.x.numpy(), **counts)
    np.savez_compressed(folder / "raw/node-label.npz", node_label=y)
    return folder


def write_typed(root, name):
    """mag's types and relations. A paper's authors and topics follow its class."""
    (data, cites), random = _graph(), np.random.default_rng(0)
    y, papers = data.y.numpy(), np.arange(200).repeat(2)
    counts = {"author": 50, "field_of_study": 14, "institution": 5, "paper": 200}
    relations = {
        ("author", "affiliated_with", "institution"): np.c_[range(50), np.arange(50) % 5],
        ("author", "writes", "paper"): np.c_[y[papers] + 7 * random.integers(7, size=400), papers],
        ("paper", "cites", "paper"): np.r_[cites, [[3, 3]]],
        ("paper", "has_topic", "field_of_study"): np.c_[papers, y[papers] + 7 * random.integers(2, size=400)],
    }
    only_papers = [[*counts], [kind == "paper" for kind in counts]]
    tables = {
        "num-node-dict": [[*counts], [*counts.values()]],
        "triplet-type-list": [*relations],
        "nodetype-has-label": only_papers,
        "node-feat/paper/node-feat": data.x.numpy(),
        "node-feat/paper/node_year": 2000 + y,
        "node-label/paper/node-label": y,
    }
    for number, (relation, edges) in enumerate(relations.items()):
        files = {"edge": edges, "num-edge-list": [len(edges)], "edge_reltype": [number] * len(edges)}
        tables |= {f"relations/{'___'.join(relation)}/{file}": rows for file, rows in files.items()}
    folder = write_set(root, name, tables)
    write_table(folder / "split/time/nodetype-has-split.csv.gz", only_papers)
    for part, ids in zip(PARTS, _split(200), strict=True):
        write_table(folder / f"split/time/paper/{part}.csv.gz", ids)
    return folder


def write_molecules(root, name, count=120):
    """Chains of 1 to 8 atoms. The labels follow a molecule's element, and a tenth of them are missing."""
    random, facts = np.random.default_rng(0), SETS[name]
    sizes, elements = random.integers(1, 9, count), random.integers(2, size=count)
    edges = [(atom, atom + 1) for size in sizes for atom in range(size - 1)]
    atoms = random.integers(ATOM_CATEGORIES, size=(sizes.sum(), 9))
    atoms[:, [0, 7, 8]] = elements.repeat(sizes)[:, None]
    y = np.tile(elements[:, None] * (2.5 if facts.metric == "rmse" else 1.0), facts.targets)
    y[random.random(y.shape) < 0.1] = np.nan
    tables = {
        "edge": edges,
        "num-node-list": sizes,
        "num-edge-list": sizes - 1,
        "node-feat": atoms,
        "edge-feat": random.integers(BOND_CATEGORIES, size=(len(edges), 3)),
        "graph-label": y,
    }
    return write_set(root, name, tables, _split(count))


def write_links(root, name="ogbl-ddi"):
    """Links within communities, and false links between them."""
    data, edges = _graph()
    train, valid, test = (edges[ids] for ids in _split(len(edges)))
    folder = write_set(root, name, graph_tables(data.num_nodes, train))
    pairs, y = np.random.default_rng(0).integers(data.num_nodes, size=(600, 2)), data.y.numpy()
    false = pairs[y[pairs[:, 0]] != y[pairs[:, 1]]]
    contents = {"edge": train}, {"edge": valid, "edge_neg": false[::2]}, {"edge": test, "edge_neg": false[1::2]}
    (folder / "split" / "target").mkdir(parents=True)
    for part, content in zip(PARTS, contents, strict=True):
        torch.save(content, folder / "split" / "target" / f"{part}.pt")
    return folder


def write_ogb(root, name):
    nodes = {"csv": write_nodes, "binary": write_binary, "typed": write_typed}[SETS[name].layout]
    return {"ogbn": nodes, "ogbg": write_molecules, "ogbl": write_links}[name[:4]](root, name)


def write_archive(site, name, address):
    """The set as its publisher serves it, at `site/address`."""
    folder = write_ogb(site, name).rename(site / SETS[name].archive)
    shutil.make_archive((site / address).with_suffix(""), "zip", site, folder.name)
