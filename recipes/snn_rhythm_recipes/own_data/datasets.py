"""The samples of PyTorch's and tonic's datasets, and the kind of target that they have."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn_rhythm_recipes.data.arrays import time_axis_of
from snn_rhythm_recipes.data.digests import digest_of
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import DatasetItem, Inventory, Sample, split_named
from snn_rhythm_recipes.own_data.series import Pair
from snn_rhythm_recipes.own_data.targets import NO_LABEL, Target, are_classes

_MOST_LABELS = 100_000


def list_datasets(datasets: Any, options: DataOptions) -> Inventory:
    """From a `Dataset`, or a mapping from the splits' names to them. A forecast needs no targets."""
    parts = datasets if isinstance(datasets, Mapping) else {"train": datasets}
    items = []
    for name, dataset in parts.items():
        if (split := split_named(str(name))) is None:
            raise RecipeError(f"the datasets must be named train, validation and test, got {name!r}")
        if isinstance(dataset, Path | torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise RecipeError(f"expected a task's name, or a Dataset with a length and indices, got {dataset!r}")
        items += [DatasetItem(dataset, place, split) for place in range(len(dataset))]
    if not items:
        raise RecipeError("the dataset is empty")
    inventory = Inventory([Sample(item, "", item.split) for item in items])
    if options.horizon:
        return inventory

    axis = time_axis_of(item.pair().x for item in items) if options.time_axis is None else options.time_axis
    survey, firsts = _Survey(axis), []
    for sample, item in zip(inventory.samples, items, strict=True):
        y = survey.add(item.pair())
        firsts.append(y.ravel()[:1].tolist()[0])
        sample.values = digest_of([y.astype(str) if y.dtype == object else y])
    inventory.target = target = survey.target(options)
    if target.kind == "classes":
        named = _named(survey.labels - {NO_LABEL} if target.per_step else survey.labels, parts)
        inventory.classes, inventory.codes = list(dict.fromkeys(named.values())), named
        for sample, label in zip(inventory.samples, [] if target.per_step else firsts, strict=False):
            sample.label = named[label]
    return inventory


class _Survey:
    """What the targets have in common."""

    def __init__(self, time_axis: int) -> None:
        self.time_axis, self.follows_the_steps, self.is_real, self.is_text = time_axis, True, False, False
        self.labels: set[Any] = set()
        self.shapes: dict[tuple[int, ...], str] = {}

    def add(self, pair: Pair) -> np.ndarray:
        x, y = pair.x, pair.y
        if y is None or not y.size or not (y.dtype.kind in "biufU" or all(isinstance(each, str) for each in y.flat)):
            raise RecipeError(f"{pair} must be a pair of an input and a target, which is a class or numbers")
        if y.dtype.kind == "f" and np.isinf(y).any():
            raise RecipeError(f"{pair} has an infinite target")
        self.follows_the_steps &= y.size > 1 and y.shape[:1] == x.shape[self.time_axis : self.time_axis + 1]
        self.is_real, self.is_text = self.is_real or y.dtype.kind == "f", self.is_text or y.dtype.kind in "UO"
        self.shapes.setdefault(y.shape, str(pair))
        if len(self.labels) <= _MOST_LABELS:
            self.labels |= set(np.unique(y).tolist())
        return y

    def target(self, options: DataOptions) -> Target:
        per_step = self.follows_the_steps if options.per_step is None else options.per_step
        if per_step and not self.follows_the_steps:
            raise RecipeError("data.per_step needs targets of [steps] or [steps, values], as long as their inputs")
        sizes = {int(np.prod(shape[per_step:])): item for shape, item in self.shapes.items()}
        if len(sizes) > 1:
            raise RecipeError("{} and {} have targets of different shapes".format(*sizes.values()))
        (size,), has_classes = sizes, options.classes
        if has_classes is None:
            has_classes = size == 1 and (not self.is_real or self._are_counted())
        if (has_classes and size > 1) or (self.is_text and not has_classes):
            raise RecipeError(f"{sizes[size]} must have one class, or only numbers, for each sample or step")
        if has_classes:
            return Target(per_step=per_step)
        names = ("value",) if size == 1 else tuple(f"value_{place}" for place in range(size))
        return Target(kind="values", per_step=per_step, names=names)

    def _are_counted(self) -> bool:
        """Whether floating targets are classes."""
        is_whole = all(float(label).is_integer() for label in self.labels)
        return is_whole and are_classes(
            self.labels, min(self.labels) in (0, 1) and max(self.labels) <= len(self.labels)
        )


def _named(labels: set[Any], datasets: Mapping[Any, Any]) -> dict[Any, str]:
    """The labels in order, each with its name in the dataset's `classes` if that has one for all."""
    names: Any = next((dataset.classes for dataset in datasets.values() if hasattr(dataset, "classes")), [])
    order = sorted(labels, key=lambda label: (isinstance(label, str), label))
    plain = {label: str(label if isinstance(label, str) or label % 1 else int(label)) for label in order}
    if isinstance(names, list | tuple) and all(label in range(len(names)) for label in order):
        named = {label: str(names[int(label)]) for label in order}
        return named if len(set(named.values())) == len(named) else plain
    return plain
