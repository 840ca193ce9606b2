"""What the text in a column means: numbers, dates or categories."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd

from pyg_ext.datasets.tables.table import Column, fold

# What R, pandas, databases and spreadsheets write for "no value", folded.
MISSING = frozenset(
    ["", "na", "n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-", "#n/a", "#div/0!", "#value!", "#ref!", "#num!"]
)
_NO_NUMBER = MISSING | {"none", "."}

# By decimal mark. Thousands are grouped by the other mark, a space or an apostrophe.
_NUMBER = {
    mark: re.compile(rf"[+-]?(([1-9]\d{{0,2}}([{other} '’]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|-?inf")
    for mark, other in {".": ",", ",": "."}.items()
}
_PLAIN = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_UNIT = re.compile("[$€£¥₹%]")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{4}|[a-z]{3,9} \d\d?, \d{4}")
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})")
# What databases write for "never" and "not yet".
_NO_DATE = re.compile(r"(\d\d?[-/. ]\w+[-/. ]|[a-z]+ \d\d?, )?(0000|0001|2999|9999)\b")
# Up to this many different texts, numbers among words are grades, such as 1, 2 and "3 or more".
_MOST_GRADES = 12


def categories(column: Column) -> tuple[np.ndarray, list[str]]:
    """The category of each of the column's texts, -1 for an empty one, and the categories' sorted keys."""
    # "Red." is "red", and pandas saves 3 as 3.0 in a column with gaps. But "J45.0" is another code than "J45".
    keys = [re.sub(r"^([+-]?\d+)\.0+$|(?<=\w)\.$", r"\1", fold(text)) or None for text in column.texts]
    codes, distinct = pd.factorize(np.array(keys, dtype=object), sort=True)
    return codes, list(distinct)


def quantities(column: Column, decimal: str | None, revision: int) -> np.ndarray | None:
    """Each of the column's texts as a number, NaN where it has none, or `None` if this is a column of text.

    Dates become seconds. `decimal` is the decimal mark to assume where the column itself leaves it open.
    """
    values = _plain_numbers(column)
    if values is None:
        texts = [fold(text) for text in column.texts]
        filled = np.array([text not in _NO_NUMBER for text in texts])
        values = _numbers(column, texts, filled, decimal)
        if np.isnan(values).all():
            if revision > 1:
                filled &= [not (_DATE.match(text) and _NO_DATE.match(text)) for text in texts]
            values = _dates(column, list(np.where(filled, np.array(texts, dtype=object), "")))
        counts, strays = column.counts(), filled & np.isnan(values)
        if 2 * counts[strays].sum() >= counts[filled].sum():
            return None
        if strays.any():
            if len(texts) <= _MOST_GRADES and counts[strays].min() > 1:
                return None
            raise column.error(
                int(strays.argmax()),
                "is unlike the numbers or dates in most of the column: correct it, empty it, or --ignore the column",
            )
    if np.isinf(values).any():
        raise column.error(int(np.isinf(values).argmax()), "is infinite: correct it, empty it, or --ignore the column")
    is_code = not np.any(values % 1 > 0) and any(re.fullmatch(r"0\d{2,}", text) for text in column.texts)
    return None if is_code else values


def are_amounts(texts: list[str]) -> bool:
    """Whether different texts are points on a scale, and not two states, a few grades or a numbering of classes."""
    texts = [_signed(_UNIT.sub("", fold(text)).replace("−", "-").strip()) for text in texts]
    numbers = [text for text in texts if _NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text)]
    count = len(numbers) + sum(bool(_DATE.match(text)) for text in texts)
    if count <= max(2, len(texts) / 2):
        return False
    if any(re.search(r"[.,]0*[1-9]", text) for text in numbers):
        return True
    whole = [float(text) for text in numbers if re.fullmatch(r"-?\d+(\.0*)?", text)]
    is_numbering = len(whole) == count and abs(min(whole)) <= 1 and max(whole) < 2 * count
    return count > _MOST_GRADES and not is_numbering


def _plain_numbers(column: Column) -> np.ndarray | None:
    """The quick way, for a column as programs write it."""
    texts = ["" if text.lower() in _NO_NUMBER else text for text in column.texts]
    with suppress(ValueError):
        values = np.array([text or "nan" for text in texts], dtype=object).astype(float)
        may_be_grouped = column.table.separator != "," and all(_NUMBER[","].fullmatch(text) for text in texts if text)
        joined = "".join(texts)
        if joined and "_" not in joined and not (may_be_grouped and "." in joined):
            return values
    return None


def _numbers(column: Column, texts: list[str], filled: np.ndarray, decimal: str | None) -> np.ndarray:
    """The reading, with decimal points or decimal commas, that explains the most cells."""
    units = Counter(_UNIT.findall("".join(texts)))
    unit = max(units, key=units.__getitem__, default="")
    texts = [_signed(text.replace(unit, "").replace("−", "-").replace("infinity", "inf").strip()) for text in texts]
    point, comma = (
        np.array([float(text.translate(_PLAIN[mark])) if _NUMBER[mark].fullmatch(text) else np.nan for text in texts])
        for mark in ".,"
    )
    read_by_point, read_by_comma = (column.counts()[filled & ~np.isnan(values)].sum() for values in (point, comma))
    if read_by_point != read_by_comma:
        return point if read_by_point > read_by_comma else comma
    smaller, larger = np.abs(point) < np.abs(comma), np.abs(point) > np.abs(comma)
    differ, sized = smaller | larger, np.abs(point) > 0
    # If one reading makes every number a thousand times larger, scaling removes the difference.
    if decimal or not differ.any() or smaller[sized].all() or larger[sized].all():
        return comma if decimal == "," else point
    code = int(differ.argmax())
    raise column.error(code, f"may be {point[code]:g} or {comma[code]:g}: pass --decimal . or --decimal ,")


def _signed(text: str) -> str:
    """Accountants write -5 as (5) or 5-."""
    return f"-{(match[1] or match[2]).strip()}" if (match := _NEGATIVE.fullmatch(text)) else text


def _dates(column: Column, texts: list[str]) -> np.ndarray:
    if not any(map(_DATE.match, texts)):
        return np.full(len(texts), np.nan)

    def seconds(order: str) -> np.ndarray:
        dates = [_DAY_AND_MONTH.sub(order, text, 1).upper() if _DATE.match(text) else None for text in texts]
        times = pd.to_datetime(dates, format="mixed", errors="coerce", utc=True)
        # In nanoseconds, pandas' default for the epoch, times end in the years 1677 and 2262.
        return np.asarray((times - pd.Timestamp(0, tz="UTC").as_unit("s")).total_seconds())

    day_first = seconds(r"\3-\2-\1")
    if not any(map(_DAY_AND_MONTH.match, texts)):
        return day_first
    month_first = seconds(r"\3-\1-\2")
    if (lead := np.isnan(month_first).sum() - np.isnan(day_first).sum()) != 0:
        return day_first if lead > 0 else month_first
    if (differ := (day_first < month_first) | (day_first > month_first)).any():
        raise column.error(
            int(differ.argmax()),
            "may have the day or the month first: write dates as 2024-01-31, or --ignore the column",
        )
    return day_first
