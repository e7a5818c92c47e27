"""The cells of a table as numbers, times and labels."""

import re
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

NO_VALUE = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?", "-")
_NO_LABEL = ("", "n/a", "#n/a", "nan", "?")
_MARKS = {ord(mark): None for mark in " '’\u00a0\u202f"} | {ord("−"): "-"}  # noqa: RUF001
_PLAIN = {mark: re.compile(rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?") for mark in ".,"}
_GROUPED = {
    mark: re.compile(rf"[-+−]?[1-9]\d{{0,2}}([{other} '’\u00a0\u202f]\d{{3}})+([{mark}]\d*)?")  # noqa: RUF001
    for mark, other in (".,", ",.")
}
CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[AP]M)?", re.IGNORECASE)
DATE = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}\b.*|\d{4}-\d\d")


def is_missing(cell: str) -> bool:
    return cell.lower() in ("na", "n/a", "#n/a", "nan", "null", "none", "", "?", "-")


def is_unlabelled(cell: str) -> bool:
    """Fewer words than `is_missing` takes, since "none" and "null" are usual names of classes."""
    return cell.lower() in _NO_LABEL or cell in ("NA", "NULL")


def as_number(cell: str, decimal: str) -> float | None:
    """The number in `cell`, which may have its thousands marked, or None."""
    if _GROUPED[decimal].fullmatch(cell):
        cell = cell.translate(_MARKS).replace("," if decimal == "." else ".", "")
    cell = cell.replace("−", "-")
    return float(cell.replace(",", ".")) if _PLAIN[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return as_number(cell, ".") is not None or as_number(cell, ",") is not None


def as_label(cell: str) -> str:
    """Programs write the class 1 as 1.0 or 1.0e+00 too."""
    is_whole = re.fullmatch(r"[-+]?\d+([.,]0*|\.\d+[eE]\+\d+)", cell) and float(cell.replace(",", ".")).is_integer()
    return str(int(float(cell.replace(",", ".")))) if is_whole else cell


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark that the numbers among `cells` show, or None if each comma could also mark thousands."""
    points = commas = 0
    has_comma = False
    for cell in cells:
        with_point, with_comma = (as_number(cell, mark) is not None for mark in ".,")
        points, commas = points + (with_point and not with_comma), commas + (with_comma and not with_point)
        has_comma = has_comma or (with_comma and "," in cell)
    if points or commas:
        return "." if points >= commas else ","
    if has_comma:
        return "," if separator == ";" else None
    return "."


def seconds(cells: pd.Series) -> np.ndarray:
    """Dates, with or without a time of day, as seconds since 1970. A cell that is none gives NaN.

    Only order and distance matter. So where day and month could be swapped, the more regular reading is taken.
    """
    readings = [_parsed(cells, "ISO8601")]
    if np.isnan(readings[0]).any():
        with warnings.catch_warnings(action="ignore"):
            guesses = {guess_datetime_format(cells.iloc[0], dayfirst=first) for first in (False, True)}
        readings += [_parsed(cells, form) for form in sorted(filter(None, guesses))]
    if all(np.isnan(each).any() for each in readings):
        readings += [_parsed(cells, "mixed", dayfirst) for dayfirst in (False, True)]
    return min(readings, key=_irregularity)


def _parsed(cells: pd.Series, form: str, dayfirst: bool = False) -> np.ndarray:
    times = pd.to_datetime(cells, format=form, dayfirst=dayfirst, utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds().to_numpy(np.float64)


def _irregularity(times: np.ndarray) -> tuple[int, float]:
    steps = np.abs(np.diff(times))
    steps = steps[steps > 0]
    return int(np.isnan(times).sum()), float(steps.mean() / np.median(steps)) if len(steps) else 0.0
