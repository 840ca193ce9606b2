"""The `pyg-ext` command. Each subcommand imports torch only when it runs, so that `--help` is quick."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from pyg_ext.cli import data, display, tables
from pyg_ext.cli.own_graph import take_file_flags, with_file_flags
from pyg_ext.cli.recipe_flags import apply_flags, with_recipe_flags

app = typer.Typer(
    help="Fused graph convolution and attention for PyTorch Geometric.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the table.")]


@app.command()
def demo(device: Device = "cpu") -> None:
    """Train GCN and GAT on a generated graph and measure them beside PyG's; then a pointer network."""
    with display.reporting():
        from pyg_ext.training import demo, minmax
        from pyg_ext.training.devices import describe, resolve_device

        where, data = resolve_device(device), demo.demo_graph()
        comparisons = [demo.compare(data, recipe, where, display.note) for recipe in demo.RECIPES]
        graph = f"{data.num_nodes:,} nodes, {data.num_edges:,} edges"
        tables.print_comparisons(f"\nA generated graph ({graph}) on {describe(where)}", comparisons)
        tables.print_minmax(minmax.run("reference", long_sequences=0), minmax.PUBLISHED_ERRORS)


@app.command()
@with_recipe_flags
@with_file_flags
def train(
    dataset: Annotated[
        str | None, Argument(help="cora, citeseer, pubmed, an OGB set such as ogbn-arxiv, or synthetic.")
    ] = None,
    model: Annotated[Literal["gcn", "gat"], Option(help="The model to train.")] = "gcn",
    recipe: Annotated[Literal["paper", "tuned"], Option(help="The published settings, or our best.")] = "paper",
    seeds: Annotated[int, Option(min=1, metavar="N", help="Train N times, with seeds 0 to N-1.")] = 1,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="The data folder. Default: $PYG_EXT_DATA, else ./datasets.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save the run in this new or empty folder.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out; repeat its other options.")] = False,
    device: Device = "cpu",
    json: Json = False,
    num_nodes: data.NumNodes = None,
    num_edges: data.NumEdges = None,
    num_features: data.NumFeatures = None,
    num_classes: data.NumClasses = None,
    **flags: Any,
) -> None:
    """Train on a published data set, downloading it if needed, on a generated graph, or on your own CSV files."""
    with display.reporting(), ExitStack() as stack:
        from pyg_ext import datasets
        from pyg_ext.training import Epoch, ranks, recipe_for, run_experiment
        from pyg_ext.training.devices import resolve_device

        files = take_file_flags(flags, dataset)
        sizes = data.synthetic_sizes(
            dataset, num_nodes=num_nodes, num_edges=num_edges, num_features=num_features, num_classes=num_classes
        )
        where = stack.enter_context(ranks.joined(resolve_device(device)))
        if dataset is not None:
            dataset = data.SYNTHETIC if sizes else datasets.canonical_name(dataset)
            settings = apply_flags(recipe_for(dataset, model, recipe), flags)
            ranks.require_sampling(settings)
            start = partial(
                run_experiment, dataset, data.named_data(dataset, root, sizes, settings, where), source=sizes
            )
        else:
            from pyg_ext.datasets.own_graph import read_graph
            from pyg_ext.training import own_graph
            from pyg_ext.training.runs import unused_folder

            if recipe != "paper" or (resume and not out):
                raise ValueError("--resume needs --out" if recipe == "paper" else "--recipe is for published data sets")
            graph, out = read_graph(**files), out or unused_folder("own-graph")
            settings = apply_flags(own_graph.default_recipe(graph, model), flags)
            start = partial(own_graph.train, graph)
        with display.progress() as update:

            def on_epoch(seed: int, epoch: Epoch) -> None:
                text = f"seed {seed}, epoch {epoch.number}: loss {epoch.train_loss:.3f}"
                text += "" if epoch.valid is None else f", valid {epoch.valid:.3f}"
                update(seed * settings.epochs + epoch.number, seeds * settings.epochs, text)

            summary = start(settings, range(seeds), device=where, out=out, resume=resume, on_epoch=on_epoch)
        if not display.is_speaker():
            return
        if json:
            display.print_json(asdict(summary))
        else:
            tables.print_summary(summary)
        if out:
            display.note(f"Saved the run in {out}")


@app.command()
def predict(
    run: Annotated[Path, Argument(help="The folder of a run on your own graph.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new CSV file.")] = Path("predicted.csv"),
    device: Device = "cpu",
) -> None:
    """Write id,label,confidence for every node of the graph that a run was trained on."""
    with display.reporting():
        from pyg_ext.training import own_graph

        out = own_graph.unused_file(out)
        predictions = own_graph.predict(run, device)
        predictions.write(out)
        display.note(f"Saved {len(predictions.ids):,} predictions in {out}")


@app.command()
def minmax(
    recipe: Annotated[
        Literal["reference", "sharp"], Option(help="The published recipe, or our most accurate.")
    ] = "reference",
    seed: Annotated[int, Option(metavar="N", help="The default repeats the published run.")] = 1273,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new or empty folder for the run. Default: one under ./runs.")
    ] = None,
    json: Json = False,
) -> None:
    """Train a pointer network to find the minimum and maximum of a sequence, and draw its attention."""
    with display.reporting():
        from pyg_ext.training import minmax
        from pyg_ext.training.runs import unused_folder

        with display.progress() as update:
            result = minmax.run(recipe, seed, out or unused_folder("minmax"), on_step=update)
        if json:
            display.print_json(result.as_dict())
        else:
            tables.print_minmax(result, minmax.PUBLISHED_ERRORS)
        display.note(f"Saved the figure as {result.figure}")


def main() -> None:
    app(prog_name="pyg-ext")
