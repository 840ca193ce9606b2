"""Runs `pyg-ext` in this process."""

import signal
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pyg_ext.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def unpack_old_runs(folder):
    """See tests/training/test_old_runs.py."""
    for path in (Path(__file__).parent / "training").glob("runs_v1*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")


@contextmanager
def full_disk(room=0):
    """No file may grow beyond `room` bytes. Unlike permissions, this also holds for root."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
