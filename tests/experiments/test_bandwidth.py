import pytest

from experiments import bandwidth
from tests.support import random_edges


@pytest.mark.slow
def test_the_bytes_of_a_sum_and_the_table():
    nodes, edges = 300, 40_000
    results = bandwidth.measure(random_edges(nodes, edges), nodes, floats=1 << 16)
    (row,) = (row for row in results["kernels"] if row["kernel"] == "Sum, width 128")
    structure, row_bytes = 8 * (nodes + 1) + 4 * edges, 4 * 128
    assert row["bytes"] == structure + 2 * nodes * row_bytes
    assert row["bytes with gathers"] == structure + (edges + nodes) * row_bytes

    known = {"bytes a second": 5e10, "kernels": [row | {"seconds": 0.01, "bytes": 1e8, "bytes with gathers": 4e8}]}
    assert "| Sum, width 128 | 10 | 100 | 20% | 400 | 80% |" in bandwidth.table(known)
