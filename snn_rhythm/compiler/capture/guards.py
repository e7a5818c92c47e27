"""Cheap checks that nothing which a plan assumed has changed. They also collect the tensors that it is to run on."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, call, is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.errors import NotFusableError
from snn_rhythm.support import private

BY_VALUE = (bool, int, float, complex, str, bytes, range, slice, torch.Size, torch.device, torch.dtype, np.generic)
_MOST_ITEMS, _MOST_BYTES = 20_000, 1 << 20
_TENSOR = object()

traits = attrgetter("shape", "dtype", "device", "requires_grad", "layout", "__class__")


class _Same:
    """Equal to another only around the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def describe(value: Any, leaves: list[Any], meet: Callable[[Any], None] | None = None) -> Any:
    """Equal for values that Python code cannot tell apart, but for their tensors.

    Tensors and mutable containers are appended to `leaves`. Any other object is passed to `meet`.
    """
    if isinstance(value, Tensor):
        leaves.append(value)
        return _TENSOR
    kind = type(value)
    if kind is dict and len(value) < _MOST_ITEMS:  # A stream's state, at every call.
        leaves.append(value)
        return kind, [*value], [describe(item, leaves, meet) for item in value.values()]
    if isinstance(value, dict | list | tuple | deque | set | frozenset) and kind is not torch.Size:
        if len(value) > _MOST_ITEMS or len(leaves) > _MOST_ITEMS:
            raise NotFusableError(f"it reads a {kind.__name__} of more than {_MOST_ITEMS} items")
        if not isinstance(value, tuple | frozenset):
            leaves.append(value)
        if isinstance(value, dict):
            return kind, list(value), [describe(item, leaves, meet) for item in value.values()]
        return kind, [describe(item, leaves, meet) for item in value]
    if value is None or isinstance(value, BY_VALUE):
        return kind, value
    if isinstance(value, np.ndarray):
        if value.nbytes > _MOST_BYTES:
            raise NotFusableError(f"it reads a NumPy array of more than {_MOST_BYTES} bytes; make it a tensor")
        return value.dtype, value.shape, value.tobytes(), id(value)
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.__getstate__())
    if meet is not None:
        meet(value)
    return _Same(value)


class Contents:
    """Checks the values of small tensors, on which Python code has branched or from which a schedule was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._saved = [tensor.detach().clone() for tensor in tensors]
        self._seen: tuple[list[Any], Any] = ([], None)

    def hold(self, tensors: Sequence[Tensor], by_version: bool = False) -> bool:
        """`by_version` skips tensors that PyTorch has not seen edited, which misses edits through `.data`."""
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


@dataclass(frozen=True)
class Guards:
    """Lists that belong together are equally long, so that most checks are one pass in C."""

    arguments: Any
    """The description of the call's arguments."""
    same: tuple[list[dict[Any, Any]], list[Any], list[Any]]
    """Tables, keys, and the objects that they must still hold."""
    same_by_call: tuple[list[Callable[[], Any]], list[Any]]
    """The same, for what is in no table."""
    sized: tuple[list[Any], list[int]]
    typed: tuple[list[Any], list[type]]
    tensors: tuple[list[dict[Any, Any]], list[Any]]
    """Tables and keys that hold a tensor, not necessarily the same one."""
    described: list[tuple[Callable[[], Any], Any]]
    fixed: list[Any]
    """Tensors that were found nowhere, and so are constants."""
    touched: tuple[Callable[[list[Any]], Any], list[Any]]
    """Picks the leaves that the call used; and their traits."""
    aliases: list[tuple[int, int]]
    read: tuple[Callable[[list[Any]], Any], Contents] | None
    rhythms: tuple[list[dict[Any, Any]], list[Any], Contents]

    def leaves(self, arguments: Any) -> list[Any] | None:
        """The tensors and containers that the call would meet, or None if anything else has changed."""
        leaves: list[Any] = []
        tables, keys, objects = self.same
        try:
            if describe(arguments, leaves) != self.arguments:
                return None
            if not all(map(is_, map(dict.get, tables, keys), objects)) and not self._are_equal():
                return None
            if not all(map(is_, map(call, self.same_by_call[0]), self.same_by_call[1])) and not self._are_equal():
                return None
            if [*map(len, self.sized[0])] != self.sized[1] or [*map(type, self.typed[0])] != self.typed[1]:
                return None
            leaves += map(dict.get, *self.tensors)
            for read, description in self.described:
                if describe(read(), leaves) != description:
                    return None
            leaves += self.fixed
            if [*map(traits, self.touched[0](leaves))] != self.touched[1]:
                return None
        except (NotFusableError, AttributeError):  # Something has grown too large, or is no tensor any more.
            return None
        if self.aliases and any(leaves[a] is not leaves[b] for a, b in self.aliases):
            return None
        if self.read is not None:
            tensors = self.read[0](leaves)
            if not self.read[1].hold(tensors, by_version=not all(tensor.is_cpu for tensor in tensors)):
                return None
        # A rhythm's buffers count edits through `.data` too.
        waves: Any = [*map(dict.get, *self.rhythms[:2])]
        return leaves if self.rhythms[2].hold(waves, by_version=True) else None

    def _are_equal(self) -> bool:
        now = [*map(dict.get, *self.same[:2]), *map(call, self.same_by_call[0])]
        return describe(tuple(now), []) == describe((*self.same[2], *self.same_by_call[1]), [])


def picker(indices: list[int]) -> Callable[[list[Any]], Any]:
    """Takes these items of a list."""
    return itemgetter(*indices) if len(indices) > 1 else lambda items: [items[index] for index in indices]
