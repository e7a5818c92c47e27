"""A *schedule* lists the (step, neuron) *pairs* that a layer computes. Packed data has one row per pair."""

import enum
from dataclasses import dataclass

import numpy as np

from snn_rhythm.compiler.ir.masks import Everyone, Mask, On, Stretch

_STREAM_STEPS, _STREAM_ENTRIES = 512, 1 << 20
_WINDOWS_KEPT = 4


class Flag(enum.IntEnum):
    """These bits tell a kernel about a pair."""

    ON = 0
    MAY_RESET = 1
    """The neuron was on at the step before, or this is step 0."""
    AFTER_PAUSE = 2
    """Steps were skipped since the neuron's previous pair, or since the window began."""
    FIRST = 3
    """This is the neuron's first pair in the window."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """The pairs are sorted by step, then by neuron."""

    starts: np.ndarray
    """This is int32 [steps + 1]. The pairs of step t are `starts[t]` up to `starts[t + 1]`."""
    neurons: np.ndarray
    """This is the neuron of each pair, int32 [pairs]."""

    @classmethod
    def of(cls, table: np.ndarray) -> "Schedule":
        """Make it from bool [steps, size]."""
        pairs, size = np.flatnonzero(table), table.shape[1]
        starts = np.searchsorted(pairs, np.arange(len(table) + 1) * size)
        neurons = pairs - np.repeat(np.arange(len(table)) * size, np.diff(starts))
        return cls(starts.astype(np.int32), neurons.astype(np.int32))


@dataclass(frozen=True, eq=False)
class Timing:
    """Says how a gated layer goes through time."""

    on: On
    skips_off_steps: bool
    flags: frozenset[Flag]
    """Its kernel reads these flags."""


class Window:
    """Holds the schedules of a circuit over a stretch of time. A call may use any part of it."""

    def __init__(self, start: int, steps: int, masks: list[Mask], timings: list[Timing]) -> None:
        widest = max(mask.size for mask in masks)
        if steps * widest >= 2**31:
            raise ValueError(f"steps × neurons must be below 2**31 in one call, got {steps} × {widest}; use stream")
        self.start, self.steps, stretch = start, steps, Stretch(start, steps)
        partial: list[Mask] = [mask for mask in masks if not isinstance(mask, Everyone)]
        self.schedules = {mask: Schedule.of(stretch(mask)) for mask in partial}
        self.flags = {timing: _flags(timing, stretch) for timing in timings if timing.flags}
        """Each is uint8 [pairs]."""
        self.pauses = {timing: _pauses(timing.on, stretch) for timing in timings if Flag.FIRST in timing.flags}
        """Each is int64 [3, size]: the steps skipped before a neuron's first pair, in a pause, and after its last."""
        self.prepared: dict[object, object] = {}
        """A back end keeps its own tables for this window here."""

    def pairs(self, mask: Mask, offset: int, steps: int) -> int:
        if isinstance(mask, Everyone):
            return steps * mask.size
        starts = self.schedules[mask].starts
        return int(starts[offset + steps] - starts[offset])

    def on_at(self, mask: Mask, step: int) -> np.ndarray:
        """Return bool [size], for a `step` counted from the window's start."""
        schedule, on = self.schedules[mask], np.zeros(mask.size, dtype=bool)
        on[schedule.neurons[schedule.starts[step] : schedule.starts[step + 1]]] = True
        return on


def _flags(timing: Timing, stretch: Stretch) -> np.ndarray:
    on, rhythm = stretch(timing.on), timing.on.rhythm
    opening = timing.on.per_neuron(rhythm.at(stretch.start - 1).numpy()) | (stretch.start == 0)
    before = np.concatenate([opening[None], on[:-1]])
    flags = on.view(np.uint8) << Flag.ON.value | before.view(np.uint8) << Flag.MAY_RESET.value
    if not timing.skips_off_steps:
        return flags.flatten()
    flags[1:] |= (~on[:-1]).view(np.uint8) << Flag.AFTER_PAUSE.value
    flags[on.argmax(axis=0), np.arange(timing.on.size)] |= 1 << Flag.FIRST.value
    return flags[on]


def _pauses(mask: On, stretch: Stretch) -> np.ndarray:
    on, between = stretch(mask), mask.per_neuron((mask.rhythm.period - mask.rhythm.on).numpy())
    return np.stack([on.argmax(axis=0), between, np.where(on.any(axis=0), on[::-1].argmax(axis=0), len(on))])


class Windows:
    """Keeps the few most recent windows of a circuit, so that a stream's schedules do not grow with its position."""

    def __init__(self, masks: list[Mask], timings: list[Timing], must_be_exact: bool) -> None:
        self._masks, self._timings = masks, timings
        # A closed-form pause is measured from the ends of the call.
        self._must_be_exact = must_be_exact or any(Flag.FIRST in timing.flags for timing in timings)
        self._ahead = min(_STREAM_STEPS, _STREAM_ENTRIES // max(mask.size for mask in masks))
        self._recent: list[Window] = []

    def covering(self, start: int, steps: int) -> Window:
        for window in self._recent:
            spare = window.start + window.steps - start - steps
            if window.start <= start and spare >= 0 and (window.steps == steps or not self._must_be_exact):
                return window
        length = steps if self._must_be_exact or start == 0 else max(steps, self._ahead)
        window = Window(start, length, self._masks, self._timings)
        self._recent = [window, *self._recent[: _WINDOWS_KEPT - 1]]
        return window
