"""Reading and writing the files of a run, with errors that name the file and the cause."""

import json
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pyg_ext.atomic import staged

# What code raises when it is given other content than it expects.
_WRONG_CONTENT = (AttributeError, LookupError, TypeError, ValueError, pickle.UnpicklingError)
# torch raises RuntimeError for everything, so only its words tell the causes apart.
_TORCH_WRONG_CONTENT = ("PytorchStreamReader failed", "Error(s) in loading state_dict")
_TORCH_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")  # GPU, Unix, Windows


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
        raise type(error)(f"Can't write to {path}: {error.strerror or error}") from error


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the name `path` if the block succeeds."""
    with naming_failures(path), staged(path) as aside, aside.open("wb") as file:
        yield file


@contextmanager
def reading(path: Path, advice: str = "") -> Iterator[BinaryIO]:
    """The open file. A failure in the block that its content caused becomes a `ValueError` that names it."""
    with path.open("rb") as file:
        try:
            yield file
        except Exception as error:
            if isinstance(error, OSError):
                raise type(error)(f"Can't read {path}: {error.strerror or error}") from error
            if isinstance(error, _WRONG_CONTENT) or _torch_says(error, _TORCH_WRONG_CONTENT):
                raise ValueError(f"{path} is damaged, or is not the file that pyg-ext wrote{advice}") from error
            raise


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _torch_says(error, _TORCH_OUT_OF_MEMORY)


def _torch_says(error: Exception, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with writing(path) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as file:
        return {**json.load(file)}
