"""The options of `train` that read a user's own files."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

Command = TypeVar("Command", bound=Callable[..., None])

# Name: type, placeholder and help. The names are `read_graph`'s, except for `no_header`.
_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "edges": (Path, "FILE", "A CSV file with a row for each edge."),
    "nodes": (Path, "FILE", "A CSV file with a row for each node."),
    "label": (str, "COLUMN", "The classes to learn: a name, or a position (1 is the first, -1 the last)."),
    "directed": (bool, None, "Let only the target of each edge see its source."),
    "no_header": (bool, None, "Neither file names its columns."),
    "id": (str, "COLUMN", "The node ids. Default: the column called id, else the first."),
    "source": (str, "COLUMN", "Where edges start. Default: the column called source, else the first."),
    "target": (str, "COLUMN", "Where edges end. Default: the column called target, else the second."),
    "ignore": (list[str], "COLUMN", "Keep this column out of the features. May be repeated."),
    "unlabelled": (str, "TEXT", "A label, such as NA, that stands for an empty one."),
    "decimal": (Literal[".", ","], "MARK", "The decimal mark (. or ,) for columns that leave it open."),
    "split_seed": (int, "N", "Fixes which labelled nodes are held out. Default: 0."),
}
_REQUIRED = ("edges", "nodes", "label")


def with_file_flags(command: Command) -> Command:
    """Show typer these flags, which arrive in the command's `**` parameter."""
    *own, rest = inspect.signature(command).parameters.values()
    for name, (kind, metavar, text) in _FLAGS.items():
        option = Option(_flag(name), metavar=metavar, help=text, rich_help_panel="Your own graph")
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = inspect.Signature([*own, rest])  # type: ignore[attr-defined]
    return command


def take_file_flags(flags: dict[str, Any], dataset: str | None) -> dict[str, Any]:
    """Remove these flags from `flags`, and return `read_graph`'s arguments: none for a published data set."""
    given = {name: value for name in _FLAGS if (value := flags.pop(name)) not in (None, [])}
    if dataset is not None:
        if given:
            raise ValueError(
                f"{_flag(next(iter(given)))} is for your own files: leave it out, or leave out {dataset!r}"
            )
        return {}
    if missing := [_flag(name) for name in _REQUIRED if name not in given]:
        raise ValueError(f"Name a data set, or give --edges, --nodes and --label (missing: {', '.join(missing)})")
    header = not given.pop("no_header", False)
    return {**given, "header": header}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
