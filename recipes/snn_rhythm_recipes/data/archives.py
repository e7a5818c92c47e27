"""The files of the UCR and UEA archives, which hold a whole sample in each row."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snn_rhythm_recipes.data.cells import as_label, is_unlabelled
from snn_rhythm_recipes.data.files import reading
from snn_rhythm_recipes.data.tables import Table, distinct, require_table_size
from snn_rhythm_recipes.errors import RecipeError


class ArchiveRow(NamedTuple):
    line: int
    x: np.ndarray
    """float64 [steps, channels], with NaN for a missing value."""
    label: str
    """Empty if it has none."""
    is_value: bool = False
    """Whether the file declares the label to be a number to estimate."""


def read_archive(path: Path, decimal: str | None = None) -> Iterator[ArchiveRow]:
    """A .ts file, or a table with the label first in each row. The NaN that pad a short sample are taken off."""
    for case in _ts_cases(path) if path.suffix.lower() == ".ts" else _table_cases(Table.open(path, decimal)):
        if not len(known := np.flatnonzero(~np.isnan(case.x).all(axis=1))):
            raise RecipeError(f"{path}, line {case.line}, has no values")
        label = "" if is_unlabelled(case.label) else as_label(case.label)
        yield case._replace(x=case.x[: known[-1] + 1], label=label)


def _table_cases(table: Table) -> Iterator[ArchiveRow]:
    if table.header is not None:
        raise RecipeError(
            f"{table.path} has a header, where the archive's form has only a label and values in each row"
        )
    for chunk in table.chunks(text=[0]):
        codes, labels = distinct(chunk[0])
        values = np.column_stack([table.numbers(chunk[place]) for place in chunk.columns[1:]] or [codes * np.nan])
        yield from (
            ArchiveRow(line, x[:, None], labels[at]) for line, x, at in zip(chunk.index, values, codes, strict=True)
        )


def _ts_cases(path: Path) -> Iterator[ArchiveRow]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        require_table_size(path)
        lines = ((number, text.strip()) for number, text in enumerate(file, 1) if text.strip()[:1] not in "#%")
        switches = set()
        for _, text in lines:
            if (words := text.lower().split())[0] == "@data":
                break
            switches |= {words[0]} if words[1:2] == ["true"] else set()
        else:
            raise RecipeError(f"{path} has no line @data, so it is no .ts file of the UEA archive")
        if "@timestamps" in switches:
            raise RecipeError(f"{path} has @timeStamps true, and only .ts files without time stamps are read")
        for number, text in lines:
            parts = text.split(":")
            label = parts.pop().strip() if switches & {"@classlabel", "@targetlabel"} else ""
            try:
                channels = [np.array(part.replace("?", "nan").split(","), np.float64) for part in parts]
                if len(set(map(len, channels))) != 1 or np.isinf(channels).any():
                    raise ValueError("expected finite channels of one length")
            except ValueError as error:
                raise RecipeError(f"{path}, line {number}: {error}") from None
            yield ArchiveRow(number, np.stack(channels, axis=1), label, "@targetlabel" in switches)
