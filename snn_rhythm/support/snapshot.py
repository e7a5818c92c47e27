"""A snapshot of what modules hold tells what a call has changed and puts that back."""

import array
import copy
import functools
import io
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from snn_rhythm.support import private

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
_MOST_BYTES_COPIED = 1 << 30
_RECORDS_OF_PYTHON = ("builtins", "types", "collections", "argparse", "queue")
_SIGNS_OF_SHARING = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_NO_RECORDS = (type, types.ModuleType, Dataset, DataLoader, np.memmap)
_ABSENT = object()


class _Part(NamedTuple):
    attribute: str
    has_changed: Callable[[], bool]
    restore: Callable[[], Any]


class Snapshot:
    """Notes the attributes of some modules, and the containers, arrays, tensors and objects that those lead to.

    It never follows a global. While other threads run, it leaves alone any object that holds a lock or a thread.

    Args:
        modules: The modules with their names. Their children count only if they are listed too.
        ignoring: The dotted names of attributes to pass over.
        is_thorough: Whether to copy the values of tensors, and to take in generators, hooks, closures, class
            attributes and unlisted modules. Without that, `restore` cannot undo a change to a tensor in place.
        sparing: Objects to leave alone wherever they are met.
    """

    def __init__(
        self,
        modules: Iterable[tuple[str, nn.Module]],
        ignoring: Container[str] = (),
        is_thorough: bool = False,
        sparing: Iterable[Any] = (),
    ) -> None:
        modules = list(modules)
        self.tensors: list[tuple[str, Tensor]] = []
        """It lists each tensor that was met, with the attribute that leads to it."""
        self._ignoring, self._is_thorough = ignoring, is_thorough
        self._tables: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._parts: list[_Part] = []
        self._classes: set[type] = set()
        self._seen = {id(each): each for each in (*sparing, *(module for _, module in modules))}
        with private.ignoring_subclasses():
            for name, module in modules:
                self._take_module(f"{name}." if name else "", module)

    def changed(self) -> list[str]:
        """Returns the dotted names of the attributes that were set or deleted, or that lead to something altered."""
        names = [
            prefix + key
            for prefix, table, before in self._tables
            for key in before | table
            if not _is_same(table.get(key, _ABSENT), before.get(key, _ABSENT)) and key not in private.MODULE_INTERNALS
        ]
        with private.ignoring_subclasses():
            names += [part.attribute for part in self._parts if part.has_changed()]
        return [name for name in dict.fromkeys(names) if name not in self._ignoring]

    def restore(self) -> None:
        """Puts back whatever has changed, in place, and writes to nothing else."""
        for _, table, before in self._tables:
            if _differs(table, before):
                refill(table, before)
        with private.ignoring_subclasses():
            for part in self._parts:
                if part.has_changed():
                    part.restore()

    def _take_module(self, prefix: str, module: nn.Module) -> None:
        tables = private.tables_of(module)
        self._seen.update((id(table), table) for table in tables)
        for table in tables:
            self._tables.append((prefix, table, before := dict(table)))
            for key, value in before.items():
                is_wanted = type(value) not in _ATOMS and (self._is_thorough or key not in private.MODULE_INTERNALS)
                if is_wanted and prefix + key not in self._ignoring:
                    self._walk(prefix + key, [value])
        if self._is_thorough:
            self._walk(prefix + "__class__", self._take_class(prefix + "__class__", module))

    def _walk(self, attribute: str, waiting: list[Any]) -> None:
        while waiting:
            value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._take(attribute, value)

    def _take(self, attribute: str, value: Any) -> Iterable[Any]:
        """Notes how `value` stands, and returns the objects that it leads to."""
        if isinstance(value, Tensor):
            self._take_tensor(attribute, value)
        elif isinstance(value, tuple | frozenset):
            return value
        elif isinstance(value, list | dict | set | deque):
            before = dict(value) if isinstance(value, dict) else list(value)
            self._parts.append(_Part(attribute, lambda: _differs(value, before), lambda: refill(value, before)))
            own = [vars(value)] if getattr(type(value), "__dictoffset__", 0) else []
            return [*(before.values() if isinstance(before, dict) else before), *own]
        elif isinstance(value, _NO_RECORDS):
            return ()
        elif isinstance(value, np.ndarray | bytearray | array.array):
            self._take_array(attribute, value)
        elif isinstance(value, nn.Module | types.FunctionType | types.MethodType | functools.partial):
            return self._take_callable(attribute, value) if self._is_thorough else ()
        elif (access := _access_to(value)) is not None:
            if self._is_thorough:
                self._keep(attribute, *access)
        else:
            return self._take_object(attribute, value)
        return ()

    def _keep(self, attribute: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> Any:
        before = read()
        self._parts.append(_Part(attribute, lambda: not _is_same(read(), before), lambda: write(before)))
        return before

    def _take_tensor(self, attribute: str, tensor: Tensor) -> None:
        if not private.is_ordinary(tensor):
            return
        self.tensors.append((attribute, tensor))
        if not self._is_thorough:
            self._keep(attribute, lambda: private.version(tensor), lambda _: None)
        elif tensor.numel() * tensor.element_size() <= _MOST_BYTES_COPIED:
            copied = _CopiedTensor(tensor)
            self._parts.append(_Part(attribute, copied.has_changed, copied.restore))

    def _take_array(self, attribute: str, values: Any) -> None:
        is_numpy = isinstance(values, np.ndarray)
        if not is_numpy or (values.flags.writeable and values.nbytes <= _MOST_BYTES_COPIED):
            before, read = copy.copy(values), np.ndarray.tobytes if is_numpy else bytes
            restore = functools.partial(values.__setitem__, ... if is_numpy else slice(None), before)
            self._parts.append(_Part(attribute, lambda: read(values) != read(before), restore))

    def _take_callable(self, attribute: str, value: Any) -> Iterable[Any]:
        if isinstance(value, nn.Module):
            self._take_module(f"{attribute}.", value)
            return ()
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return [value.__self__]
        if _is_ours(value):
            return ()
        contents = [self._keep(attribute, *_place(cell, "cell_contents")) for cell in value.__closure__ or ()]
        return value.__defaults__, *contents

    def _take_object(self, attribute: str, value: Any) -> Iterable[Any]:
        cls = type(value)
        package = str(cls.__module__).partition(".")[0]
        if _is_ours(cls) or (package in sys.stdlib_module_names and package not in _RECORDS_OF_PYTHON):
            return ()
        table = vars(value) if cls.__dictoffset__ else {}
        is_alone = self._is_thorough and threading.active_count() == 1
        if not is_alone and any(isinstance(item, _SIGNS_OF_SHARING) for item in list(table.values())):
            return ()
        slotted = [base for base in cls.__mro__ if "__slots__" in vars(base)]
        slots = [
            key for base in slotted for key, slot in vars(base).items() if type(slot) is types.MemberDescriptorType
        ]
        inherited = self._take_class(attribute, value) if self._is_thorough else []
        return table, *(self._keep(attribute, *_place(value, key)) for key in slots), *inherited

    def _take_class(self, attribute: str, value: Any) -> list[Any]:
        self._keep(attribute, lambda: type(value), functools.partial(object.__setattr__, value, "__class__"))
        found = []
        for cls in type(value).__mro__:
            if cls not in self._classes and not _is_ours(cls) and not cls.__module__.startswith(("torch.", "builtins")):
                self._classes.add(cls)
                names = [key for key, item in vars(cls).items() if _may_be_record(key, item)]
                found += [self._keep(attribute, *_place(cls, key)) for key in names]
        return found


class _CopiedTensor:
    """Keeps a tensor's values and the memory that held them, so that its views see them again."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.cls, self.table, self.was_leaf = tensor, type(tensor), dict(vars(tensor)), tensor.is_leaf
        self.memory = Tensor.detach(tensor)
        self.values = self.memory.clone()

    def has_changed(self) -> bool:
        tensor = self.tensor
        is_relabelled = type(tensor) is not self.cls or _differs(vars(tensor), self.table)
        return is_relabelled or tensor.is_leaf != self.was_leaf or self._has_moved() or self._was_overwritten()

    def restore(self) -> None:
        tensor = self.tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if self._was_overwritten():
                self.memory.copy_(self.values)
            if self._has_moved():
                tensor.data = self.memory
        if self.was_leaf and not tensor.is_leaf:
            with suppress(RuntimeError):  # A view cannot be detached in place.
                tensor.detach_()
        tensor.__class__ = self.cls
        refill(vars(tensor), self.table)

    def _has_moved(self) -> bool:
        return self.tensor.shape != self.memory.shape or self.tensor.data_ptr() != self.memory.data_ptr()

    def _was_overwritten(self) -> bool:
        now, before = self.memory, self.values
        return not torch.equal(now, before) and not ((now == before) | (now.isnan() & before.isnan())).all()


def refill(container: Any, contents: Any) -> None:
    """Gives a list, dict, set or deque other contents, in place."""
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
        return
    # It is never empty on the way, since other threads may be reading a module's.
    for key, value in contents.items():
        container[key] = value
    for key in container.keys() - contents.keys():
        del container[key]
    if list(container) != list(contents):
        for key in contents:
            container[key] = container.pop(key)


def _differs(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return True
    if isinstance(container, dict):
        return not all(map(_is_same, list(container.items()), before.items()))
    return container != set(before) if isinstance(container, set) else not all(map(_is_same, list(container), before))


def _is_same(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, tuple):
        return len(now) == len(before) and all(map(_is_same, now, before))
    return type(now) in _ATOMS and now == before


def _place(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """Returns functions that read and write an attribute, which may be unset."""

    def read() -> Any:
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):
            return _ABSENT

    return read, lambda value: delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def _access_to(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """Returns functions that read and write the state of a generator or of a file in memory, or None for others."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return _place(value.bit_generator, "state")
    if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
        return value.tell, lambda end: (value.seek(end), value.truncate())
    return None


def _may_be_record(name: str, value: Any) -> bool:
    """Returns whether an attribute of a class is data. A list of modules is a host's register of all its neurons."""
    is_register = isinstance(value, list) and any(isinstance(item, nn.Module) for item in value)
    return not (name.startswith("__") or callable(value) or hasattr(type(value), "__get__") or is_register)


def _is_ours(definition: Any) -> bool:
    """Returns whether a class or a function is this library's. What those hold is a cache, or a trial's result."""
    return str(definition.__module__).startswith("snn_rhythm")
