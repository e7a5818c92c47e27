"""Labelled samples, and the lists of them that folders, manifests and datasets give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from snn_rhythm_recipes.data.arrays import ARRAY_ENDINGS
from snn_rhythm_recipes.data.audio import AUDIO_FILES
from snn_rhythm_recipes.data.events import EVENT_ENDINGS
from snn_rhythm_recipes.data.files import folded, reading
from snn_rhythm_recipes.errors import RecipeError

AUDIO_ENDINGS = tuple(pattern[1:] for pattern in AUDIO_FILES)
ENDINGS = (*AUDIO_ENDINGS, *EVENT_ENDINGS, *ARRAY_ENDINGS)
SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    word + suffix: split
    for split, words in zip(
        SPLITS, ("train training", "validation validate valid val dev", "test testing"), strict=True
    )
    for word in words.split()
    for suffix in ("", "set", "data")
}


class DatasetItem(NamedTuple):
    """It is read anew each time, so that the dataset's own random transforms work."""

    dataset: Any
    place: int
    split: str

    def __str__(self) -> str:
        return f"item {self.place} of the {self.split} dataset"

    def pair(self) -> tuple[np.ndarray, Any]:
        with reading(self):
            item = self.dataset[self.place]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise RecipeError(f"{self} must be a pair of an input and a label")
        x, label = (part.detach().cpu().numpy() if isinstance(part, torch.Tensor) else part for part in item)
        if np.size(label) != 1 or (np.asarray(label).dtype.kind == "f" and not float(np.ravel(label)[0]).is_integer()):
            raise RecipeError(f"{self} must have one class as its label, a whole number or a name")
        label = np.ravel(label)[0].item()
        return np.asarray(x), label if isinstance(label, str) else int(label)


Source = Path | DatasetItem


@dataclass(slots=True)
class Sample:
    source: Source
    label: str
    split: str | None = None
    group: str | None = None
    """Samples of one group, such as a speaker's, stay in one split."""
    digest: str = ""
    """Of a file's content."""


@dataclass
class Inventory:
    samples: list[Sample]
    notes: list[str] = field(default_factory=list)
    """What the user should know about how they were found."""
    classes: list[str] | None = None
    """In their order, where the source has one."""


def split_named(name: str) -> str | None:
    """The split that a folder's name, a file's or a cell stands for."""
    return _SPLIT_WORDS.get("".join(filter(str.isalnum, folded(name))))


def list_datasets(datasets: Any) -> Inventory:
    """From a `Dataset`, or a mapping from the splits' names to them."""
    samples, labels = [], []
    parts = datasets if isinstance(datasets, Mapping) else {"train": datasets}
    for name, dataset in parts.items():
        if (split := split_named(str(name))) is None:
            raise RecipeError(f"the datasets must be named train, validation and test, got {name!r}")
        if isinstance(dataset, Path | torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise RecipeError(f"expected a task's name, or a Dataset with a length and indices, got {dataset!r}")
        for place in range(len(dataset)):
            samples.append(Sample(item := DatasetItem(dataset, place, split), "", split))
            labels.append(item.pair()[1])
    names: Any = next((dataset.classes for dataset in parts.values() if hasattr(dataset, "classes")), [])
    order = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    is_named = isinstance(names, list | tuple) and all(label in range(len(names)) for label in order)
    named = {label: str(names[label] if is_named else label) for label in order}
    if len(set(named.values())) < len(named):
        named = {label: str(label) for label in order}
    for sample, label in zip(samples, labels, strict=True):
        sample.label = named[label]
    return Inventory(samples, classes=list(dict.fromkeys(named.values())))
