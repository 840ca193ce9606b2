import numpy as np
import pytest
import torch

from pyg_ext.training.devices import peak_bytes, resolve_device

MB = 10**6


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", ""])
def test_an_absent_device_lists_those_present(name):
    with pytest.raises(ValueError, match=f"'{name}' is not available: this machine has cpu"):
        resolve_device(name)


def test_peak_counts_what_is_alive_at_once(device):
    def megabytes(count):
        return torch.empty(count * MB, dtype=torch.uint8, device=device)

    def work():
        for _ in range(3):
            alive = megabytes(20), megabytes(30)
            del alive

    earlier = megabytes(70)
    assert peak_bytes(work, device) == pytest.approx(50 * MB, rel=0.05)
    del earlier


def test_peak_counts_numpys_memory_too():
    def work():
        return torch.from_numpy(np.empty(20 * MB, np.uint8)), torch.empty(30 * MB, dtype=torch.uint8)

    assert peak_bytes(work, torch.device("cpu")) == pytest.approx(50 * MB, rel=0.01)
