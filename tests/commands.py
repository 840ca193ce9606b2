"""Runs `pyg-ext` in this process."""

import tarfile
from pathlib import Path

from typer.testing import CliRunner

from pyg_ext.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def unpack_old_runs(folder):
    """See tests/training/test_old_runs.py."""
    with tarfile.open(Path(__file__).parent / "training" / "runs_v1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
