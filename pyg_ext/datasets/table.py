"""A delimited text file as columns of text, with the row numbers that a spreadsheet would show."""

import csv
import logging
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from pyg_ext.datasets.files import DatasetError

# A tie goes to the earlier one: cells often hold commas, and seldom tabs.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 100
_CELLS_PER_PIECE = 1 << 18

log = logging.getLogger(__name__)

_Row = tuple[int, list[str]]


def fold(text: str) -> str:
    """`text` without the differences that people do not mean: case, spacing and Unicode forms."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_position(column: str | int) -> bool:
    return bool(re.fullmatch(r"-?\d{1,9}", str(column).strip()))


def listed(items: Sequence[str], most: int = 12) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def quoted(text: str) -> str:
    """A user's text for a message: short, and with control characters spelled out."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


@dataclass(frozen=True)
class Column:
    """Row `i` holds `texts[codes[i]]`. The texts are stripped, and in the order of their first rows."""

    table: "Table"
    position: int
    texts: list[str]
    codes: np.ndarray

    @property
    def title(self) -> str:
        return self.table.title(self.position)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

    def error(self, code: int, problem: str) -> DatasetError:
        """An error about `texts[code]`, at the first row that holds it."""
        row = self.table.rows[int(np.argmax(self.codes == code))]
        return DatasetError(f"{self.table.path}, row {row}, {self.title}: {quoted(self.texts[code])} {problem}")


@dataclass(frozen=True)
class Table:
    """`names` are empty where there is no header, and `rows` holds each data row's number in the file."""

    path: Path
    separator: str
    names: list[str]
    rows: Sequence[int]
    # Each column's cells, joined by NUL in long pieces: a Python string for each would take ten times the memory.
    pieces: list[list[str]]

    def title(self, position: int) -> str:
        return f"column {quoted(self.names[position]) if self.names[position] else position + 1}"

    def column(self, position: int) -> Column:
        numbering: dict[str, int] = defaultdict(count().__next__)
        cells = chain.from_iterable(piece.split("\0") for piece in self.pieces[position])
        codes = np.fromiter(map(numbering.__getitem__, map(str.strip, cells)), np.int32, len(self.rows))
        return Column(self, position, list(numbering), codes)

    def find(self, wanted: str | int, option: str) -> int:
        """The position of a column, given its name or its number (1 is the first, -1 the last)."""
        wanted, width = str(wanted).strip(), len(self.names)
        named = [at for at, name in enumerate(self.names) if name and fold(name) == fold(wanted)]
        named = [at for at in named if self.names[at] == wanted] or named
        if len(named) > 1:
            numbers = " or ".join(str(at + 1) for at in named)
            raise DatasetError(f"{self.path} has several columns {quoted(wanted)}: give {option} as {numbers}")
        if named:
            return named[0]
        if is_position(wanted) and 1 <= abs(number := int(wanted)) <= width:
            return number - 1 if number > 0 else width + number
        names = f"one of {listed([quoted(name) for name in self.names if name])}, or " if any(self.names) else ""
        raise DatasetError(
            f"{self.path} has no column {quoted(wanted)}: give {option} as {names}a position from 1 to {width} "
            "(-1 is the last)"
        )


def read_table(path: Path, is_header: Callable[[list[str]], bool] | None) -> Table:
    """Read a UTF-8 file. `is_header` tells the header from a title above it; `None` says that there is no header."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start = list(islice(file, _SAMPLE_ROWS))
            separator = _separator(start)
            lines = chain(start, file)
            rows = _rows(path, map(str.strip, lines) if separator == " " else lines, separator)
            return _table(path, separator, rows, is_header)
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text: unpack it, or save it as 'CSV UTF-8'") from error


def _separator(lines: list[str]) -> str:
    """The separator that splits the most lines into the same number of cells; a space only if none fits."""

    def agreeing(separator: str) -> float:
        try:
            widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        except csv.Error:  # With the wrong separator, a wide row is one overlong cell.
            return 0
        split = Counter(width for width in widths if width > 1)
        return max(split.values()) if split and 2 * split.total() >= len(widths) else 0

    lines = [line for line in lines if line.strip() and not line.startswith("# ")]
    best = max(_SEPARATORS, key=agreeing)
    return best if agreeing(best) or not agreeing(" ") else " "


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[_Row]:
    """The rows that hold anything. pandas' parser would pad a short row, and so hide cells that have shifted."""
    number = 0
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1):
            text = "".join(cells)
            if "\0" in text:
                raise DatasetError(f"{path}, row {number}: there is a NUL character; save the file as 'CSV UTF-8'")
            if text.strip():
                yield number, cells
    except csv.Error as error:
        raise DatasetError(f"{path}, row {number + 1}: {error}; check this row's quotation marks") from error


def _table(path: Path, separator: str, rows: Iterator[_Row], is_header: Callable[[list[str]], bool] | None) -> Table:
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise DatasetError(f"{path} is empty")
    start = _first_row(sample, separator, is_header)
    if start:
        log.info("%s: skipped the text above row %d", path, sample[start][0])
    names = [name.strip() for name in sample[start][1]] if is_header else []
    sample = sample[start + bool(is_header) :]
    if not sample:
        raise DatasetError(f"{path} has no rows below its header")
    width = _width(names, sample)
    names = (names + [""] * width)[:width]

    numbers, pieces = array("q"), [list[str]() for _ in names]
    rows = chain(sample, rows)
    while flat := _flatten(path, islice(rows, _CELLS_PER_PIECE // width + 16), width, numbers):
        for position, column in enumerate(pieces):
            column.append("\0".join(flat[position::width]))
    while not names[-1] and not any(piece.replace("\0", "").strip() for piece in pieces[-1]):
        del names[-1], pieces[-1]  # Separators at the end of each row.
    if len(names) < 2:
        raise DatasetError(f"{path} has one column: separate at least two by commas, semicolons, tabs, bars or spaces")
    return Table(path, separator, names, numbers, pieces)


def _first_row(sample: list[_Row], separator: str, is_header: Callable[[list[str]], bool] | None) -> int:
    """Where the table starts. With no header to go by, only comments are skipped: anything else may be data."""
    if is_header is None:
        return next((at for at, (_, cells) in enumerate(sample) if not separator.join(cells).startswith("# ")), 0)
    filled = [[fold(cell) for cell in cells if cell.strip()] for _, cells in sample]
    several = [at for at, cells in enumerate(filled) if len(cells) > 1]
    width = _commonest_width(sample)
    fitting = [at for at in several if len(filled[at]) <= width <= len(sample[at][1]) + 1]
    return next(chain((at for at in fitting + several if is_header(filled[at])), fitting, several), 0)


def _commonest_width(sample: list[_Row]) -> int:
    return Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]


def _width(names: list[str], sample: list[_Row]) -> int:
    """The number of cells in a data row. It may differ from the header's by separators at the end."""
    width = _commonest_width(sample)
    unnamed_data = any(cell.strip() for _, cells in sample for cell in cells[len(names) :])
    return len(names) if names and (any(names[width:]) or unnamed_data) else width


def _flatten(path: Path, rows: Iterator[_Row], width: int, numbers: "array[int]") -> list[str]:
    flat: list[str] = []
    for number, cells in rows:
        if len(cells) != width:
            short = "Is the file cut off? Empty cells need separators too"
            advice = "Quote text that holds the separator" if len(cells) > width else short
            raise DatasetError(
                f"{path}, row {number}: expected {width} cells, found {len(cells)}, from {quoted(cells[0])}. {advice}"
            )
        numbers.append(number)
        flat += cells
    return flat
