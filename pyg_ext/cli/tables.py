"""The table that each command ends with."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean, stdev
from typing import TYPE_CHECKING

from pyg_ext.cli.display import print_table

if TYPE_CHECKING:
    from pyg_ext.training import Summary
    from pyg_ext.training.demo import Comparison
    from pyg_ext.training.minmax import Result


def print_summary(summary: Summary) -> None:
    published = [] if summary.published is None else [summary.published]
    row = [summary.model.upper(), str(len(summary.seeds))]
    unit, scale, digits = ("", 1, 3) if summary.metric == "RMSE" else (" in %", 100, 1)
    for scores in (summary.valid, summary.test, published):
        row.append(_mean_and_spread([scale * score for score in scores], digits))
    print_table(
        f"{summary.dataset}: {summary.metric}{unit}, at the best validation epoch",
        ["Model", "Seeds", "Validation", "Test", "Published", "Epoch"],
        [[*row, _milliseconds(summary.seconds_per_epoch)]],
    )


def print_comparisons(title: str, comparisons: Sequence[Comparison]) -> None:
    rows = []
    for each in comparisons:
        for library, side in [("PyG", each.stock), ("pyg_ext", each.ours)]:
            figures = _milliseconds(side.seconds), f"{side.peak_bytes / 1e6:.1f} MB", f"{side.accuracy:.1%}"
            rows.append([f"{each.model}, {library}", *figures, ""])
        rows[-1][-1] = f"{each.output_difference:.0e}, {each.gradient_difference:.0e}"
        ratios = each.stock.seconds / each.ours.seconds, each.stock.peak_bytes / each.ours.peak_bytes
        rows.append(["  PyG / pyg_ext", *(f"{ratio:.1f}x" for ratio in ratios), "", ""])
    print_table(
        title,
        ["Model", "Time", "Peak memory", "Test accuracy", "Agreement"],
        rows,
        "Time and memory are for one forward and backward pass through two layers, with the same trained "
        "weights. PyG is untuned here: compiled, and with malloc tuned, it can be much faster. Agreement is "
        "the largest relative difference from PyG's outputs, and from its gradients.",
    )


def print_minmax(result: Result, published: tuple[float, float]) -> None:
    rows = [
        ["15 to 24, minimum", f"{result.error_min:.3%}", f"{published[0]:.2%}"],
        ["15 to 24, maximum", f"{result.error_max:.3%}", f"{published[1]:.2%}"],
        *([f"{int(length):,}, both", f"{error:.3%}", ""] for length, error in result.error_by_length.items()),
    ]
    print_table(
        f"Pointer network on min/max: {result.recipe} recipe, seed {result.seed}",
        ["Length, query", "Wrong position", "Published"],
        rows,
        f"Trained on lengths 5 to 14. Loss on {result.sequences:,} sequences of 15 to 24: {result.valid_loss:.3g}.",
    )


def _mean_and_spread(values: Sequence[float], digits: int) -> str:
    if not values:
        return "none"
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{mean(values):.{digits}f}{spread}"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
