"""The min/max task: the published run, and the `sharp` recipe on seeds 0 to 4, with the first run's figure.

python experiments/minmax.py
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pyg_ext.cli.errors import reporting
from pyg_ext.training import minmax
from pyg_ext.training.runs.files import require_new_file, write_json
from pyg_ext.training.runs.folder import environment

RUNS = [("reference", minmax.PUBLISHED_SEED), *(("sharp", seed) for seed in range(5))]


@reporting()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "minmax.json")
    require_new_file(out := parser.parse_args().out)
    out.parent.mkdir(parents=True, exist_ok=True)

    columns = ["Recipe", "Seed", "Minimum, 15 to 24", "Maximum, 15 to 24", *(f"{n:,}" for n in minmax.LONG_LENGTHS)]
    print_row(columns)
    print_row(["---"] * len(columns))
    runs = []
    for recipe, seed in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            result = minmax.run(recipe, seed, folder)
            if not runs:
                shutil.copyfile(result.figure, out.with_suffix(".png"))
        errors = [result.error_min, result.error_max, *result.error_by_length.values()]
        print_row([f"`{recipe}`", str(seed), *(f"{error:.3%}" for error in errors)])
        runs.append(replace(result, figure=None).as_dict())
    write_json(out, {"environment": environment(), "runs": runs})


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
