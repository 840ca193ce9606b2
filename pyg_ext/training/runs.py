"""The folder that keeps a run's settings and results."""

import json
import logging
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
from filelock import FileLock, Timeout

from pyg_ext.training.devices import describe

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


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
            hint = ", or go on with --resume" if any(path.glob("seed-*")) else ""
            raise FileExistsError(f"{path} is already in use: choose a new or empty folder for the run{hint}")
        text = _to_json({"format_version": FORMAT_VERSION, **settings, "environment": environment(device)})
        path.mkdir(parents=True, exist_ok=True)
        # Of two runs that start at once, only one can create this file.
        with (path / "run.json").open("x", encoding="utf-8") as file:
            file.write(text)
        return cls(path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """An existing run, in the format that this version reads."""
        run = cls(Path(path).expanduser())
        if not (run.path / "run.json").is_file():
            raise FileNotFoundError(f"{run.path} is not a run's folder: it has no run.json")
        if (found := run.settings.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{run.path} has format version {found!r}, and this pyg-ext reads {FORMAT_VERSION}")
        return run

    @classmethod
    def resume(
        cls, path: str | os.PathLike[str], settings: Mapping[str, Any], device: str | torch.device = "cpu"
    ) -> "RunFolder":
        """The run that was started with these settings. If none was, it starts now: a job can always say resume."""
        if not Path(path, "run.json").expanduser().exists():
            log.info("%s holds no run to resume, so one starts now", path)
            return cls.create(path, settings, device)
        run = cls.open(path)
        if changes := _changes(run.settings, json.loads(_to_json(settings))):
            raise ValueError(f"The run in {run.path} was started with other settings: {changes}")
        if changes := _changes(run.settings.get("environment", {}), environment(device)):
            log.warning("The result may differ from an unbroken run's, because %s", changes)
        return run

    @property
    def settings(self) -> dict[str, Any]:
        return self.read_json("run.json")

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path / name} is damaged: {error}") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training in this folder. The lock ends with the process, however that ends."""
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another process is training in {self.path}") from None
        with lock:
            yield

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path with the same suffix, which becomes the file `name` if the block succeeds."""
        final = self.path / name
        final.parent.mkdir(exist_ok=True)
        partial = final.with_name(f".partial-{final.name}")
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        with self.writing(name) as path:
            path.write_text(_to_json(content), encoding="utf-8")


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """In words, each entry of `now` that was different `before`."""
    changes = []
    for key, value in now.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            changes.append(_changes(before[key], value))
        elif value != before.get(key):
            changes.append(f"{key} was {before.get(key)!r} and is now {value!r}")
    return "; ".join(filter(None, changes))


def _to_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # Run from a checkout, without being installed.
        return None
