"""The README's chart: one layer's time and memory beside the peers, from the benchmark's results.

python -m experiments.chart
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.benchmark import report

CHECKOUT = Path(__file__).parents[1]
RESULTS, CHART = CHECKOUT / "experiments/results/benchmark-cpu.json", CHECKOUT / "docs/chart.png"
CASES = ("arxiv-gat", "arxiv-gcn")
MEASURES = {"seconds": ("time", "ms", "faster"), "bytes": ("extra memory", "MB", "less")}
BASELINES = "pyg", "best"
OURS, PEER, INK, FAINT = "#0969da", "#b6bec8", "#1f2328", "#59636e"


class Bar(NamedTuple):
    name: str
    value: float
    label: str
    ours: bool


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 5 else 1}f}×"


def bars(case: report.Record, measure: str) -> list[Bar]:
    """Every contender that ran and gave the same outputs, the fastest first."""
    sound = {name: found for name, found in case["contenders"].items() if found.get("equal") and measure in found}
    drawn = []
    for name, found in sorted(sound.items(), key=lambda item: item[1]["seconds"]):
        value, ours = found[measure] * report.UNITS[measure], name == "ours"
        label = f"{report.number(value)} {MEASURES[measure][1]}"
        if ours:
            label += ", " + ", ".join(
                f"{times(sound[peer][measure] / found[measure])} {MEASURES[measure][2]} than {report.TITLES[peer]}"
                for peer in BASELINES
                if peer in sound
            )
        elif "variant" in found:
            label += f" ({found['variant']})"
        drawn.append(Bar("pyg_ext" if ours else report.TITLES[name], value, label, ours))
    return drawn


def description(results: report.Record) -> str:
    """The chart in words. The picture carries it, so that a test can tell when the results have moved on."""
    return "\n".join(
        f"{case['work']}, {bar.name}: {bar.label}"
        for case in map(results["cases"].get, CASES)
        for measure in MEASURES
        for bar in bars(case, measure)
    )


def draw_bars(axes: Axes, row: list[Bar]) -> None:
    drawn = axes.barh([bar.name for bar in row], [bar.value for bar in row], 0.7, color=PEER)
    labels = axes.bar_label(drawn, [bar.label for bar in row], padding=4, color=INK)
    for bar, *parts in zip(row, drawn, labels, axes.get_yticklabels(), strict=True):
        if bar.ours:
            for part in parts:
                part.set_color(OURS)
            for text in parts[1:]:
                text.set_fontweight("bold")
    axes.set(xticks=[], ylim=(len(row) - 0.5, -0.5))
    axes.margins(x=0.3)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: report.Record) -> Figure:
    cases = [results["cases"][name] for name in CASES]
    # The background is opaque, so the chart reads the same on a dark page.
    figure = Figure(figsize=(10.5, 4.2), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.07, rect=(0, 0.01, 1, 0.97))
    heights = [len(bars(case, "seconds")) for case in cases]
    grid = figure.subplots(len(cases), len(MEASURES), sharex="col", height_ratios=heights, width_ratios=(4, 3))
    for case, row in zip(cases, grid, strict=True):
        for (measure, (title, *_)), axes in zip(MEASURES.items(), row, strict=True):
            draw_bars(axes, bars(case, measure))
            axes.set_title(f"{case['work']}: {title}", loc="left", fontsize=10.5, fontweight="bold", color=INK)
    hardware = "; ".join(dict.fromkeys(results["runs"][case["run"]]["hardware"] for case in cases))
    note = f"One layer, forward and backward, on ogbn-arxiv's graph with random float32 features. {hardware}."
    if any("best" in case["contenders"] for case in cases):
        note += (
            "\nPyG at its best is the fastest of eager and compiled, on one thread and on all, with freed pages kept."
        )
    figure.supxlabel(note, fontsize=9, color=FAINT)
    return figure


def save(results: report.Record, file: Path) -> None:
    draw(results).savefig(file, dpi=180, metadata={"Description": description(results)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a results file of the benchmark")
    parser.add_argument("--out", type=Path, default=CHART)
    options = parser.parse_args()
    try:
        results = report.read(options.results)
    except (OSError, ValueError) as error:
        parser.error(f"can't use {options.results}: {error}")
    if missing := [name for name in CASES if name not in results["cases"]]:
        parser.error(f"{options.results} lacks the cases {', '.join(missing)}")
    save(results, options.out)


if __name__ == "__main__":
    main()
