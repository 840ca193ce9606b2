"""The folder that keeps a run's settings and results."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any

import torch

from pyg_ext.training.devices import describe

FORMAT_VERSION = 1


def environment(device: str | torch.device = "cpu") -> dict[str, Any]:
    """The hardware and the library versions that a result depends on."""
    return {
        "device": describe(torch.device(device)),
        "python": platform.python_version(),
        **{name: _version(name) for name in ("pyg-ext", "torch", "torch-geometric", "numba", "numpy")},
    }


def unused_folder(name: str) -> Path:
    """The first of `runs/name-1`, `runs/name-2` and so on that does not exist."""
    return next(path for number in count(1) if not (path := Path("runs", f"{name}-{number}")).exists())


@dataclass(frozen=True)
class RunFolder:
    """A run's folder. Each result appears in it whole or not at all."""

    path: Path

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], settings: Mapping[str, Any], device: str | torch.device = "cpu"
    ) -> "RunFolder":
        """Start a run in a new or empty folder, with `settings` in its `run.json`."""
        path = Path(path).expanduser()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise FileExistsError(f"{path} is already in use: choose a new or empty folder for the run")
        text = _to_json({"format_version": FORMAT_VERSION, **settings, "environment": environment(device)})
        path.mkdir(parents=True, exist_ok=True)
        # Of two runs that start at once, only one can create this file.
        with (path / "run.json").open("x", encoding="utf-8") as file:
            file.write(text)
        return cls(path)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path with the same suffix, which becomes the file `name` if the block succeeds."""
        final = self.path / name
        final.parent.mkdir(exist_ok=True)
        partial = final.with_name(f".partial-{final.name}")
        try:
            yield partial
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        with self.writing(name) as path:
            path.write_text(_to_json(content), encoding="utf-8")


def _to_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # Run from a checkout, without being installed.
        return None
