"""A network's answers for a new file: one for all of it, for each of its windows or steps, or a forecast."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from snn_rhythm_recipes.data.archives import read_archive
from snn_rhythm_recipes.own_data.encodings import ArrayEncoding, Encoding, TableEncoding, filled
from snn_rhythm_recipes.own_data.layout import is_table, require_small
from snn_rhythm_recipes.own_data.series import RowWindow, Series, Store
from snn_rhythm_recipes.own_data.targets import Target
from snn_rhythm_recipes.task import Prediction

_BATCH = 64


class RowPrediction(NamedTuple):
    """The class of one step, or of the sample that ends there."""

    file: str
    row: int
    """The line of a table, or the step of an array from 0."""
    label: str
    probability: float


class Estimate(NamedTuple):
    """Values, in their own units."""

    file: str
    row: int | None
    """As in `RowPrediction`. None where they are for the whole file."""
    ahead: int | None
    """In a forecast, how many steps after that row they lie."""
    values: dict[str, float]


class _Encoded(NamedTuple):
    x: np.ndarray
    """Standardised, [T, ...]."""
    rows: np.ndarray
    warm_up: int = 0
    last: np.ndarray | None = None
    """The newest values of what is to be forecast."""


class Predictor(NamedTuple):
    model: nn.Module
    encoding: Encoding
    target: Target
    labels: list[str]
    gap: float

    def __call__(self, file: str) -> Iterator[Prediction | RowPrediction | Estimate]:
        parts = self._parts(Path(file))
        while batch := list(islice(parts, _BATCH)):
            x = nn.utils.rnn.pad_sequence([torch.from_numpy(part.x) for part in batch])
            with torch.no_grad():
                y = self.model(x, torch.tensor([len(part.x) for part in batch]))
            for at, part in enumerate(batch):
                first = len(part.x) - 1 if self.target.horizon or not self.target.per_step else part.warm_up
                own = y[first : len(part.x), at] if self.target.per_step else y[at, None]
                yield from self._answers(file, part, own, part.rows[first:].tolist())

    def _answers(
        self, file: str, part: _Encoded, y: torch.Tensor, rows: list[int]
    ) -> Iterator[Prediction | RowPrediction | Estimate]:
        target, has_rows = self.target, self.target.per_step or self.encoding.has_many_samples
        if target.kind == "classes":
            probabilities, best = y.softmax(dim=1).max(dim=1)
            for row, number, probability in zip(rows, best.tolist(), probabilities.tolist(), strict=True):
                answer = self.labels[number], probability
                yield RowPrediction(file, row, *answer) if has_rows else Prediction(file, *answer)
        elif part.last is not None:
            for ahead, values in enumerate(part.last + target.decoded(y).reshape(-1, len(target.names)), 1):
                yield Estimate(file, rows[0], ahead, dict(zip(target.names, values.tolist(), strict=True)))
        else:
            for row, values in zip(rows, target.decoded(y).tolist(), strict=True):
                yield Estimate(file, row if has_rows else None, None, dict(zip(target.names, values, strict=True)))

    def _parts(self, path: Path) -> Iterator[_Encoded]:
        if not (self.encoding.has_many_samples or isinstance(self.encoding, TableEncoding)):
            yield _Encoded(x := self.encoding(path), np.arange(len(x)))
            return
        require_small(path)
        for series in self._series(path):
            for window in self._windows(series):
                pair = window.pair()
                last = filled(pair.y)[-1] if self.target.horizon else None
                yield _Encoded(self.encoding.standardised(self.encoding.read(pair)), window.lines(), pair.warm_up, last)

    def _series(self, path: Path) -> Iterator[Series]:
        encoding, store = self.encoding, Store()
        assert isinstance(encoding, ArrayEncoding)
        if not (isinstance(encoding, TableEncoding) and is_table(path)):
            places = encoding.places_of(self.target.names if self.target.horizon else ())
            yield Series.of(store, str(path), encoding.whole(path), places)
        elif encoding.columns is None:
            for case in read_archive(path, encoding.options.decimal_mark):
                yield Series.of(store, str(path), case.x, line=case.line)
        else:
            yield from encoding.series(path, keeps_targets=bool(self.target.horizon))

    def _windows(self, series: Series) -> Iterator[RowWindow]:
        size, per_step = self.encoding.window, self.target.per_step
        if size is None:
            yield series.whole()
        elif self.target.horizon:
            *_, last = series.stretches(1, self.gap)
            yield RowWindow(series, max(last.start, last.stop - size), last.stop)
        else:
            for stretch in series.stretches(1 if per_step else min(size, len(series)), self.gap):
                yield from stretch.cut(size, to_the_end=per_step)
