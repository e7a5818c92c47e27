"""Long signals on disk, and the windows that are cut from them. Memory holds a block of rows at most."""

import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_rhythm_recipes.errors import RecipeError

LINE, TIME, TARGETS = 0, 1, 2
"""The places in a stored row. The features follow the targets."""
_BLOCK_CELLS = 1 << 20


class Pair(NamedTuple):
    """An input and its target, as they were read."""

    x: np.ndarray
    y: Any
    name: str
    warm_up: int = 0
    """So many first steps only give the network its context, and their targets do not count."""
    is_time_first: bool = False
    """Whether it is known to be, whatever the layout of the user's arrays."""

    def __str__(self) -> str:
        return self.name

    def pair(self) -> "Pair":
        return self


class Store:
    """A temporary file of float64 rows, which lasts as long as something refers to it."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="snn_rhythm_", ignore_cleanup_errors=True)
        self.path, self.rows = Path(self._folder.name, "rows"), 0

    def append(self, rows: np.ndarray) -> int:
        """Gives the offset at which they lie."""
        with self.path.open("ab") as file:
            offset, self.rows = file.tell(), self.rows + len(rows)
            file.write(np.ascontiguousarray(rows, np.float64).data)
        return offset


@dataclass(eq=False)
class Series:
    """The rows of one recording, or of one person in a log, in order of time."""

    store: Store
    name: str
    targets: int
    features: int
    group: str | None = None
    split: str | None = None
    usual_step: float = 1.0
    is_reversed: bool = False
    _starts: list[int] = field(default_factory=lambda: [0])
    _offsets: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls, store: Store, name: str, x: np.ndarray, targets: Sequence[int] = (), line: int | None = None
    ) -> "Series":
        """From [steps, features], of which those at the places `targets` are the targets too.

        Its time goes on from that of the series before it. Without a `line`, rows are numbered from 0.
        """
        series, steps = cls(store, name, len(targets), x.shape[1]), np.arange(len(x))
        lines = steps if line is None else np.full(len(x), line)
        series.append(np.column_stack([lines, store.rows + steps, x[:, list(targets)], x]))
        return series

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def width(self) -> int:
        return TARGETS + self.targets + self.features

    @cached_property
    def first_line(self) -> int:
        return int(self.read(0, 1)[0, LINE])

    def append(self, rows: np.ndarray) -> None:
        self._offsets.append(self.store.append(rows))
        self._starts.append(len(self) + len(rows))

    def read(self, start: int, stop: int) -> np.ndarray:
        """float64 [stop - start, width]."""
        if self.is_reversed:
            start, stop = len(self) - stop, len(self) - start
        parts, part = [], bisect_right(self._starts, start) - 1
        while start < stop:
            end, offset = min(stop, self._starts[part + 1]), 8 * self.width * (start - self._starts[part])
            parts.append(
                np.fromfile(self.store.path, np.float64, (end - start) * self.width, "", self._offsets[part] + offset)
            )
            start, part = end, part + 1
        return np.concatenate(parts).reshape(-1, self.width)[:: -1 if self.is_reversed else 1]

    def blocks(self, overlap: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """All rows, a block at a time, with the place of each block's first."""
        size = max(2, _BLOCK_CELLS // self.width)
        return (
            (first, self.read(first, min(first + size + overlap, len(self)))) for first in range(0, len(self), size)
        )

    def settle(self) -> None:
        """Find the direction and the usual step of its time, once all rows are there."""
        rows = next(self.blocks())[1]
        steps = np.diff(rows[:, TIME])
        forward, backward = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
        if min(forward, backward) > max(2, (forward + backward) / 5):
            raise RecipeError(
                f"{self.name}, line {int(rows[1 + (steps < 0).argmax(), LINE])}: the rows are not in order of time. "
                "Sort them or, if they come from several sources, name that column as data.group."
            )
        self.is_reversed = bool(backward > forward)
        self.usual_step = float(np.median(np.abs(steps[steps != 0]))) if forward + backward else 1.0

    def stretches(
        self, shortest: int, gap: float, cuts: Sequence[float] = (), by_target: bool = False
    ) -> Iterator["RowWindow"]:
        """The runs of at least `shortest` rows that cross neither a gap in time nor one of the times `cuts`.

        With `by_target`, a run also has one target throughout, and a row without one stands alone.
        """
        start = 0
        for first, rows in self.blocks(overlap=1):
            steps = np.diff(rows[:, TIME])
            breaks = (steps < 0) | (steps > gap * self.usual_step)
            breaks |= np.diff(np.searchsorted(cuts, rows[:, TIME], "right")) != 0
            if by_target:
                breaks |= (np.diff(rows[:, TARGETS : TARGETS + self.targets], axis=0) != 0).any(axis=1)
            edges = np.concatenate([[start], first + 1 + np.flatnonzero(breaks)])
            for at in np.flatnonzero(np.diff(edges) >= shortest):
                yield RowWindow(self, int(edges[at]), int(edges[at + 1]))
            start = int(edges[-1])
        if len(self) - start >= shortest:
            yield RowWindow(self, start, len(self))

    def whole(self) -> "RowWindow":
        return RowWindow(self, 0, len(self))


@dataclass(frozen=True, slots=True)
class RowWindow:
    """Consecutive rows of a series."""

    series: Series
    start: int
    stop: int
    warm_up: int = 0
    """As in `Pair`."""
    ahead: int = 0
    """How many further rows of the targets it holds, for a forecast."""
    room: int = 0
    """How far back training may move it."""

    def __len__(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"{self.series.name}, from line {int(self.first_row()[LINE])},"

    def first_row(self) -> np.ndarray:
        return self.series.read(self.start, self.start + 1)[0]

    def lines(self) -> np.ndarray:
        return self.series.read(self.start, self.stop)[:, LINE].astype(int)

    def pair(self) -> Pair:
        """Features [steps, features] and targets [steps + ahead, targets], with NaN for what is missing."""
        rows, edge = self.series.read(self.start, self.stop + self.ahead), TARGETS + self.series.targets
        name = f"{self.series.name}, from line {int(rows[0, LINE])},"
        return Pair(rows[: len(self), edge:], rows[:, TARGETS:edge], name, self.warm_up, is_time_first=True)

    def moved(self, rng: np.random.Generator) -> "RowWindow":
        back = int(rng.integers(self.room + 1))
        return replace(self, start=self.start - back, stop=self.stop - back)

    def cut(self, size: int, overlap: int = 0, ahead: int = 0, to_the_end: bool = False) -> Iterator["RowWindow"]:
        """Windows of `size` rows, each of which begins with a warm-up of `overlap` rows.

        With `to_the_end`, a last one takes the rows that are left, and warms up on those that it shares.
        """
        size = min(size, len(self))
        starts = list(range(self.start, self.stop - size + 1, size - overlap))
        starts += [self.stop - size] * (to_the_end and starts[-1] + size < self.stop)
        done = self.start + overlap
        for start in starts:
            room, left = min(start - self.start, size), self.stop - start - size
            yield RowWindow(self.series, start, start + size, done - start, min(ahead, left), room)
            done = start + size
