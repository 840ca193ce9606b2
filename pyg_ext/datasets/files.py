"""What every reader shares: its error, the user's cache folder, and files that appear whole or not at all."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock


class DatasetError(Exception):
    """A data set is unknown, can't be downloaded, or has a file that is not what it should be."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyg_ext"


def create_once(path: Path, create: Callable[[Path], None]) -> None:
    """Unless `path` exists, have `create` make a file or folder of that name aside, and then move it into place.

    Of several processes that need it, such as the ranks of a job, one creates it while the others wait.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, staging = (path.with_name(f".{path.name}.{suffix}") for suffix in ("lock", "partial"))
    with FileLock(lock):
        if not path.exists():
            shutil.rmtree(staging, ignore_errors=True)  # A killed process leaves it.
            staging.mkdir()
            try:
                create(staging / path.name)
                for written in filter(Path.is_file, staging.rglob("*")):
                    with written.open("r+b") as file:
                        os.fsync(file.fileno())
                (staging / path.name).rename(path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):  # Only now is this safe: whoever still waits for the lock will find `path`.
        lock.unlink()
