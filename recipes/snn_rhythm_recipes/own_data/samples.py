"""Samples with their targets, and the lists of them that folders, tables and datasets give."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from snn_rhythm_recipes.data.arrays import ARRAY_ENDINGS
from snn_rhythm_recipes.data.audio import AUDIO_FILES
from snn_rhythm_recipes.data.events import EVENT_ENDINGS
from snn_rhythm_recipes.data.files import folded, reading
from snn_rhythm_recipes.data.tables import TABLE_ENDINGS
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.series import Pair, RowWindow
from snn_rhythm_recipes.own_data.targets import Target

if TYPE_CHECKING:
    from snn_rhythm_recipes.own_data.columns import Columns

AUDIO_ENDINGS = tuple(pattern[1:] for pattern in AUDIO_FILES)
ENDINGS = (*AUDIO_ENDINGS, *EVENT_ENDINGS, *ARRAY_ENDINGS, *TABLE_ENDINGS)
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

    def pair(self) -> Pair:
        """The target is None if the item is an input alone."""
        with reading(self):
            item = self.dataset[self.place]
            parts = item if isinstance(item, tuple | list) else [item]
            if len(parts) not in (1, 2):
                raise RecipeError(f"{self} must be a pair of an input and a target")
            x, *y = (np.asarray(part.detach().cpu() if isinstance(part, torch.Tensor) else part) for part in parts)
        return Pair(x, y[0] if y else None, str(self))


Source = Path | DatasetItem | RowWindow | Pair


@dataclass(slots=True)
class Sample:
    source: Source
    label: str
    """Empty unless the target is one class."""
    split: str | None = None
    group: str | None = None
    """Samples of one group, such as a speaker's, stay in one split."""
    digest: str = ""
    """Of a file's content."""
    values: Any = ()
    """The target, where it is values for the whole sample. Of a dataset's item it is a digest of the target."""


@dataclass
class Inventory:
    samples: list[Sample]
    notes: list[str] = field(default_factory=list)
    """What the user should know about how they were found."""
    classes: list[str] | None = None
    """In their order, where the source has one."""
    target: Target = field(default_factory=Target)
    codes: dict[Any, str] = field(default_factory=dict)
    """Where each step has a class, the one that each stored number stands for."""
    headings: tuple[str, ...] = ()
    """Those of a manifest's targets."""
    unlabelled: list[str] = field(default_factory=list)
    """The rows of a manifest whose label is a word such as n/a."""
    columns: "Columns | None" = None
    window: int | None = None
    """The roles in the tables of signals, and the rows that make a sample."""
    column_splits: set[str | None] = field(default_factory=set)
    """The splits that a column of those tables names."""


def split_named(name: str) -> str | None:
    """The split that a folder's name, a file's or a cell stands for."""
    return _SPLIT_WORDS.get("".join(filter(str.isalnum, folded(name))))
