"""Classes and splits, such that no group and no recording lies in two splits."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import networkx as nx
import numpy as np

from snn_rhythm_recipes.data.cells import as_number, decimal_mark
from snn_rhythm_recipes.data.files import folded
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.columns import is_class_heading
from snn_rhythm_recipes.own_data.samples import SPLITS, Inventory, Sample
from snn_rhythm_recipes.own_data.targets import Target, are_classes


def settle_classes(inventory: Inventory, match_case: bool) -> list[str]:
    """The classes in order. Unless `match_case`, labels that differ only in it take the commonest spelling."""
    if inventory.classes is not None:
        return inventory.classes
    spellings: dict[str, list[str]] = defaultdict(list)
    for label, _ in Counter(sample.label for sample in inventory.samples).most_common():
        spellings[label if match_case else folded(label)].append(label)
    for alike in (each for each in spellings.values() if len(each) > 1):
        inventory.notes.append(f"{' and '.join(map(repr, alike))} are one class; data.match_case=true parts them")
    names = {label: alike[0] for alike in spellings.values() for label in alike}
    for sample in inventory.samples:
        sample.label = names[sample.label]
    return in_order(names.values())


def in_order(names: Iterable[str]) -> list[str]:
    """Whole numbers go by value, so that the tenth output of a user's module is class 10."""
    return sorted(set(names), key=lambda name: (len(name) if name.isdecimal() else np.inf, folded(name), name))


def settle_target(inventory: Inventory, has_classes: bool | None) -> None:
    """Turns labels that are numbers to estimate into `values`. Those of a manifest's further columns are there."""
    names, cells = inventory.headings or ("value",), [[sample.label, *sample.values] for sample in inventory.samples]
    decimal = decimal_mark({cell for row in cells for cell in row}, ";") or "."
    numbers = [[as_number(cell, decimal) for cell in row] for row in cells]
    if has_classes is None:
        known = [number for number, *_ in numbers if number is not None]
        is_text = 2 * len(known) <= len(numbers) or not inventory.headings
        has_classes = len(names) == 1 and (is_text or are_classes(set(known), is_class_heading(names[0])))
    if has_classes and len(names) > 1:
        raise RecipeError("data.target must name one column, since it holds classes")
    if has_classes:
        return
    for sample, row, values in zip(inventory.samples, cells, numbers, strict=True):
        if None in values:
            raise RecipeError(f"{sample.source} has the target {row[values.index(None)]!r}, which is no number")
        sample.label, sample.values = "", values
    inventory.target = Target(kind="values", names=names)


def divide(inventory: Inventory, validation: float, test: float, allow_copies: bool = False) -> dict[str, list[Sample]]:
    """The user's splits, with about these shares of each class held out for those that are missing.

    A test set is made only where the user made no split. The choice is the same for every seed.
    """
    samples, given = inventory.samples, {sample.split for sample in inventory.samples}
    telling = set() if allow_copies else _telling_contents(inventory)
    _require_one_split(samples, telling)
    units = _units(samples, telling)
    parts = {name: [sample for sample in samples if (sample.split or "train") == name] for name in SPLITS}
    pool = [unit for unit in units if (unit[0].split or "train") == "train"]
    order = np.random.default_rng(0).permutation(len(pool))
    pool = [pool[index] for index in order]
    counts = Counter(sample.label for sample in parts["train"])
    for name, share in (("validation", validation), ("test", test if given <= {None, "train"} else 0)):
        if not parts[name] and share:
            held, pool = _held_out(pool, {label: max(1, share * count) for label, count in counts.items()})
            parts[name] = [sample for unit in held for sample in unit]
    parts["train"] = [sample for unit in pool for sample in unit]

    if not parts["train"]:
        raise RecipeError("there are no samples to train on")
    if untrained := sorted({sample.label for sample in samples} - counts.keys()):
        raise RecipeError(f"the class {untrained[0]!r} has no training sample")
    if not parts["validation"]:
        raise RecipeError(
            "there is too little to validate on: a class needs at least two different recordings, in different groups"
        )
    if unseen := sorted(counts.keys() - {sample.label for sample in parts["validation"]}):
        inventory.notes.append(f"{len(unseen)} classes have no validation sample, such as {unseen[0]!r}")
    return {name: part for name, part in parts.items() if part}


def _telling_contents(inventory: Inventory) -> set[str]:
    """The digests whose copy in another split would give its label away.

    One that stands under several labels, such as digital silence, does not. A class that is one pattern repeated
    cannot be held out at all, and the user is told.
    """
    labels: dict[str, set[str]] = defaultdict(set)
    contents: dict[str, Counter] = defaultdict(Counter)
    for sample in inventory.samples:
        if sample.digest:
            labels[sample.digest].add(sample.label)
            contents[sample.label][sample.digest] += 1
    if patterns := {label for label, counts in contents.items() if len(counts) == 1 and counts.total() > 2 and label}:
        inventory.notes.append(f"all files of the class {min(patterns)!r} are the same, so its score shows only memory")
    return {digest for digest, own in labels.items() if len(own) == 1 and not own & patterns}


def _units(samples: list[Sample], telling: set[str]) -> list[list[Sample]]:
    """Sets that must stay together: a group's samples, and the copies of a `telling` content."""
    sets, first = nx.utils.UnionFind(range(len(samples))), {}  # type: ignore[var-annotated]
    for index, sample in enumerate(samples):
        for tie in _ties(sample, telling):
            sets.union(first.setdefault(tie, index), index)
    return [[samples[index] for index in unit] for unit in sorted(map(sorted, sets.to_sets()))]


def _ties(sample: Sample, telling: set[str]) -> list[tuple[str, str]]:
    """What binds a sample to others: its group, and its content."""
    return [("group", sample.group or "")] * bool(sample.group) + [("copy", sample.digest)] * (sample.digest in telling)


def _require_one_split(samples: list[Sample], telling: set[str]) -> None:
    first: dict[tuple[str, str], Sample] = {}
    for sample in samples:
        for kind, tie in _ties(sample, telling):
            if (other := first.setdefault((kind, tie), sample)).split != sample.split:
                places = " and ".join(f"the {each.split} set ({each.source})" for each in (other, sample))
                if kind == "group":
                    raise RecipeError(f"the group {tie!r} is in both {places}")
                raise RecipeError(f"the same recording is in both {places}. If that is meant: data.allow_copies=true")


def _held_out(pool: list[list[Sample]], wanted: dict[str, float]) -> tuple[list[list[Sample]], list[list[Sample]]]:
    """Units that bring each class nearer to its `wanted` count, and the rest, in which every class remains."""
    left, missing = Counter(sample.label for unit in pool for sample in unit), dict(wanted)
    sizes = [Counter(sample.label for sample in unit) for unit in pool]
    taken: set[int] = set()

    def can_spare(size: Counter) -> bool:
        return all(left[label] > count for label, count in size.items())

    def take(index: int) -> None:
        taken.add(index)
        for label, count in sizes[index].items():
            left[label] -= count
            missing[label] -= count

    for index, size in enumerate(sizes):
        if can_spare(size) and sum(abs(missing[c] - n) - abs(missing[c]) for c, n in size.items()) < 0:
            take(index)
    # Where groups are larger than the share, each class that is still absent gets its smallest.
    for index in sorted(set(range(len(pool))) - taken, key=lambda index: (len(pool[index]), index)):
        if can_spare(sizes[index]) and any(missing[label] == wanted[label] for label in sizes[index]):
            take(index)
    return [pool[index] for index in sorted(taken)], [unit for index, unit in enumerate(pool) if index not in taken]
