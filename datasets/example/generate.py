"""Writes the two files beside it: made-up products, linked when they were bought together."""

from pathlib import Path

import numpy as np
import pandas as pd

PRODUCTS, LINKS = 300, 900
DEPARTMENTS = np.array(["garden", "kitchen", "toys"])
MATERIALS = np.array(["wood", "steel", "plastic", "glass"])

random = np.random.default_rng(0)
department = random.integers(len(DEPARTMENTS), size=PRODUCTS)
ids = np.array([f"P{number:04}" for number in random.choice(10_000, PRODUCTS, replace=False)])
typical = random.random(PRODUCTS) < 0.4
nodes = {
    "id": ids,
    "title": [f"Item {number:06x}" for number in random.integers(16**6, size=PRODUCTS)],
    "price": np.round(random.lognormal(3.4 - 0.3 * department, 0.6), 2),
    "material": MATERIALS[np.where(typical, department, random.integers(len(MATERIALS), size=PRODUCTS))],
    "added": np.datetime64("2020-01-01") + random.integers(1500, size=PRODUCTS),
    "department": np.where(random.random(PRODUCTS) < 0.2, "", DEPARTMENTS[department]),
}

# Keep every pair within a department, and one in eight of the others.
source, target = random.integers(PRODUCTS, size=(2, 4 * LINKS))
kept = (source != target) & ((department[source] == department[target]) | (random.random(len(source)) < 1 / 8))
edges = {"source": ids[source[kept][:LINKS]], "target": ids[target[kept][:LINKS]]}

for name, columns in [("nodes.csv", nodes), ("edges.csv", edges)]:
    pd.DataFrame(columns).to_csv(Path(__file__).with_name(name), index=False, lineterminator="\n")
