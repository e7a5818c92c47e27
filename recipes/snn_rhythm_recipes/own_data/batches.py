"""Samples of unequal length as padded batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from snn_rhythm_recipes.data.cache import SampleCache
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.own_data.encodings import Encoding
from snn_rhythm_recipes.own_data.samples import Sample

_CACHE_VERSION = 2


class Recordings(Split):
    """Batches of inputs [T, B, ...], labels [B], and the lengths [B] after which the inputs are zeros."""

    def __init__(
        self,
        samples: list[Sample],
        classes: list[str],
        encoding: Encoding,
        augment: bool = False,
        may_stretch: bool = False,
    ) -> None:
        self.samples, self.encoding, self.augment, self.may_stretch = samples, encoding, augment, may_stretch
        self.numbers = {name: number for number, name in enumerate(classes)}
        self.cache = SampleCache((_CACHE_VERSION, encoding.model_dump(exclude={"mean", "deviation"})))

    def __len__(self) -> int:
        return len(self.samples)

    def identity(self) -> Sequence[Any]:
        return [(sample.digest, self.numbers[sample.label]) for sample in self.samples]

    def read(self, sample: Sample) -> np.ndarray:
        """Not yet standardised. A file is decoded only the first time."""
        if not (sample.digest and self.encoding.is_cached):
            return self.encoding.read(sample.source)
        if sample.digest not in self.cache:
            self.cache[sample.digest] = self.encoding.read(sample.source)
        return self.cache[sample.digest]

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        samples = [self.samples[index] for index in indices]
        inputs = [self.encoding.standardised(self.read(sample)) for sample in samples]
        if self.augment:
            inputs = [self.encoding.augmented(x, rng, self.may_stretch) for x in inputs]
        padded = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(x) for x in inputs])
        labels = torch.tensor([self.numbers[sample.label] for sample in samples])
        return padded, labels, torch.tensor([len(x) for x in inputs])


class Moments:
    """The running mean and deviation of each feature or channel, over samples [T, features, ...]."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(1), np.zeros(1)
        self.zeros, self.is_whole = 0, True

    def add(self, x: np.ndarray) -> None:
        self.zeros += x.size - int(np.count_nonzero(x))
        self.is_whole = self.is_whole and bool((x >= 0).all() and (x == np.rint(x)).all())
        values = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]).astype(np.float64)
        # Merged as Chan et al. do, since a sum of squares loses a small spread about a large mean.
        mean, total = values.mean(axis=0), self.count + len(values)
        self.squares = self.squares + len(values) * (values.var(axis=0) + (mean - self.mean) ** 2 * self.count / total)
        self.count, self.mean = total, self.mean + (mean - self.mean) * len(values) / total

    @property
    def are_spikes(self) -> bool:
        """Counts that are mostly zero, which are best left as they are."""
        return self.is_whole and 2 * self.zeros >= self.count * len(self.mean)

    @property
    def deviation(self) -> np.ndarray:
        """1 for a feature that is constant."""
        deviation = np.sqrt(self.squares / self.count)
        return np.where(deviation > 1e-7 * np.abs(self.mean) + 1e-30, deviation, 1)
