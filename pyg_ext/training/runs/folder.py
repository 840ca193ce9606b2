"""The folder that keeps a run's settings and results."""

import json
import logging
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from pyg_ext.atomic import staging_folders
from pyg_ext.training import ranks
from pyg_ext.training.devices import describe
from pyg_ext.training.recipes.recipe import Recipe
from pyg_ext.training.runs.files import read_json, reading, require_writable, write_json

FORMAT_VERSION = 1
OWN_GRAPH = "own graph"  # what a run on a user's files calls its data set
_SETTINGS, _LOCK = "run.json", ".lock"

log = logging.getLogger(__name__)


def environment(device: str | torch.device = "cpu") -> dict[str, Any]:
    """The hardware and the library versions that a result depends on."""
    return {
        "device": describe(torch.device(device)),
        "python": platform.python_version(),
        **{name: _version(name) for name in ("pyg-ext", "torch", "torch-geometric", "numba", "numpy")},
    }


def run_settings(
    dataset: str, recipe: Recipe, seeds: Sequence[int], source: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What `run.json` records, and a resumed run must repeat."""
    settings = {"command": "train", "dataset": dataset, "source": source, "seeds": list(seeds)}
    return settings | {"recipe": asdict(recipe), **({"ranks": ranks.count()} if recipe.fanout else {})}


def unused_folder(name: str) -> Path:
    """The first of `runs/name-1`, `runs/name-2` and so on that does not exist."""
    return next(path for number in count(1) if not (path := Path("runs", f"{name}-{number}")).exists())


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, which `run.json` describes. One process at a time writes in it."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser())

    @property
    def settings_file(self) -> Path:
        return self.path / _SETTINGS

    def settings(self) -> dict[str, Any]:
        """The content of `run.json`, if it has the format that this version reads."""
        if not self.settings_file.is_file():
            raise FileNotFoundError(f"{self.path} is not a run's folder: it has no {_SETTINGS}")
        settings = read_json(self.settings_file)
        if (found := settings.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{self.path} has format version {found!r}, and this pyg-ext reads {FORMAT_VERSION}")
        return settings

    def recipe(self) -> Recipe | None:
        """What the run here was started with, if there is one. A field that is newer than the run has its default."""
        if not self.settings_file.exists() or (settings := self.settings()).get("command") != "train":
            return None
        with reading(self.settings_file):
            return Recipe(**settings["recipe"])

    def require_usable(self, settings: Mapping[str, Any], resume: bool = False) -> None:
        """Raise what `started` would, and change nothing. `settings` may be only those that are known so far."""
        self._require_no_other_run(settings, resume)
        require_writable(self.path)
        if (self.path / _LOCK).exists():
            with self.locked():
                pass

    @contextmanager
    def started(
        self, settings: Mapping[str, Any], device: str | torch.device = "cpu", resume: bool = False
    ) -> Iterator[None]:
        """Hold the folder for a new run, or with `resume` for the one that it has, if any: a job can always say so."""
        self.require_usable(settings, resume)
        self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            self._require_no_other_run(settings, resume)  # One may have started at the same moment.
            now = {"environment": environment(device)}
            if is_new := not self.settings_file.exists():
                if resume:
                    log.info("%s holds no run to resume, so one starts now", self.path)
                write_json(self.settings_file, {"format_version": FORMAT_VERSION, **settings, **now})
            elif changes := _changes(self.settings(), now):
                log.warning("The result may differ from an unbroken run's, because %s", changes)
            try:
                yield
            except BaseException:
                for folder in self.path.glob("seed-*"):
                    with suppress(OSError):  # Only an empty one goes, which a failed first save leaves.
                        folder.rmdir()
                if is_new and self._content() == {_SETTINGS}:  # Nothing was saved, so the next try may have the folder.
                    self.settings_file.unlink()
                raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training in this folder. The lock ends with the process, however that ends."""
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another process is training in {self.path}") from None
        with lock:
            yield

    def _require_no_other_run(self, settings: Mapping[str, Any], resume: bool) -> None:
        if resume and self.settings_file.exists():
            stored = self.settings()
            if recipe := self.recipe():
                stored["recipe"] = asdict(recipe)
            if changes := _changes(*json.loads(json.dumps([stored, settings]))):
                advice = "Repeat them, or train again in a new folder"
                raise ValueError(f"The run in {self.path} was started with other settings: {changes}. {advice}")
        elif self.path.exists() and (not self.path.is_dir() or self._content()):
            can_resume = settings.get("command") == "train" and self.settings_file.exists()
            hint = ", or go on with --resume" if can_resume else ""
            raise FileExistsError(f"{self.path} is already in use: choose a new or empty folder for the run{hint}")

    def _content(self) -> set[str]:
        """The names in the folder, without those that a run can leave before it starts."""
        return {each.name for each in set(self.path.iterdir()) - set(staging_folders(self.settings_file))} - {_LOCK}


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """In words, each entry of `now` that was different `before`."""
    changes = []
    for key, value in now.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            changes.append(_changes(before[key], value))
        elif value != before.get(key):
            changes.append(f"{key} was {before.get(key)!r} and is now {value!r}")
    return "; ".join(filter(None, changes))


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # Run from a checkout, without being installed.
        return None
