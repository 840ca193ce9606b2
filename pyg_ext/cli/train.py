"""`pyg-ext train`. It refuses what it can before it imports torch, and the rest before it reads the data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pyg_ext.cli import display, tables
from pyg_ext.cli.data_flags import FILE_FLAGS, SIZE_FLAGS, file_arguments, synthetic_sizes
from pyg_ext.cli.flags import Device, Json, given, spelled, with_flags
from pyg_ext.cli.recipe_flags import RECIPE_FLAGS, apply_flags, require_few_repeats
from pyg_ext.cli.startup import import_libraries
from pyg_ext.datasets.catalog import respelled
from pyg_ext.training.recipes.catalog import RECIPES, recipe_for
from pyg_ext.training.recipes.recipe import ATTENTION_FIELDS, ModelName, Recipe
from pyg_ext.training.recipes.requirements import require_applicable, subject_of

if TYPE_CHECKING:
    from pyg_ext.training import Epoch, Summary


@with_flags(FILE_FLAGS, SIZE_FLAGS, RECIPE_FLAGS)
def train(
    dataset: Annotated[
        str | None, Argument(help="cora, citeseer, pubmed, an OGB set such as ogbn-arxiv, or synthetic.")
    ] = None,
    model: Annotated[ModelName, Option(help="The model to train.")] = "gcn",
    recipe: Annotated[Literal["paper", "tuned"], Option(help="The published settings, or our best.")] = "paper",
    seeds: Annotated[int, Option(min=1, max=10**6, metavar="N", help="Train N times, with seeds 0 to N-1.")] = 1,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="The data folder. Default: $PYG_EXT_DATA, else ./datasets.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save the run in this new or empty folder.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out: repeat its command.")] = False,
    device: Device = "cpu",
    json: Json = False,
    **flags: Any,
) -> None:
    """Train on a published data set such as cora or ogbn-arxiv, on a generated graph, or on your own CSV files."""
    dataset = dataset and respelled(dataset)
    files, sizes = file_arguments(flags, dataset), synthetic_sizes(flags, dataset)
    settings = _settings(dataset, model, recipe, flags)
    if resume and out is None:
        raise ValueError("--resume needs --out")
    if not (resume and out and out.exists()):
        require_few_repeats(settings)

    import_libraries()
    from pyg_ext.training import ranks
    from pyg_ext.training.devices import resolve_device
    from pyg_ext.training.runs.folder import OWN_GRAPH, RunFolder, run_settings, unused_folder

    with ranks.joined(resolve_device(device)) as where:
        folder = RunFolder(out or unused_folder("own-graph"))
        if stored := ranks.from_first(folder.recipe) if resume else None:
            settings = _resumed(stored, settings, dataset, flags)
        ranks.require_sampling(settings)
        if out or files:
            known = run_settings(dataset or OWN_GRAPH, settings, range(seeds), sizes)
            if files:  # The graph's digest is not known yet.
                del known["source"]
            ranks.from_first(partial(folder.require_usable, known, resume))
        if stored and display.is_speaker():
            display.note(f"Going on with the recipe in {folder.settings_file}")

        if dataset is None:
            from pyg_ext.datasets.own_graph import read_graph
            from pyg_ext.training import own_graph

            if stored:
                files["revision"] = ranks.from_first(partial(own_graph.stored_revision, folder))
            graph, out = read_graph(**files), out or unused_folder("own-graph")
            settings = settings if stored else apply_flags(own_graph.default_recipe(graph, model), flags)
            start = partial(own_graph.train, graph)
        else:
            from pyg_ext.training import run_experiment
            from pyg_ext.training.data import prepare_named, prepare_synthetic

            data = prepare_synthetic(sizes, settings, where) if sizes else prepare_named(dataset, root, settings, where)
            start = partial(run_experiment, dataset, data, source=sizes)
        summary = _watched(partial(start, device=where, resume=resume), settings, seeds, out)

    if display.is_speaker():
        if json:
            display.print_json(asdict(summary))
        else:
            tables.print_summary(summary)
        if out:
            display.note(f"Saved the run in {out}")


def _settings(dataset: str | None, model: ModelName, name: str, flags: dict[str, Any]) -> Recipe:
    """The recipe that the flags ask for. For a user's own files it is a stand-in, until they have been read."""
    if dataset is None and name != "paper":
        raise ValueError("--recipe is for published data sets")
    recipe = apply_flags(Recipe(model) if dataset is None else recipe_for(dataset, model, name), flags)
    require_applicable(recipe, subject_of(dataset))
    idle = [spelled(each) for each in given(flags, RECIPE_FLAGS) if each in ATTENTION_FIELDS]
    if idle and model != "gat" and display.is_speaker():
        display.note(f"Only --model gat uses {', '.join(idle)}")
    return recipe


def _resumed(stored: Recipe, asked: Recipe, dataset: str | None, flags: dict[str, Any]) -> Recipe:
    """A run's own recipe takes the place of the defaults, which may have changed since it began.

    What the command line does say stays in the result, so that the run's folder refuses a contradiction.
    """
    for named in (each for key, each in RECIPES.items() if key[:2] == (dataset, asked.model)):
        with suppress(ValueError):  # The flags need not suit the other recipes.
            if apply_flags(named, flags) == stored:  # No default has changed, so --recipe must be the same too.
                return asked
    return apply_flags(replace(stored, model=asked.model), flags)


def _watched(start: Callable[..., "Summary"], recipe: Recipe, seeds: int, out: Path | None) -> "Summary":
    """Train, showing the progress."""
    with display.progress() as update:

        def on_epoch(seed: int, epoch: "Epoch") -> None:
            text = f"seed {seed}, epoch {epoch.number}: loss {epoch.train_loss:.3f}"
            text += "" if epoch.valid is None else f", valid {epoch.valid:.3f}"
            update(seed * recipe.epochs + epoch.number, seeds * recipe.epochs, text)

        try:
            return start(recipe, range(seeds), out=out, on_epoch=on_epoch)
        except KeyboardInterrupt:
            if out and display.is_speaker():
                display.note(f"Stopped. To go on, repeat the command with --out {out} --resume")
            raise
