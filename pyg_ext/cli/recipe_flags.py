"""A flag for every field of `Recipe`, made from the field's name, type and documentation."""

import inspect
import re
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Annotated, Any, TypeVar

from typer import Option

from pyg_ext.training.recipes import DEFAULT_BATCH_SIZE, Recipe

Command = TypeVar("Command", bound=Callable[..., None])

_OPTIONAL = {field.name for field in fields(Recipe) if field.default is None}


def with_recipe_flags(command: Command) -> Command:
    """Show typer these flags in place of the command's `**` parameter. One that is not given arrives as None."""
    *own, _ = inspect.signature(command).parameters.values()
    taken = {parameter.name for parameter in own}
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=_annotation(field.name, field.type),
        )
        for field in fields(Recipe)
        if field.name not in taken
    ]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return command


def apply_flags(recipe: Recipe, flags: dict[str, Any]) -> Recipe:
    """The recipe with the flags that were given. 0 stands for None in a field that allows it."""
    given = {name: value for name, value in flags.items() if value is not None}
    if given.get("fanout") == "0":
        given["fanout"] = None
    elif "fanout" in given:
        fanout = _counts(given["fanout"])
        given = {"num_layers": len(fanout), "batch_size": DEFAULT_BATCH_SIZE, **given, "fanout": fanout}
    given |= {name: None for name in _OPTIONAL if given.get(name) == 0}
    return replace(recipe, **given)


def _counts(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ValueError(f"--fanout takes a count for each layer, such as 15,10,5, got {text!r}") from None


def _annotation(name: str, kind: Any) -> Any:
    entry = re.search(rf"^( +){name}: (.*(\n\1 +.*)*)", Recipe.__doc__ or "", re.MULTILINE)
    text = " ".join(entry[2].split()).replace("`None`", "0").replace("`", "") if entry else ""
    if name == "fanout":
        kind = str
        text += f" For example 15,10,5, which by default also sets 3 layers and batches of {DEFAULT_BATCH_SIZE}."
    return Annotated[kind | None, Option(help=text, show_default=False, rich_help_panel="Changes to the recipe")]
