"""Which neurons of a layer are computed at each step, as expressions that hold for any stretch of time."""

from dataclasses import dataclass
from typing import assert_never

import numpy as np
import torch

from snn_rhythm.rhythms.rhythm import Rhythm


@dataclass(frozen=True, eq=False)
class Index:
    """For each neuron of a layer, the one of another layer that it reads, or -1 for a zero."""

    sources: np.ndarray
    """int32 [size]."""


@dataclass(frozen=True)
class Everyone:
    size: int


@dataclass(frozen=True, eq=False)
class On:
    """The neurons that a rhythm has on."""

    rhythm: Rhythm
    """A copy on the CPU, which nothing else changes."""
    spread: np.ndarray | None
    """The wave of each neuron, where they do not have one each."""
    size: int

    @classmethod
    def of(cls, rhythm: Rhythm, features: tuple[int, ...]) -> "On":
        shape = rhythm.fit(features)
        with torch.device("cpu"):
            own = Rhythm.from_steps(*(getattr(rhythm, name).cpu().flatten() for name in ("period", "on", "shift")))
        own.wrap.fill_(int(rhythm.wrap))
        spread = np.broadcast_to(np.arange(len(own.period)).reshape(shape), features).flatten()
        return cls(own, None if len(spread) == len(own.period) else spread, len(spread))

    def per_neuron(self, per_wave: np.ndarray) -> np.ndarray:
        """[..., waves] to [..., size]."""
        return per_wave if self.spread is None else per_wave.take(self.spread, axis=-1)


@dataclass(frozen=True)
class Either:
    parts: frozenset["Mask"]
    size: int


@dataclass(frozen=True)
class Both:
    parts: frozenset["Mask"]
    size: int


@dataclass(frozen=True)
class Gathered:
    """This is `mask` gathered through `index`: the neurons whose source is in `mask`."""

    mask: "Mask"
    index: Index
    size: int


@dataclass(frozen=True)
class Scattered:
    """This is `mask` scattered through `index`: the sources of the neurons that are in `mask`."""

    mask: "Mask"
    index: Index
    size: int


Mask = Everyone | On | Either | Both | Gathered | Scattered


def either(masks: list[Mask]) -> Mask:
    if len(set(masks)) == 1 or any(isinstance(mask, Everyone) for mask in masks):
        return masks[0] if len(set(masks)) == 1 else Everyone(masks[0].size)
    return Either(frozenset(masks), masks[0].size)


def both(a: Mask, b: Mask) -> Mask:
    if a == b or isinstance(b, Everyone):
        return a
    return b if isinstance(a, Everyone) else Both(frozenset([a, b]), a.size)


def gathered(mask: Mask, index: Index | None) -> Mask:
    if index is None:
        return mask
    size = len(index.sources)
    return Everyone(size) if isinstance(mask, Everyone) and index.sources.min() >= 0 else Gathered(mask, index, size)


def scattered(mask: Mask, index: Index | None, size: int) -> Mask:
    if index is None:
        return mask
    return Everyone(size) if isinstance(mask, Everyone) else Scattered(mask, index, size)


class Stretch:
    """Evaluates masks over `steps` steps from `start`, each once."""

    def __init__(self, start: int, steps: int) -> None:
        self.start, self.steps = start, steps
        self._tables: dict[Mask, np.ndarray] = {}

    def __call__(self, mask: Mask) -> np.ndarray:
        """bool [steps, size]."""
        if mask not in self._tables:
            self._tables[mask] = self._evaluate(mask)
        return self._tables[mask]

    def _evaluate(self, mask: Mask) -> np.ndarray:
        match mask:
            case Everyone():
                return np.broadcast_to(True, (self.steps, mask.size))
            case On():
                return mask.per_neuron(mask.rhythm.mask(self.steps, self.start).numpy())
            case Either() | Both():
                combine = np.logical_or if isinstance(mask, Either) else np.logical_and
                return combine.reduce([self(part) for part in mask.parts])
            case Gathered():
                return self(mask.mask).take(mask.index.sources, axis=1) & (mask.index.sources >= 0)
            case Scattered():
                table = np.zeros((self.steps, mask.size + 1), dtype=bool)  # The last column takes the -1s.
                steps, neurons = np.nonzero(self(mask.mask))
                table[steps, mask.index.sources[neurons]] = True
                return table[:, :-1]
            case _:
                assert_never(mask)
