"""Progress and errors on stderr, results on stdout."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

_SECONDS_BETWEEN_LINES = 2.0


def _console(stderr: bool = False) -> Console:
    # Paths and names are the user's text: rich must not read markup or emoji codes in them.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def is_speaker() -> bool:
    """Of the processes that torchrun starts, only rank 0 shows more than its own errors."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's notes, and end an expected failure with one line and exit status 1."""
    from torch import OutOfMemoryError

    from pyg_ext.datasets import DatasetError

    log, handler = logging.getLogger("pyg_ext"), _NoteHandler()
    log.setLevel(logging.INFO if is_speaker() else logging.ERROR)
    log.addHandler(handler)
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly when a reader such as `head` has left.
    except (DatasetError, FloatingPointError, MemoryError, OSError, OutOfMemoryError, ValueError) as error:
        where = "" if is_speaker() else f" on rank {os.environ['RANK']}"
        note(f"Error{where}: {' '.join(str(error).splitlines()) or type(error).__name__}")
        raise typer.Exit(1) from error
    finally:
        log.removeHandler(handler)


@contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Gives `update(done, total, text)`: a bar on a terminal, and elsewhere a line every few seconds."""
    if not is_speaker():
        yield lambda done, total, text: None
        return
    console = _console(stderr=True)
    if console.is_interactive:
        columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("Starting", total=None)
            yield lambda done, total, text: bar.update(task, completed=done, total=total, description=text)
        return

    last_line = -math.inf

    def update(done: int, total: int, text: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            note(f"{done / total:4.0%} {text}")

    yield update


def note(text: str) -> None:
    typer.echo(text, err=True)


def print_json(content: Mapping[str, Any]) -> None:
    typer.echo(json.dumps(content))


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], footnote: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = _console()
    console.print(title, style="bold")
    console.print(table)
    if footnote:
        console.print(footnote, style="dim", end="\n\n")
