"""Reads tables of signals into series, a chunk at a time."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd

from snn_rhythm_recipes.data.cells import CLOCK, as_label, as_number, is_missing, is_unlabelled
from snn_rhythm_recipes.data.files import folded
from snn_rhythm_recipes.data.tables import Table, distinct
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.columns import Columns, is_class_heading, place_of
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import split_named
from snn_rhythm_recipes.own_data.series import Series, Store
from snn_rhythm_recipes.own_data.targets import are_classes
from snn_rhythm_recipes.support.progress import progress

_MOST_CLASSES, _DAY = 1000, 86_400


class LogReader:
    """Reads any number of tables that have these `columns`. A target of text is stored as a code for each label."""

    def __init__(self, columns: Columns, options: DataOptions) -> None:
        self.columns, self.options, self.store = columns, options, Store()
        self.rows = 0
        self.missing: dict[str, list] = {}
        """For each column with missing cells, their count and the place of the first."""
        self._is_text: bool | None = None
        self._codes: dict[str, int] = {}
        self._spellings: dict[int, Counter] = {}
        self._values: set[float] = set()
        self._copies: dict[int, dict[float, float]] = {at: {} for at in range(len(columns.features))}
        """For each feature that has so far had one value for each target, those values."""

    def read(self, table: Table) -> list[Series]:
        """A series for each group, recording and split in the table. Only the features must be there."""
        places = {role: [at for name in own if (at := place_of(name, table)) is not None] for role, own in self.columns}
        for name in (*self.columns.features, *self.columns.targets):
            if place_of(name, table) is None:
                raise RecipeError(f"{table.path} has no column {name!r}")
        if self._is_text is None:
            self._is_text = self._holds_labels(table, places["targets"])
        keys = [*places["group"], *places["recording"], *places["split"]]
        found: dict[tuple, Series] = {}
        clock = _Clock(table, places["time"])
        for chunk in progress(table.chunks([*keys, *places["targets"] * self._is_text]), "reading", "chunk"):
            times = clock(chunk) if places["time"] else self.rows + np.arange(len(chunk))
            signals = [
                self._labels(table, chunk[at]) if self._is_text else self._targets(table, chunk[at])
                for at in places["targets"]
            ]
            signals += [table.numbers(chunk[at]) for at in places["features"]]
            self._count_missing(table, chunk, dict(zip(places["targets"] + places["features"], signals, strict=True)))
            if len(places["targets"]) == 1 and self._copies:
                self._follow_copies(signals[0], signals[1:])
            rows, self.rows = np.column_stack([chunk.index, times, *signals]), self.rows + len(chunk)
            for key, own in _by_key(table, chunk, keys, places["split"]).items():
                if key not in found:
                    group, split = "/".join(key[: len(places["group"])]), key[-1] if places["split"] else None
                    sizes = len(places["targets"]), len(places["features"])
                    found[key] = Series(self.store, str(table.path), *sizes, group or None, split)
                found[key].append(rows[own])
        for series in found.values():
            series.settle()
        return list(found.values())

    def classes(self) -> dict[float, str] | None:
        """The label that each stored target stands for, or None if the targets are values."""
        if self._is_text:
            return {code: spellings.most_common(1)[0][0] for code, spellings in self._spellings.items()}
        names, wanted = self.columns.targets, self.options.classes
        is_possible = len(names) == 1 and not self.options.horizon and wanted is None
        if is_possible and are_classes(self._values, is_class_heading(names[0])):
            return {value: as_label(str(value)) for value in self._values}
        return None

    def copies_of_the_label(self) -> list[str]:
        """The features that only give each class a number of its own."""
        copies = (at for at, values in self._copies.items() if 1 < len(values) == len(set(values.values())))
        return [self.columns.features[at] for at in copies] if self.classes() else []

    def _follow_copies(self, target: np.ndarray, features: list[np.ndarray]) -> None:
        is_labelled = ~np.isnan(target)
        codes, firsts, places = np.unique(target[is_labelled], return_index=True, return_inverse=True)
        for at, known in list(self._copies.items()):
            values = features[at][is_labelled]
            pairs = zip(codes.tolist(), values[firsts].tolist(), strict=True)
            is_copy = len(known) + len(codes) <= 2 * _MOST_CLASSES and (values == values[firsts][places]).all()
            if not (is_copy and all(known.setdefault(code, value) == value for code, value in pairs)):
                del self._copies[at]

    def _holds_labels(self, table: Table, places: list[int]) -> bool:
        if len(places) != 1 or self.options.horizon:
            return False
        if self.options.classes is not None:
            return self.options.classes
        numbers = [as_number(cell, table.decimal) for row in table.head if not is_missing(cell := row[places[0]])]
        is_whole = all(number is None or number.is_integer() for number in numbers)
        return 2 * numbers.count(None) > len(numbers) or (is_whole and is_class_heading(self.columns.targets[0]))

    def _labels(self, table: Table, column: pd.Series) -> np.ndarray:
        places, cells = distinct(column)
        codes, counts = np.full(len(cells), np.nan), np.bincount(places % len(cells), minlength=len(cells))
        for at, label in enumerate(map(as_label, cells)):
            if not is_unlabelled(label):
                codes[at] = code = self._codes.setdefault(
                    label if self.options.match_case else folded(label), len(self._codes)
                )
                self._spellings.setdefault(code, Counter())[label] += counts[at]
        table.refuse(column, codes[places] >= _MOST_CLASSES, f"which makes more than {_MOST_CLASSES:,} classes")
        return codes[places]

    def _targets(self, table: Table, column: pd.Series) -> np.ndarray:
        values = table.numbers(column)
        if len(self._values) <= _MOST_CLASSES:
            self._values |= set(np.unique(values[~np.isnan(values)])[: _MOST_CLASSES + 1].tolist())
        return values

    def _count_missing(self, table: Table, chunk: pd.DataFrame, signals: dict[int, np.ndarray]) -> None:
        for at, values in signals.items():
            if (is_absent := np.isnan(values)).any():
                first = f"line {chunk.index[is_absent.argmax()]} of {table.path.name}"
                self.missing.setdefault(table.names[at], [0, first])[0] += int(is_absent.sum())


class _Clock:
    """The times of one chunk after another. A time of day with no date counts on past midnight."""

    def __init__(self, table: Table, places: list[int]) -> None:
        self.table, self.places, self.last = table, places, np.empty(0)
        self.wraps = len(places) == 1 and bool(CLOCK.fullmatch(table.head[0][places[0]]))

    def __call__(self, chunk: pd.DataFrame) -> np.ndarray:
        times = np.sum([self.table.times(chunk[at]) for at in self.places], axis=0)
        if self.wraps:
            times = np.unwrap(np.concatenate([self.last, times]), period=_DAY)[len(self.last) :]
            self.last = times[-1:]
        return times


def _by_key(table: Table, chunk: pd.DataFrame, keys: list[int], splits: list[int]) -> dict[tuple, np.ndarray]:
    """The places of the rows that have each combination of cells under `keys`, in the order of their first rows."""
    if not keys:
        return {(): np.arange(len(chunk))}
    columns = []
    for at in keys:
        name: Callable[[str], str | None] = split_named if at in splits else lambda cell: folded(as_label(cell))
        codes, cells = distinct(chunk[at])
        numbers, names = pd.factorize(pd.Series([name(cell) or None for cell in cells], dtype=object))
        reason = "where train, validation or test is expected" if at in splits else "so it is not known whose row it is"
        table.refuse(chunk[at], numbers[codes] < 0, reason)
        columns.append(pd.Categorical.from_codes(numbers[codes], names))
    groups = pd.Series(0, range(len(chunk))).groupby(columns, observed=True).indices
    return {key if len(keys) > 1 else (key,): own for key, own in sorted(groups.items(), key=lambda item: item[1][0])}
