"""A guard is a cheap check that something which a plan assumed still holds. Guards also find the plan's tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.compiler.capture.objects import BY_VALUE, CONTAINERS
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.tables import Accessors
from snn_rhythm.support import private

_MOST_ITEMS, _MOST_BYTES = 20_000, 1 << 20
_TENSOR, _STATE_TYPES = object(), ({str}, {Tensor})


class Identity:
    """Equal to another only around the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def describe(value: Any, leaves: list[Any], visit: Callable[[Any], Any] | None = None) -> Any:
    """Return something that is equal for values which Python code cannot tell apart, but for their tensors.

    Tensors and mutable containers are appended to `leaves`. `visit` is shown each object, and returns what to describe.
    """
    kind = type(value)
    if kind is dict and visit is None and ({*map(type, value)}, {*map(type, value.values())}) == _STATE_TYPES:
        leaves += value, *value.values()  # This is a short cut for a stream, which describes its state at every step.
        return kind, [*value], [_TENSOR] * len(value)
    seen = value if visit is None else visit(value)
    if isinstance(value, Tensor):
        leaves.append(value)
        return _TENSOR
    if kind is not torch.Size and isinstance(value, CONTAINERS):
        if len(seen) > _MOST_ITEMS or len(leaves) > _MOST_ITEMS:
            raise Refusal(f"it reads a {kind.__name__} of more than {_MOST_ITEMS} items", "Keep them in a tensor.")
        if not isinstance(value, tuple | frozenset):
            leaves.append(value)
        if not isinstance(value, dict):
            return kind, [describe(item, leaves, visit) for item in seen]
        keys = [key if type(key) is str else describe(key, leaves, visit) for key in seen]
        return kind, keys, [describe(item, leaves, visit) for item in type(seen).values(seen)]
    if isinstance(value, BY_VALUE):
        return kind, value
    if isinstance(value, np.ndarray):
        if value.nbytes > _MOST_BYTES or value.dtype.hasobject:
            raise Refusal(f"it reads a NumPy array of objects or of over {_MOST_BYTES} bytes", "Make it a tensor.")
        return value.dtype, value.shape, seen.tobytes()
    return Identity(value)


class Contents:
    """Checks the values of small tensors, on which Python code has branched or from which a schedule was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._saved = [tensor.detach().clone() for tensor in tensors]
        self._seen: tuple[list[Any], Any] = ([], None)

    def hold(self, tensors: Sequence[Tensor], by_version: bool = False) -> bool:
        """Return whether they are as saved. `by_version` skips tensors that PyTorch has not seen edited."""
        seen, versions = self._seen
        if by_version and versions == private.versions(tensors) and all(map(is_, tensors, seen)):
            return True
        if not all(map(_equal, tensors, self._saved)):
            return False
        if by_version:
            self._seen = list(tensors), private.versions(tensors)
        return True


def _equal(tensor: Tensor, saved: Tensor) -> bool:
    return tensor.device == saved.device and tensor.dtype == saved.dtype and torch.equal(tensor, saved)


class Entry(NamedTuple):
    """One attribute, global or variable, as it was before the recorded call."""

    table: Mapping[Any, Any]
    key: Any
    value: Any
    description: Any
    leaves: list[Any]


class Absence(NamedTuple):
    """A table must have none of these `keys` or, if it has an `order`, no others."""

    table: Mapping[Any, Any]
    keys: frozenset[Any]
    order: list[Any] | None
    """The keys that must follow each other as they did."""

    def holds(self) -> bool:
        if self.order is None:
            return not any(map(self.table.__contains__, self.keys))
        return self.keys.issuperset(self.table) and [*filter({*self.order}.__contains__, self.table)] == self.order


@dataclass
class Assumptions:
    """All that a recorded call took for granted."""

    arguments: Entry
    entries: list[Entry]
    absences: list[Absence]
    typed_entries: list[tuple[Mapping[Any, Any], Any, tuple[type, ...]]]
    """Counters and histories, of which only the type matters."""
    classes: list[tuple[Any, type]]
    sources: list[Any]
    """The tensors and containers that a plan is to be given."""
    traits: dict[int, dict[str, Any]]
    """For each tensor among them, by its id, the properties that matter."""
    read: list[Tensor]
    """Those whose values matter."""
    waves: list[tuple[dict[str, Tensor], str]]


class Guards:
    """Checks `Assumptions`. Lists that belong together are equally long, so that most checks are one pass in C."""

    def __init__(self, assumed: Assumptions) -> None:
        tensors = [entry for entry in assumed.entries if isinstance(entry.value, Tensor)]
        others = [entry for entry in assumed.entries if not isinstance(entry.value, Tensor)]
        described = [entry for entry in others if entry.leaves or _has_array(entry.value)]
        same = [entry for entry in others if not entry.leaves and not _has_array(entry.value)]
        self._arguments = assumed.arguments.description
        self._same = _columns([entry[:3] for entry in same if not isinstance(entry.table, Accessors)], 3)
        held = [(*entry.table.places[entry.key], entry.value) for entry in same if isinstance(entry.table, Accessors)]
        self._held = _columns(held, 3)
        self._tensors = _columns([entry[:2] for entry in tensors], 2)
        self._described, self._entries = [(*entry[:2], entry.description) for entry in described], same
        self._absences, self._keys = assumed.absences, list[Any]()
        self._sized = [each.table for each in assumed.absences]
        self._closed = [each.table for each in assumed.absences if each.order and isinstance(each.table, dict)]
        self._open = [each.table for each in assumed.absences if each.order is None and each.table]
        self._typed_entries, self._classes = assumed.typed_entries, _columns(assumed.classes, 2)
        self._waves: Any = *_columns(assumed.waves, 2), Contents([table[name] for table, name in assumed.waves])

        leaves = [leaf for entry in (assumed.arguments, *tensors, *described) for leaf in entry.leaves]
        self._constants = [source for source in assumed.sources if not any(source is leaf for leaf in leaves)]
        places = {id(leaf): at for at, leaf in reversed([*enumerate([*leaves, *self._constants])])}
        used = {id(source) for source in assumed.sources}
        self._sources = _picker([places[id(source)] for source in assumed.sources])
        aliases = [
            (places[id(leaf)], at) for at, leaf in enumerate(leaves) if id(leaf) in used and places[id(leaf)] != at
        ]
        self._aliases = [*map(_picker, _columns(aliases, 2))] * bool(aliases)
        self._read = assumed.read and (_picker([places[id(each)] for each in assumed.read]), Contents(assumed.read))
        # Of a tensor that no operation used, it matters only that it is one.
        traits = {id(entry.value): {"layout": entry.value.layout} for entry in tensors} | assumed.traits
        groups: dict[tuple[str, ...], list[tuple[int, Any]]] = {}
        for at, leaf in enumerate(leaves):
            if own := traits.get(id(leaf)):
                if (device := own.get("device")) is not None and device.type == "cpu":  # This is quicker to ask.
                    own = {"is_cpu": True} | {name: trait for name, trait in own.items() if name != "device"}
                groups.setdefault(tuple(own), []).append((at, (*own.values(),) if len(own) > 1 else own["layout"]))
        self._traits = [
            (_getter(names), _picker(at), own) for names, group in groups.items() for at, own in [_columns(group, 2)]
        ]

    def sources(self, arguments: Any) -> Sequence[Any] | None:
        """Return the plan's sources for a call with these arguments, or None if an assumption no longer holds."""
        try:
            leaves = self._leaves(arguments)
            if leaves is None:
                return None
            for get, pick, expected in self._traits:
                if [*map(get, pick(leaves))] != expected:
                    return None
        except (Refusal, KeyError, AttributeError, ValueError):  # Something is too large, gone, or of another kind.
            return None
        if self._aliases and not all(map(is_, self._aliases[0](leaves), self._aliases[1](leaves))):
            return None
        if self._read:
            tensors = self._read[0](leaves)
            # Comparing waits for a card. That is spared for whole numbers, such as snnTorch's choice of reset.
            is_spared = not all(each.is_cpu for each in tensors) and not any(map(torch.is_floating_point, tensors))
            if not self._read[1].hold(tensors, by_version=is_spared):
                return None
        tables, names, waves = self._waves  # A rhythm's buffers count edits through `.data` too.
        return self._sources(leaves) if waves.hold([*map(getitem, tables, names)], by_version=True) else None

    def _leaves(self, arguments: Any) -> list[Any] | None:
        leaves: list[Any] = []
        (tables, keys, objects), (owners, names, held) = self._same, self._held
        if self._arguments and describe(arguments, leaves) != self._arguments:
            return None
        if [*map(type, self._classes[0])] != self._classes[1]:
            return None
        found = chain(map(getitem, tables, keys), map(object.__getattribute__, owners, names))
        if not all(map(is_, found, chain(objects, held))) and _first_changed(self._replaced(), []) is not None:
            return None
        # A key that takes the place of another leaves the size as it was, but goes to the end.
        newest = map(next, map(reversed, self._open), repeat(None))  # type: ignore[arg-type]
        if (keys := [*map(len, self._sized), *newest, *map(tuple, self._closed)]) != self._keys:
            if not all(map(Absence.holds, self._absences)):
                return None
            self._keys = keys
        if self._typed_entries and any(type(table[key]) not in kinds for table, key, kinds in self._typed_entries):
            return None
        leaves += map(getitem, *self._tensors)
        return None if _first_changed(self._described, leaves) is not None else leaves + self._constants

    def _replaced(self) -> list[tuple[Any, Any, Any]]:
        """Return the entries that hold another object now, which may yet be an equal one."""
        return [(table, key, seen) for table, key, old, seen, _ in self._entries if table[key] is not old]

    def culprit(self, arguments: Any) -> str:
        """Name something that has changed, for a message."""
        try:
            key = _first_changed([*self._replaced(), *self._described], [])
            is_argument = describe(arguments, []) != self._arguments
        except (Refusal, KeyError):
            key, is_argument = None, False
        return "an argument" if is_argument else "a tensor's shape or value" if key is None else repr(key)


def _first_changed(entries: Collection[tuple[Any, Any, Any]], leaves: list[Any]) -> Any:
    for table, key, description in entries:
        if describe(table[key], leaves) != description:
            return key
    return None


def _has_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, tuple) and any(map(_has_array, value)))


def _getter(names: tuple[str, ...]) -> Callable[[Tensor], Any]:
    """Return a function that gives these traits of a tensor. Its strides, which come last, take a call."""
    get = attrgetter(*(name for name in names if name != "stride"))
    return (lambda tensor: (*get(tensor), tensor.stride())) if "stride" in names else get


def _columns(rows: Sequence[Sequence[Any]], count: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(count)]


def _picker(indices: list[int]) -> Callable[[list[Any]], Any]:
    return itemgetter(*indices) if len(indices) > 1 else lambda items: [items[index] for index in indices]
