"""Merges rows of a benchmark run into the recorded results, and renews the manual's tables and the README's chart.

python -m experiments.record runs/benchmark.json arxiv-gat arxiv-gcn
"""

import argparse
from pathlib import Path

from experiments import chart
from experiments.benchmark import report
from experiments.benchmark.__main__ import select

PAGE, HEADING = chart.CHECKOUT / "docs/benchmarks.md", "\n## Results\n\n"


def without_checkout(row: report.Record) -> report.Record:
    """The manual is about this version alone."""
    contenders = {name: found for name, found in row["contenders"].items() if name != "checkout"}
    targets = [target for target in row["targets"] if "checkout" not in target["peers"]]
    return row | {"contenders": contenders, "targets": targets, "met": report.all_met(targets)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="a results file of the benchmark")
    parser.add_argument("cases", nargs="*", help="names, patterns or groups (default: all that the file has)")
    options = parser.parse_args(arguments)
    try:
        new = report.read(options.file)
    except (OSError, ValueError) as error:
        parser.error(f"can't use {options.file}: {error}")
    names = [case.name for case in select(options.cases, "cpu") if case.name in new["cases"]]
    if not names:
        parser.error(f"{options.file} has no such case at full size")
    for name in names:
        row = new["cases"][name]
        run = {key: value for key, value in new["runs"][row["run"]].items() if key != "checkout"}
        report.update(chart.RESULTS, name, without_checkout(row), run)

    results = report.read(chart.RESULTS)
    tables = report.markdown(results).replace("\n## ", "\n### ")
    PAGE.write_text(f"{PAGE.read_text('utf-8').partition(HEADING)[0]}{HEADING}{tables}\n", "utf-8")
    chart.save(results, chart.CHART)
    print(f"Recorded {', '.join(names)}")


if __name__ == "__main__":
    main()
