"""A *mask* says which neurons of a layer are computed at each step. It is an expression that holds for all time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np
import torch

from snn_rhythm.rhythms.rhythm import Rhythm

_WAVE = ("period", "on", "shift")


@dataclass(frozen=True, eq=False)
class Index:
    """Gives each neuron of a layer the one of another layer that it reads, or -1 for a zero."""

    sources: np.ndarray
    """This is int32 [size]."""


@dataclass(frozen=True)
class Everyone:
    size: int


@dataclass(frozen=True, eq=False)
class On:
    """These are the neurons that a rhythm has on."""

    rhythm: Rhythm
    """This is a copy on the CPU, which nothing else changes."""
    spread: np.ndarray | None
    """If neurons share waves, this is the wave of each."""
    size: int

    @classmethod
    def of(cls, rhythm: Rhythm, features: tuple[int, ...]) -> "On":
        shape = rhythm.fit(features)
        with torch.device("cpu"):
            own = Rhythm.from_steps(*(getattr(rhythm, name).cpu().flatten() for name in _WAVE))
        own.wrap.fill_(int(rhythm.wrap))
        spread = np.broadcast_to(np.arange(len(own.period)).reshape(shape), features).flatten()
        return cls(own, None if len(spread) == len(own.period) else spread, len(spread))

    def per_neuron(self, per_wave: np.ndarray) -> np.ndarray:
        """Spread [..., waves] out to [..., size]."""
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


NEVER = -1


class Labels:
    """Labels neurons with integers, such that two with the same label are computed at the same steps.

    Labels of different masks can be compared too. A neuron that is labelled `NEVER` is in its mask at no step.
    """

    def __init__(self) -> None:
        self._known: dict[Mask, np.ndarray] = {}
        self._used = 1  # Those who are always on have the label 0.

    def __call__(self, mask: Mask) -> np.ndarray:
        """Return int64 [size]."""
        if mask not in self._known:
            self._known[mask] = self._label(mask)
        return self._known[mask]

    def _label(self, mask: Mask) -> np.ndarray:
        match mask:
            case Everyone():
                return np.zeros(mask.size, dtype=np.int64)
            case On():
                return mask.per_neuron(self._fresh([getattr(mask.rhythm, name).numpy() for name in _WAVE]))
            case Both():
                parts = np.stack([self(part) for part in mask.parts])
                return np.where(parts.min(axis=0) == NEVER, NEVER, self._fresh(parts))
            case Either():
                parts = np.stack([self(part) for part in mask.parts])
                highest = parts.max(axis=0)
                return np.where(((parts == highest) | (parts == NEVER)).all(axis=0), highest, self._fresh(parts))
            case Gathered():
                return np.append(self(mask.mask), NEVER)[mask.index.sources]
            case Scattered():
                readers, sources = self(mask.mask), mask.index.sources
                highest, is_mixed = np.full(mask.size + 1, NEVER), np.zeros(mask.size + 1, dtype=bool)
                np.maximum.at(highest, sources, readers)  # The last entry takes the -1s.
                is_mixed[sources[(readers != highest[sources]) & (readers != NEVER)]] = True
                return np.where(is_mixed, self._fresh([np.arange(mask.size + 1)]), highest)[:-1]
            case _:
                assert_never(mask)

    def _fresh(self, traits: Iterable[np.ndarray]) -> np.ndarray:
        """Make new labels, which are equal where all `traits` are."""
        labels: Any = 0
        for trait in traits:
            labels = np.unique(labels * len(trait) + np.unique(trait, return_inverse=True)[1], return_inverse=True)[1]
        self._used += len(labels)
        return labels + self._used - len(labels)


def by_channel(mask: Mask, channels: int) -> Mask | None:
    """Return a mask of whole channels that adds to `mask` only neurons which it never has, or None if there is none.

    Pooling leaves such neurons at the edge of an odd size.
    """
    labels = Labels()(mask).reshape(channels, -1)
    highest = labels.max(axis=1, keepdims=True)
    if (labels == highest).all():
        return mask
    if not ((labels == highest) | (labels == NEVER)).all():
        return None
    leaders = np.arange(channels) * labels.shape[1] + labels.argmax(axis=1)
    return Gathered(mask, Index(leaders.repeat(labels.shape[1]).astype(np.int32)), mask.size)


class Stretch:
    """Evaluates masks over `steps` steps from `start`, each once."""

    def __init__(self, start: int, steps: int) -> None:
        self.start, self.steps = start, steps
        self._tables: dict[Mask, np.ndarray] = {}

    def __call__(self, mask: Mask) -> np.ndarray:
        """Return bool [steps, size]."""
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
