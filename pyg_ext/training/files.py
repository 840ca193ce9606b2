"""Files that appear whole or not at all, and errors that name the file."""

import io
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL = ".partial-"  # before the name of a file that is being written


def require_writable(folder: Path) -> None:
    """Raise `OSError` unless files can be written in `folder`, which need not exist yet. Nothing is left behind."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    with naming_failures(folder), tempfile.TemporaryFile(dir=nearest) as probe:
        probe.write(b"\0")  # A full disk still takes an empty file.


def require_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists: choose a new file")
    require_writable(path.parent)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """The system's error for a failed write names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        raise type(error)(f"Can't write to {path}: {error.strerror}") from error


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A buffer that becomes the file `path` if the block succeeds."""
    # Given the file itself, torch.save would hide a full disk or Ctrl-C behind a RuntimeError.
    buffer = io.BytesIO()
    yield buffer
    partial = path.with_name(PARTIAL + path.name)
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(buffer.getvalue())
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def reading(path: Path, advice: str = "") -> Iterator[BinaryIO]:
    """The open file. A damaged one can raise anything, so a failure in the block becomes a `ValueError`."""
    with path.open("rb") as file:
        try:
            yield file
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(f"{path} is damaged, or is not the file that pyg-ext wrote{advice}") from error


def is_out_of_memory(error: Exception) -> bool:
    torchs_words = ("out of memory", "can't allocate memory")  # on a GPU, and on a CPU
    is_torchs = isinstance(error, RuntimeError) and any(words in str(error) for words in torchs_words)
    return is_torchs or isinstance(error, MemoryError)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with writing(path) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as file:
        return {**json.load(file)}
