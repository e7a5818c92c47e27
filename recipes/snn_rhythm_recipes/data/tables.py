"""Tables of numbers, as loggers and spreadsheets save them. Their form is found from the first rows alone."""

import csv
import io
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from snn_rhythm_recipes.data.cells import CLOCK, DATE, NO_VALUE, as_number, decimal_mark, is_missing, is_number, seconds
from snn_rhythm_recipes.data.files import read_text, reading
from snn_rhythm_recipes.errors import RecipeError

TABLE_ENDINGS = (".csv", ".tsv")
LARGEST_TABLE = 8 << 30
HEAD_CHARACTERS, _HEAD_ROWS, _CHUNK_CELLS = 1 << 20, 500, 1 << 20
_TRUTH = {"true": 1.0, "false": 0.0}

Row = list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    decimal: str
    header: Row | None
    skipped: int
    """The rows above the first row of data."""
    head: list[Row]
    """The first rows of data, each with a cell for every column."""

    @classmethod
    def open(cls, path: Path, decimal: str | None = None) -> "Table":
        """Reads no more than the first MiB."""
        with reading(path):
            require_table_size(path)
            separator, rows = _split(read_text(path, HEAD_CHARACTERS))
        if not rows:
            raise RecipeError(f"{path} holds no rows")
        header, first = _header_and_start(list(rows.values()))
        data = [row for row in list(rows.values())[first:] if row != header and not _is_comment(row[0])]
        if not data:
            raise RecipeError(f"{path} has no rows below its header")
        width = len(header) if header else max(map(len, data))
        if header and all(len(row) == width + 1 for row in data):  # R leaves out the heading of its row names.
            header, width = ["", *header], width + 1
        head = [(row + [""] * width)[:width] for row in data]
        decimal = decimal or decimal_mark({cell for row in head for cell in row[:50]}, separator)
        if decimal is None:
            example = next(cell for row in head for cell in row if "," in cell and is_number(cell))
            raise RecipeError(
                f"{path} has numbers such as {example}, whose comma may mark decimals or thousands; "
                "give the decimal mark as data.decimal=comma or point"
            )
        return cls(path, separator, decimal, header, list(rows)[first], head)

    @property
    def names(self) -> list[str]:
        """The headings. A column without one is named by its place, from 0."""
        return [name or str(place) for place, name in enumerate(self.header or [""] * len(self.head[0]))]

    def chunks(self, text: Collection[int] = ()) -> Iterator[pd.DataFrame]:
        """The rows of data, indexed by their line. Columns are numbered, and those in `text` are left as written."""
        width = len(self.head[0])
        with reading(self.path):
            try:
                with pd.read_csv(
                    self.path,
                    sep=r"\s+" if self.separator == " " else self.separator,
                    decimal=self.decimal,
                    encoding="utf-8-sig",
                    skiprows=self.skipped,
                    header=None,
                    names=range(width + 1),  # The spare column catches a row that is too long.
                    index_col=False,
                    dtype=dict.fromkeys(text, "category"),
                    na_values={place: [""] if place in text else NO_VALUE for place in range(width + 1)},
                    keep_default_na=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    low_memory=False,
                    chunksize=max(1, _CHUNK_CELLS // width),
                ) as reader:
                    for chunk in reader:
                        chunk.index += self.skipped + 1
                        if len(chunk := self._data_rows(chunk)):
                            yield chunk
            except UnicodeDecodeError:
                raise RecipeError(f"{self.path} is not UTF-8 text; save it so (Excel: CSV UTF-8)") from None

    def numbers(self, column: pd.Series) -> np.ndarray:
        """float64, with NaN for a missing value. Anything else that is no finite number is named with its line."""
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(np.float64)
        else:
            codes, cells = distinct(column)
            values = np.array([self._number(cell) for cell in cells])[codes]
        self.refuse(column, np.isinf(values), "which is no finite number")
        return values

    def times(self, column: pd.Series) -> np.ndarray:
        """Numbers as they are, and dates or times of day in seconds."""
        example = next((row[column.name] for row in self.head if row[column.name]), "")
        if is_number(example):
            values = self.numbers(column)
        else:
            codes, cells = distinct(column)
            day = "1970-01-01 " if CLOCK.fullmatch(example) else ""
            values = np.append(seconds(day + pd.Series(cells[:-1] or [""])), np.nan)[codes]
        self.refuse(column, np.isnan(values), "which is no time")
        return values

    def refuse(self, column: pd.Series, is_bad: np.ndarray, reason: str) -> None:
        """Stop at the first cell that `is_bad`."""
        if is_bad.any():
            line, cell = column.index[is_bad.argmax()], column.iloc[is_bad.argmax()]
            held = "an empty cell" if pd.isna(cell) else repr(str(cell))
            raise RecipeError(f"{self.path}, line {line}, has {held} under {self.names[column.name]!r}, {reason}")

    def _number(self, cell: str) -> float:
        """Infinity stands for what is no number."""
        value = np.nan if is_missing(cell) else _TRUTH.get(cell.lower(), as_number(cell, self.decimal))
        return np.inf if value is None else value

    def _data_rows(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """Without blank rows, comments and the header, which joined files repeat."""
        is_blank, is_header = np.ones(len(chunk), bool), np.zeros(len(chunk), int)
        is_comment, headings = np.zeros(len(chunk), bool), [*(self.header or [""] * len(self.head[0])), ""]
        for place, column in chunk.items():
            if pd.api.types.is_numeric_dtype(column):
                is_empty = column.isna().to_numpy()
            else:
                codes, cells = distinct(column)
                is_empty = (cells_array := np.array(cells, object))[codes] == ""
                is_header += (cells_array == (headings[place] or None))[codes]
                if place == 0:
                    is_comment = np.array([_is_comment(cell) for cell in cells])[codes]
            is_blank &= is_empty
        if (is_long := ~is_empty & ~is_comment).any():
            raise RecipeError(
                f"{self.path}, line {chunk.index[is_long.argmax()]}, has more cells than the table has columns; "
                "put quotes round one that holds a separator"
            )
        words = sum(bool(name) and not is_number(name) for name in headings)
        is_dropped = is_blank | is_comment | (is_header >= max(words, 1))
        return chunk.loc[~is_dropped, : len(headings) - 2]


def require_table_size(path: Path) -> None:
    if path.stat().st_size > LARGEST_TABLE:
        raise RecipeError(f"{path} is larger than a table can be (8 GiB)")


def distinct(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's place in a list of the column's cells, which are stripped. Its last, "", serves the empty ones."""
    codes, cells = pd.factorize(column)
    return codes, [*(str(cell).strip() for cell in cells.tolist()), ""]


def _is_comment(first_cell: str) -> bool:
    return first_cell == "#" or first_cell.startswith(("# ", "##"))


def _split(text: str) -> tuple[str, dict[int, Row]]:
    """The separator that parts the rows, and the first rows that are not blank, by their number from 0."""
    if len(text) == HEAD_CHARACTERS:
        text = text[: text.rfind("\n") + 1]
    lines = [line.strip() for line in text.splitlines()[:_HEAD_ROWS] if line.strip()]
    is_one_column = len(lines) > 1 and "," not in lines[0] and not is_number(lines[0])
    is_one_column = is_one_column and all(as_number(line, ",") is not None for line in lines[1:])
    for separator in "" if is_one_column else "\t;|, ":
        if separator in text:
            rows = _rows(text, separator)
            later = list(rows.values())[len(rows) // 2 :]
            has_numbers = separator != " " or any(is_number(cell) for row in later for cell in row[1:])
            if 2 * sum(len(row) > 1 for row in later) > len(later) and has_numbers:
                return separator, rows
    separator = ";" if is_one_column or "," not in text else ","
    return separator, _rows(text, separator)


def _rows(text: str, separator: str) -> dict[int, Row]:
    rows = {}
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for number, row in enumerate(islice(reader, _HEAD_ROWS)):
        cells = [cell.strip() for cell in row]
        if separator == " " and cells[:1] == ["#"]:  # NumPy marks its header so.
            cells[:2] = [" ".join(cells[:2])]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[number] = cells
    return rows


def _header_and_start(rows: list[Row]) -> tuple[Row | None, int]:
    """The header, which a title may precede and units may follow, and the place of the first row of data."""
    later = rows[len(rows) // 2 :][:20]
    width = statistics.median_high(map(len, later))
    numeric = [at for at in range(width) if 2 * sum(is_number("".join(row[at : at + 1])) for row in later) > len(later)]

    def is_data(row: Row) -> bool:
        cells = [cell for at in numeric if at < len(row) and not is_missing(cell := row[at])]
        numbers = [cell for cell in cells if is_number(cell)]
        if row[0] and is_number(row[0]):  # A stray word in the first row must not make it a header.
            return 2 * len(numbers) > len(cells)
        counts = [list(map(str, range(first, first + len(numbers)))) for first in (0, 1)]
        is_counting = len(numbers) > 2 and numbers in counts  # Headings such as label,0,1,2.
        return bool(cells) and numbers == cells and not is_counting and not _is_comment(row[0])

    def words(row: Row) -> int:
        return len({cell for cell in row if cell and not is_number(cell)})

    def gives_units(row: Row) -> bool:
        is_measured = any(is_number(cell) or DATE.fullmatch(cell) for cell in row)
        return not is_measured and any(at < len(row) and not is_missing(row[at]) for at in numeric)

    first = next((at for at, row in enumerate(rows) if is_data(row) and 2 * len(row) > min(width, 6)), 1)
    wide = [at for at, row in enumerate(rows[:first]) if len(row) >= max(width - 1, min(width, 2))]
    if not wide:
        return None, first
    at = max(wide, key=lambda at: (words(rows[at]), at))
    units = list(takewhile(gives_units, rows[at + 1 : first]))
    return [rows[at][0].lstrip("# "), *rows[at][1:]], at + 1 + len(units)
