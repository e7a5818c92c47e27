"""From a recording to a network's input. An encoding is plain data, and is kept in the run's folder."""

import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal

import librosa
import numpy as np
from pydantic import PositiveInt

from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.data import audio, events
from snn_rhythm_recipes.data.arrays import ARRAY_ENDINGS, read_array, time_axis_of
from snn_rhythm_recipes.data.files import reading
from snn_rhythm_recipes.data.tables import Table
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.columns import Columns
from snn_rhythm_recipes.own_data.layout import is_table, require_small
from snn_rhythm_recipes.own_data.logs import LogReader
from snn_rhythm_recipes.own_data.options import DataOptions, Kind
from snn_rhythm_recipes.own_data.samples import AUDIO_ENDINGS, Source
from snn_rhythm_recipes.own_data.series import Pair, Series
from snn_rhythm_recipes.support.progress import progress

_BANDS, _LARGEST_SIDE = 40, 40
_STEP_US, _FEWEST_STEPS, _MOST_STEPS = 10_000, 30, 100
_STRAY_EVENTS = 0.05
_MEL = audio.mel_options("hann", 480, audio.RATE / 2)


class Encoding(Section):
    kind: Kind | Literal["tables"]
    max_steps: PositiveInt
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    """Of the training set, for each feature or channel. Empty where the input is left as it is."""
    window: PositiveInt | None = None
    """The steps of a sample, where samples are cut from longer series."""

    is_cached: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one step."""
        raise NotImplementedError

    @property
    def has_many_samples(self) -> bool:
        """Whether a file can hold more than one."""
        return self.window is not None

    def places_of(self, names: Sequence[str]) -> list[int]:
        """Of the features with these names."""
        return [int(name) for name in names]

    def read(self, source: Source) -> np.ndarray:
        """[T, *shape], not yet standardised."""
        raise NotImplementedError

    def augmented(self, x: np.ndarray, rng: np.random.Generator, may_stretch: bool) -> np.ndarray:
        """A random variation of a standardised training sample, which it may overwrite."""
        return x

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """As float32, which comes last since it would lose a small signal on a large offset."""
        if self.mean:
            mean, deviation = np.array([self.mean, self.deviation], x.dtype).reshape(2, -1, *[1] * (x.ndim - 2))
            x = (x - mean) / deviation
        return x.astype(np.float32, copy=False)

    def exported(self) -> dict[str, Any]:
        """For `Task.input_encoding`."""
        last = "; then (x - `mean`) / `deviation`" * bool(self.mean)
        return self.model_dump() | {"shape": self.shape, "description": f"{self}{last}"}

    def __call__(self, path: str | Path) -> np.ndarray:
        """A file as the network's input, float32 [T, *shape]."""
        require_small(Path(path))
        return self.standardised(self.read(Path(path)))

    def _require_steps(self, source: Source, steps: int) -> None:
        if steps > self.max_steps:
            advice = "; data.window cuts a long table" * (self.kind == "tables")
            raise RecipeError(f"{source} makes {steps} steps, and data.max_steps is {self.max_steps}{advice}")


class AudioEncoding(Encoding):
    """Mono at 16 kHz, peak-normalised: every 10 ms, 40 log-mel bands and two orders of deltas."""

    kind: Kind = "audio"

    @property
    def shape(self) -> tuple[int, ...]:
        return (3 * _BANDS,)

    def __str__(self) -> str:
        return f"audio at 16 kHz, as {_BANDS} log-mel bands and their deltas every 10 ms"

    def exported(self) -> dict[str, Any]:
        bands = "log(M / max M + 1e-6) of librosa's `mel` spectrogram M"
        return super().exported() | {"mel": _MEL, "bands": bands, "deltas": "librosa's, of order 1 and 2, mode nearest"}

    def read(self, source: Source) -> np.ndarray:
        if not isinstance(source, Path):
            raise RecipeError("data.kind=audio is for files; a dataset gives events, or arrays of [steps, features]")
        with audio.opened(source) as file:
            self._require_steps(source, 100 * file.frames // file.samplerate + 1)
        power = audio.mel_power(audio.peak_normalised(audio.read_audio(source)), _MEL)
        bands = np.log(power / max(power.max(), 1e-20) + 1e-6)
        deltas = (librosa.feature.delta(bands, order=order, mode="nearest") for order in (1, 2))
        return np.ascontiguousarray(np.concatenate([bands, *deltas]).T, np.float32)

    def augmented(self, x: np.ndarray, rng: np.random.Generator, may_stretch: bool) -> np.ndarray:
        """Up to 15% faster or slower, and with a tenth of the steps and of the bands hidden, at most."""
        steps = max(1, round(len(x) * rng.uniform(0.85, 1.15))) if may_stretch else len(x)
        x = x[np.linspace(0, len(x) - 1, steps).round().astype(int)].reshape(steps, 3, _BANDS)
        for view in (x, x.T):
            width = rng.integers(len(view) // 10 + 1)
            view[rng.integers(len(view) - width + 1) :][:width] = 0
        return x.reshape(steps, -1)


class EventEncoding(Encoding):
    """log(1 + count) for each polarity and block of pixels, in steps from the first event."""

    kind: Kind = "events"
    sensor: tuple[PositiveInt, PositiveInt]
    """Height and width."""
    pool: PositiveInt
    step_us: PositiveInt
    time_unit: events.TimeUnit | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (2, -(-self.sensor[0] // self.pool), -(-self.sensor[1] // self.pool))

    def __str__(self) -> str:
        frames, (height, width) = " × ".join(map(str, self.shape)), self.sensor
        return f"events of a {width} × {height} sensor, as frames of {frames} every {self.step_us / 1000:g} ms"

    def read(self, source: Source) -> np.ndarray:
        found = _events(source, self.time_unit)
        # The sensor's size is known only from the events seen so far, which may have missed its edge.
        if (inside := found.within(self.sensor)).mean() < 1 - _STRAY_EVENTS:
            raise RecipeError(f"{source} is from a larger sensor than {self.sensor[1]} × {self.sensor[0]}")
        frame = (found.t[inside] - found.t.min()) // self.step_us
        self._require_steps(source, steps := int(frame.max()) + 1)
        kept = events.Events(*(column[inside] for column in found))
        return np.log1p(events.pooled_frames(kept, frame, steps, self.pool, False, self.sensor))

    def augmented(self, x: np.ndarray, rng: np.random.Generator, may_stretch: bool) -> np.ndarray:
        return events.shifted(x, rng) if has_frames(self.shape) else x

    def __call__(self, path: str | Path) -> np.ndarray:
        frames = super().__call__(path)
        if len(frames) == 1:
            raise RecipeError(
                f"{path} lasts less than one frame of {self.step_us / 1000:g} ms; "
                "its times may be in another unit than those of the training data"
            )
        return frames


class ArrayEncoding(Encoding):
    """[steps, ...] as it is stored. A single axis is the steps of one feature."""

    kind: Kind | Literal["tables"] = "arrays"
    features: tuple[PositiveInt, ...]
    time_axis: Literal[0, 1] = 0
    """1 for arrays that are stored as [features, steps]."""

    is_cached = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.features

    def __str__(self) -> str:
        sizes = ", ".join(map(str, self.features))
        return f"arrays of [{sizes}, steps], turned time first" if self.time_axis else f"arrays of [steps, {sizes}]"

    def read(self, source: Source) -> np.ndarray:
        self._require_steps(source, len(x := self.whole(source)))
        return x

    def whole(self, source: Source) -> np.ndarray:
        """As `read`, at any length."""
        x = _steps(source, 0 if isinstance(source, Pair) and source.is_time_first else self.time_axis)
        if x.shape[1:] != self.features:
            raise RecipeError(f"{source} has the shape {list(x.shape)}, where the others are {self}, time first")
        x = np.array(x, np.result_type(x.dtype, np.float32), order="C")
        if not (np.abs(x) <= np.finfo(np.float32).max).all(where=~np.isnan(x) | (self.kind != "tables")):
            raise RecipeError(f"{source} holds NaN or infinite values")
        return x


class TableEncoding(ArrayEncoding):
    """A table's rows as steps. A missing value takes the one before it, and at the start the training set's mean."""

    kind: Kind | Literal["tables"] = "tables"
    columns: Columns | None = None
    """None for the UCR and UEA archives' files."""
    decimal: Literal["point", "comma"] | None = None

    @property
    def options(self) -> DataOptions:
        return DataOptions(decimal=self.decimal)

    @property
    def has_many_samples(self) -> bool:
        return super().has_many_samples or self.columns is None or bool(self.columns.recording)

    def __str__(self) -> str:
        count = self.features[0]
        return f"tables of {count} feature{'s' * (count > 1)}" + f", in windows of {self.window} rows" * bool(
            self.window
        )

    def places_of(self, names: Sequence[str]) -> list[int]:
        return [self.columns.features.index(name) for name in names] if self.columns else []

    def series(self, path: Path, keeps_targets: bool = False) -> list[Series]:
        """A log with the training data's features. Its other columns may be absent."""
        if self.columns is None:
            raise RecipeError(f"{path} holds a sample in each row, and `predict` reads such files")
        columns = self.columns.model_copy(update={"split": ()} | ({} if keeps_targets else {"targets": ()}))
        options = self.options.model_copy(update={"classes": False})
        return LogReader(columns, options).read(Table.open(path, options.decimal_mark))

    def whole(self, source: Source) -> np.ndarray:
        if isinstance(source, Path) and is_table(source):
            series, *others = self.series(source)
            if others:
                raise RecipeError(f"{source} holds several recordings, and `predict` reads such files")
            source = series.whole().pair()
        return super().whole(source)

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return np.nan_to_num(filled(super().standardised(x)))


def filled(x: np.ndarray) -> np.ndarray:
    """[T, features], with each NaN replaced by the last number before it, if there is one."""
    if not (is_missing := np.isnan(x)).any():
        return x
    return np.take_along_axis(x, np.maximum.accumulate(np.where(is_missing, 0, np.arange(len(x))[:, None])), axis=0)


def has_frames(shape: tuple[int, ...]) -> bool:
    """Whether steps of this shape are images, [C, H, W], that convolutions suit."""
    return len(shape) == 3 and min(shape[1:]) >= 8


def restored(stored: dict[str, Any]) -> Encoding:
    classes: dict[Any, type[Encoding]] = {"audio": AudioEncoding, "events": EventEncoding, "arrays": ArrayEncoding}
    return classes.get(stored["kind"], TableEncoding).model_validate(stored)


def choose(
    sources: Sequence[Source],
    kind: Kind | None,
    step_ms: float | None,
    max_steps: int,
    time_unit: events.TimeUnit | None = None,
    time_axis: Any = None,
) -> Encoding:
    """The encoding that suits the sources, without its statistics."""
    kind = kind or _kind_of(sources)
    if kind == "audio":
        return AudioEncoding(max_steps=max_steps)
    if kind == "arrays":
        axis: Any = time_axis_of(map(_array, sources)) if time_axis is None else time_axis
        return ArrayEncoding(max_steps=max_steps, features=_steps(sources[0], axis).shape[1:], time_axis=axis)
    recordings = (_events(source, time_unit) for source in progress(sources, "measuring"))
    extents = np.array([(found.y.max() + 1, found.x.max() + 1, np.ptp(found.t) + 1) for found in recordings])
    sensor, duration = (int(extents[:, 0].max()), int(extents[:, 1].max())), np.median(extents[:, 2])
    step = np.clip(_STEP_US, duration / _MOST_STEPS, duration / _FEWEST_STEPS) if step_ms is None else 1000 * step_ms
    step = max(1, round(step if step_ms else float(f"{step:.2g}")))
    pool = math.ceil(max(sensor) / _LARGEST_SIDE) if min(sensor) > 1 else 1
    return EventEncoding(max_steps=max_steps, sensor=sensor, pool=pool, step_us=step, time_unit=time_unit)


def _kind_of(sources: Sequence[Source]) -> Kind:
    examples: dict[str, Source] = {}
    for source in sources:
        ending = source.suffix.lower() if isinstance(source, Path) else ""
        kind = "audio" if ending in AUDIO_ENDINGS else "events" if ending in events.EVENT_ENDINGS else "arrays"
        examples.setdefault(kind, source)
    if examples.keys() == {"audio"}:
        return "audio"
    if "audio" not in examples:
        arrays = (
            _array(source)
            for source in sources
            if not isinstance(source, Path) or source.suffix.lower() in ARRAY_ENDINGS
        )
        # The majority decides, so that a damaged one among them is named, not trained on as an array.
        tables = [bool(array.dtype.names or events.column_order(array)) for array in islice(arrays, 100)]
        if sum(tables) >= len(tables) / 2:
            return "events"
    if len(examples) > 1:
        odd = examples.pop("audio" if "audio" in examples else "events")
        raise RecipeError(f"{odd} and {next(iter(examples.values()))} are different kinds of recording")
    return "arrays"


def _array(source: Source) -> np.ndarray:
    if not isinstance(source, Path):
        return source.pair().x
    if source.suffix.lower() not in ARRAY_ENDINGS:
        raise RecipeError(f"{source} is not a .npy or .npz array, as the other recordings are")
    return read_array(source)


def _steps(source: Source, time_axis: int) -> np.ndarray:
    x = _array(source)
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise RecipeError(
            f"{source} must be an array of real numbers, [steps, features], got {x.dtype} {list(x.shape)}"
        )
    return x[:, None] if x.ndim == 1 else x.swapaxes(0, time_axis)


def _events(source: Source, unit: events.TimeUnit | None) -> events.Events:
    with reading(source):
        found = (
            events.read_events(source, unit) if isinstance(source, Path) else events.events_from(source.pair().x, unit)
        )
    if not len(found.t):
        raise RecipeError(f"{source} holds no events")
    return found
