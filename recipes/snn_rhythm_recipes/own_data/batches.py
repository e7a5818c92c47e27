"""Samples of unequal length as padded batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from snn_rhythm_recipes.data.cache import SampleCache
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.encodings import Encoding
from snn_rhythm_recipes.own_data.samples import DatasetItem, Sample
from snn_rhythm_recipes.own_data.series import Pair, RowWindow
from snn_rhythm_recipes.own_data.targets import NO_LABEL, Target

_CACHE_VERSION = 2


class Recordings(Split):
    """Batches of inputs [T, B, ...], their truth as `Target` has it, and the lengths [B] after which both are padding.

    `codes` gives the class that each number stands for, where each step has one.
    """

    def __init__(
        self,
        samples: list[Sample],
        classes: list[str],
        encoding: Encoding,
        target: Target,
        codes: dict[Any, str],
        augment: bool = False,
        may_stretch: bool = False,
    ) -> None:
        self.samples, self.encoding, self.target, self.codes = samples, encoding, target, codes
        self.augment, self.may_stretch = augment, may_stretch
        self.epoch_size: int | None = None
        """How many samples an epoch shows, if it is not one pass over them."""
        self.numbers = {name: number for number, name in enumerate(classes)}
        self.cache = SampleCache((_CACHE_VERSION, encoding.model_dump(exclude={"mean", "deviation"})))

    def __len__(self) -> int:
        return len(self.samples)

    def identity(self) -> Sequence[Any]:
        return [(each.digest, self.numbers[each.label] if each.label else each.values) for each in self.samples]

    def training_order(self, rng: np.random.Generator) -> np.ndarray:
        size = self.epoch_size or len(self)
        return np.concatenate([rng.permutation(len(self)) for _ in range(-(-size // len(self)))])[:size]

    def read(self, sample: Sample, rng: np.random.Generator | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Its input and its target, not yet scaled. With `rng`, a window is moved. A file is decoded only once."""
        source = sample.source.moved(rng) if rng and isinstance(sample.source, RowWindow) else sample.source
        pair = None if isinstance(source, Path) else source.pair()
        if not (sample.digest and self.encoding.is_cached):
            x = self.encoding.read(pair or source)
        else:
            if sample.digest not in self.cache:
                self.cache[sample.digest] = self.encoding.read(source)
            x = self.cache[sample.digest]
        if pair and self.target.per_step:
            return x, self._each_step(pair, len(x))
        if self.target.kind == "classes":
            return x, np.array(self.numbers[sample.label])
        return x, np.ravel(pair.y if pair and isinstance(source, DatasetItem) else sample.values).astype(np.float64)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        read = [self.read(self.samples[index], rng if self.augment else None) for index in indices]
        inputs, truths = [self.encoding.standardised(x) for x, _ in read], [self.target.scaled(y) for _, y in read]
        if self.augment:
            inputs = [self.encoding.augmented(x, rng, self.may_stretch) for x in inputs]
        padding = NO_LABEL if self.target.kind == "classes" else torch.nan
        truth = pad_sequence(truths, True, padding) if self.target.per_step else torch.stack(truths)
        return pad_sequence([torch.from_numpy(x) for x in inputs]), truth, torch.tensor([len(x) for x in inputs])

    def _each_step(self, pair: Pair, steps: int) -> np.ndarray:
        if self.target.horizon:
            y = self.target.changes(pair.y, steps)
        elif len(pair.y) != steps:
            raise RecipeError(f"{pair} has {steps} steps, and {len(pair.y)} targets")
        elif self.target.kind == "values":
            y = pair.y.reshape(steps, -1).astype(np.float64)
        else:
            codes, places = np.unique(pair.y.ravel(), return_inverse=True)
            y = np.array([self.numbers[self.codes[code]] if code in self.codes else NO_LABEL for code in codes])[places]
        y[: pair.warm_up] = NO_LABEL if self.target.kind == "classes" else np.nan
        return y


class Moments:
    """The running mean and deviation of each feature or channel, over samples [T, features, ...]. NaN is left out."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = np.zeros(1), np.zeros(1), np.zeros(1)
        self.zeros, self.is_whole = 0, True

    def add(self, x: np.ndarray) -> None:
        values = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]).astype(np.float64)
        is_known = ~np.isnan(values)
        values, count = np.where(is_known, values, 0), is_known.sum(axis=0)
        self.zeros += int(count.sum()) - int(np.count_nonzero(values))
        self.is_whole = self.is_whole and bool((values >= 0).all() and (values == np.rint(values)).all())
        # Merged as Chan et al. do, since a sum of squares loses a small spread about a large mean.
        mean, share = values.sum(axis=0) / count.clip(1), count / (self.count + count).clip(1)
        squares = (np.square(values - mean) * is_known).sum(axis=0)
        self.squares = self.squares + squares + (mean - self.mean) ** 2 * self.count * share
        self.count, self.mean = self.count + count, self.mean + (mean - self.mean) * share

    @property
    def are_spikes(self) -> bool:
        """Counts that are mostly zero, which are best left as they are."""
        return self.is_whole and 2 * self.zeros >= self.count.sum()

    @property
    def deviation(self) -> np.ndarray:
        """1 for a feature that is constant."""
        deviation = np.sqrt(self.squares / self.count.clip(1))
        return np.where(deviation > 1e-12 * np.abs(self.mean) + 1e-30, deviation, 1)
