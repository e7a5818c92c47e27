"""Splits of a dataset, and the batches that the trainer draws from them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.data.digests import copies, digest_of
from snn_rhythm_recipes.support.progress import progress

Batch = tuple[Tensor, ...]
"""Inputs first, with time as the first axis."""


class Split(ABC):
    """Makes whole batches. All randomness must come from the generator that it is handed."""

    batch_size: int | None = None
    """Overrides the config's, for samples of unequal length."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch: ...

    def training_order(self, rng: np.random.Generator) -> np.ndarray:
        """The samples of one epoch."""
        return rng.permutation(len(self))

    def identity(self) -> Sequence[Any]:
        """What the split is made from, for `digest_of`. A run is resumed only while this stays the same."""
        return []

    def contents(self) -> Sequence[Any]:
        """Each sample with its label, in the forms that `digest_of` takes, to find copies in other splits."""
        return []


class Arrays(Split):
    """Samples in memory: inputs [N, T, ...], multiplied by `scale`, and targets [N, ...]."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray, scale: float | None = 1.0) -> None:
        self.inputs, self.targets, self.scale = inputs, targets, scale

    def __len__(self) -> int:
        return len(self.inputs)

    def identity(self) -> Sequence[Any]:
        return [self.inputs, self.targets]

    def contents(self) -> Sequence[Any]:
        return list(zip(self.inputs, self.targets, strict=True))

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        x = torch.from_numpy(self.inputs[indices]).transpose(0, 1).contiguous()
        return x if self.scale is None else x.float() * self.scale, torch.from_numpy(self.targets[indices]).long()


class Streamed(Split):
    """Samples that are read when needed: `read(item, rng)` gives an input [T, ...] and a target."""

    def __init__(
        self, items: Sequence[Any], read: Callable[[Any, np.random.Generator], tuple[np.ndarray, Any]]
    ) -> None:
        self.items, self.read = items, read

    def __len__(self) -> int:
        return len(self.items)

    def identity(self) -> Sequence[Any]:
        return self.items

    contents = identity

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        inputs, targets = zip(*(self.read(self.items[index], rng) for index in indices), strict=True)
        x, y = torch.from_numpy(np.stack(inputs, axis=1, dtype=np.float32)), torch.from_numpy(np.stack(targets))
        # Whole numbers stack as int32 on Windows before NumPy 2, and PyTorch's losses refuse that.
        return x, y.float() if y.is_floating_point() else y.long()


def fingerprints(splits: dict[str, Split]) -> dict[str, str]:
    return {name: f"{len(split)} samples, {digest_of(split.identity())}" for name, split in splits.items()}


def warn_of_copies(splits: dict[str, Split]) -> None:
    """It is no error, as a public dataset with a few duplicates must still train."""
    if "test" not in splits:
        return
    found = copies(progress(splits["train"].contents(), "looking for copies"), splits["test"].contents())
    if found:
        files = [part for part in found[0] if isinstance(part, Path)] if isinstance(found[0], tuple) else []
        example = f", such as {files[0]}" if files else ""
        print(
            f"warning: {len(found)} of the {len(splits['test'])} test samples are also in the training set{example}",
            file=sys.stderr,
        )


def hold_out(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Indices to train on and to validate on. They are the same for every seed."""
    order, held = np.random.default_rng(0).permutation(count), max(1, round(count * share))
    return order[held:], order[:held]


def batches_per_epoch(split: Split, config: Config, ranks: int) -> int:
    return len(loader(split, config, 0, 0, ranks))


def loader(split: Split, config: Config, epoch: int | None = None, rank: int = 0, ranks: int = 1) -> DataLoader:
    """One rank's share of a training epoch or, with no `epoch`, the split in order and the same for every seed."""
    seed = [0] if epoch is None else [1, config.seed, epoch]
    order = np.arange(len(split)) if epoch is None else split.training_order(np.random.default_rng(seed))
    size = split.batch_size or config.batch_size
    # Every rank must take part in every step.
    batches = [order[first : first + size][rank::ranks] for first in range(0, len(order) - ranks + 1, size)]
    dataset = _Batches(split, batches[: config.limit_batches], [*seed, rank])
    # With a generator of its own, the loader leaves the global one alone. It seeds the workers' global ones.
    generator = torch.Generator().manual_seed(int(np.random.default_rng([*seed, rank]).integers(2**63)))
    return DataLoader(dataset, batch_size=None, num_workers=config.workers, generator=generator)


class _Batches(Dataset):
    def __init__(self, split: Split, batches: list[np.ndarray], seed: list[int]) -> None:
        self.split, self.batches, self.seed = split, batches, seed

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        return self.split.batch(self.batches[index], np.random.default_rng([*self.seed, index]))
