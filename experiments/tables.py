"""What the experiments on related tables share: their arguments, and reading an archive."""

import argparse
import zipfile
from pathlib import Path, PurePosixPath

import pandas as pd

from pyg_ext.training.runs.files import require_new_file


def arguments(description: str, seeds: int, epochs: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if min(args.seeds, args.epochs) < 1:
        raise ValueError("--seeds and --epochs must be at least 1")
    require_new_file(args.out)
    return args


def read_table(archive: Path, name: str) -> pd.DataFrame:
    """The CSV file `name`, from any folder of a zip archive. Ergast writes a gap as `\\N`."""
    try:
        with zipfile.ZipFile(archive) as files:
            found = [each for each in files.namelist() if PurePosixPath(each).name == name]
            if len(found) != 1:
                raise ValueError(f"it has {len(found)} files of that name")
            with files.open(found[0]) as file:
                return pd.read_csv(file, na_values=r"\N", low_memory=False)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"Can't read {name} in {archive}: {error}") from error
