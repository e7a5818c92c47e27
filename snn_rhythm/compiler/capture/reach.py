"""Keeps all that a call can reach outside its tensors' values, as it was before the call.

The call reaches an object only through names that its lines hold. So before a line runs, each name in it is looked up
in every object that is known so far, and what is found there becomes known too. That is more than the call reads, and
never less.
"""

import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.compiler.capture import objects, tables
from snn_rhythm.compiler.capture.bytecode import REFLECTION, Use
from snn_rhythm.compiler.capture.guards import Absence, Assumptions, Entry, Identity, describe
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.tables import ABSENT, Table
from snn_rhythm.gating.registry import adapter_for, is_neuron, supported_neurons
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support import private
from snn_rhythm.support.snapshot import refill

_CACHES = frozenset(["gate_phase", "phases", "_driver", "next_step"])


class Reach:
    """The objects that one recording knows."""

    def __init__(self, arguments: Any) -> None:
        self.objects: dict[int, Any] = {}
        self.tables: dict[int, Table] = {}
        self.containers: dict[int, tuple[Any, Any]] = {}
        """Each mutable container and NumPy array, with a shallow copy of it."""
        self.loaded: dict[str, Use] = {}
        self.stored: set[str] = set()
        self.host_caches: set[str] = set()
        self._assigned: set[str] = set()
        self.functions: dict[int, list[types.FunctionType]] = {}
        """By the id of their code."""
        self.autograd_functions: dict[int, list[type]] = {}
        """By the id of the code of their `forward`."""
        self.has_constructors = False
        """Whether the call may make tensors in a way that no mode sees."""
        self.neurons: list[nn.Module] = []
        self.on_neuron: Callable[[nn.Module], None] | None = None
        self.unrecorded: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Clocks and scratch values. A plan does not compute them, so the call must not use them."""
        self._entries: dict[tuple[int, Any], Entry] = {}
        self._classes: list[tuple[Any, type]] = []
        self._instance_tables: dict[int, list[Table]] = {}
        self._histories: dict[int, list[Any]] = {}
        self._rhythms: list[Rhythm] = []
        self._entered: set[int] = set()
        self._is_reflective = False
        self._arguments = Entry({}, None, arguments, None, [])

    def take_arguments(self) -> None:
        """Get to know the call's arguments, which the guards will be given anew each time."""
        arguments = self._arguments
        self._arguments = arguments._replace(description=describe(arguments.value, arguments.leaves, self._visit))

    def add(self, value: Any) -> None:
        """Get to know `value`, without guarding the place where it was found."""
        describe(value, [], self._visit)

    def add_whole(self, *layers: nn.Module) -> None:
        """Guard every attribute of these layers and their parts, since code that is not followed may read any."""
        for part in (part for layer in layers for part in layer.modules()):
            self.add(part)
            self.reflect(part)

    def add_outline(self, module: nn.Module) -> None:
        """Guard a module's class, children, mode and hooks."""
        self.add(module)
        if own := self.tables.get(id(vars(module))):
            for key in ("forward", "training", "observers", "_modules", *private.MODULE_HOOKS):
                self.read(own, key)

    def load(self, name: str, use: Use = Use.READ) -> None:
        """Note that the call reads an attribute of this name."""
        use = Use.READ if use is Use.COUNT and name in self._assigned else use
        if self.loaded.get(name) not in (use, Use.READ):
            self.loaded[name] = Use.READ if name in self.loaded else use
            for table in [table for table in self.tables.values() if table.is_attributes]:
                self.read(table, name, self.loaded[name])

    def assign(self, names: Iterable[str]) -> None:
        """Note that the call sets attributes of these names, which are then no mere counters."""
        for name in names:
            self._assigned.add(name)
            if self.loaded.get(name) is Use.COUNT:
                self.load(name)

    def read(self, table: Table, key: Any, use: Use = Use.READ) -> Any:
        """Guard one key, unless the call has already replaced its value. Return that value."""
        now, before = table.contents.get(key, ABSENT), table.before.get(key, ABSENT)
        if key in table.read or key in table.overwritten or key in table.ignored:
            return now
        if now is not before and (key in self.stored or key in table.stored) and key not in table.accumulated:
            table.overwritten.add(key)
        elif (use, type(before)) in ((Use.COUNT, int), (Use.COUNT, float), (Use.APPEND, list)):
            table.accumulated.add(key)
            self._histories.setdefault(id(before), [*before] if use is Use.APPEND else [])
        elif key in (*private.MODULE_CONTENTS, *private.MODULE_HOOKS) and isinstance(before, dict):
            table.read.add(key)
            if key == "_modules":  # Deleting a layer of an `nn.Sequential` replaces this dict.
                self._entries[id(table), key] = Entry(table.contents, key, before, Identity(before), [])
            self._open(self.table(before))
        else:
            table.read.add(key)
            table.accumulated.discard(key)
            if before is not ABSENT:
                self._guard(table, key, self._visit)
        return now

    def pass_through(self, table: Table, key: str) -> None:
        """Guard a key that holds a Python module, of which the call takes one attribute and no more."""
        if table.before.get(key) is table.contents[key]:
            self._guard(table, key)

    def _guard(self, table: Table, key: Any, visit: Any = None) -> None:
        leaves: list[Any] = []
        value = table.before[key]
        self._entries[id(table), key] = Entry(table.contents, key, value, describe(value, leaves, visit), leaves)

    def table(self, contents: Mapping[Any, Any], owner: type | None = None) -> Table:
        """Return the table of a mapping, copying it if it is new."""
        if id(contents) not in self.tables:
            self.tables[id(contents)] = Table(contents, owner)
        return self.tables[id(contents)]

    def reflect(self, value: Any = ABSENT) -> None:
        """Note that the call may touch any attribute of `value` or, without one, of any object."""
        if value is ABSENT and not self._is_reflective:
            self._is_reflective = True
            for known in [*self.objects.values()]:
                self.reflect(known)
        elif id(value) in self.objects or isinstance(value, nn.Module):
            owners = [value, *(value if isinstance(value, type) else type(value)).__mro__]
            # A view of a module shares its dict.
            own = self._instance_tables.get(id(vars(value)), []) if isinstance(value, nn.Module) else []
            for table in [*own, *(table for owner in owners for table in self._instance_tables.get(id(owner), []))]:
                self._open(table)

    def enter(self, code: types.CodeType) -> None:
        """Note that a function with this code runs."""
        self._entered.add(id(code))
        for function in self.functions.pop(id(code), []):
            self._open(self.table(tables.definition_of(function)))

    def call(self, module: nn.Module) -> None:
        """Guard what decides how a call of `module` goes."""
        if private.has_backward_hooks(module):
            raise Refusal(f"a {type(module).__name__} has backward hooks, which must see every step", "Remove them.")
        if own := self.tables.get(id(vars(module))):
            for key in ("forward", "training", "observers", *private.MODULE_HOOKS):
                self.read(own, key)
            if "forward" in own.before and is_neuron(module):
                raise Refusal(f"the forward of a {type(module).__name__} has been replaced", "Use a subclass.")

    def _open(self, table: Table) -> None:
        if not table.is_open:
            table.is_open = True
            for key in [*table.before]:
                is_internal = key in private.MODULE_INTERNALS or str(key).startswith("__")
                is_cache = table.owner is not None and f"{table.owner.__name__}.{key}" in self.host_caches
                if not (is_cache or (is_internal and table.is_attributes)) or key == "training":
                    self.read(table, key)

    def _visit(self, value: Any) -> Any:
        """Get to know one object, and return what it held before the call."""
        if type(value) not in objects.BY_VALUE and id(value) not in self.objects:
            self.objects[id(value)] = value
            self._meet(value)
        return self.containers[id(value)][1] if id(value) in self.containers else value

    def _meet(self, value: Any) -> None:
        self.has_constructors |= objects.is_unseen_constructor(value)
        if isinstance(value, Tensor):
            self._meet_tensor(value)
        elif isinstance(value, Rhythm):
            self._rhythms.append(value)  # Its first use may size it, so its waves are looked at after the call.
        elif isinstance(value, type):
            self._meet_class(value)
        elif isinstance(value, types.ModuleType):
            is_numerical = value.__name__.partition(".")[0] in ("torch", "numpy", "math")
            self._add_attributes(None if is_numerical else value, [vars(value)])
        elif isinstance(value, types.FunctionType):
            self._meet_function(value)
        elif isinstance(value, types.BuiltinFunctionType):
            is_method = not isinstance(value.__self__, types.ModuleType | None) and value.__module__ is None
            self.add(value.__self__) if is_method else objects.require_pure(value)
            if value.__name__ in REFLECTION:
                self.reflect()
        elif (parts := objects.wrapped_by(value)) is not None:
            self.read(table := self.table({"parts": parts}), "parts")
            if all(callable(part) or part is None for part in parts):  # Only a container among them could change.
                del self._entries[id(table), "parts"]
        elif isinstance(value, np.ndarray):
            self.containers[id(value)] = value, value.copy()
        elif objects.is_stateless(value):
            if type(value).__name__ in REFLECTION:
                self.reflect()
        elif not isinstance(value, objects.BY_VALUE) or not objects.is_native(type(value)):
            self._meet_instance(value)

    def _meet_tensor(self, tensor: Tensor) -> None:
        self.forbid([clock.step_of([tensor])])
        if isinstance(tensor, nn.Parameter) or vars(tensor).keys() - _CACHES:
            self._classes += [(tensor, type(tensor))] * nn.parameter.is_lazy(tensor)
            self._add_attributes(None, [vars(tensor)])

    def _meet_class(self, cls: type) -> None:
        if cls.__name__ in REFLECTION:
            self.reflect()
        if objects.is_native(cls):
            objects.require_pure(cls)
            return
        self.add((*cls.__bases__, type(cls)))
        if not objects.is_trusted(cls.__module__):
            table = self.table(vars(cls), cls)
            is_library = cls.__module__.partition(".")[0] == "torch"
            self._add_attributes(None if is_library else cls, [table.contents])
            for name, member in table.before.items():  # Operators and statements call these without naming them.
                is_special = name.startswith("__") and isinstance(member, types.FunctionType) and not is_library
                if is_special or name == "forward":
                    self.read(table, name)
        if issubclass(cls, torch.autograd.Function) and isinstance(cls.forward, types.FunctionType):
            self.autograd_functions.setdefault(id(cls.forward.__code__), []).append(cls)
            for name in ("backward", "setup_context"):
                self.load(name)

    def _meet_function(self, function: types.FunctionType) -> None:
        is_trusted = objects.is_trusted(function.__globals__.get("__name__"), function.__code__.co_qualname)
        if function.__closure__:
            closure = tables.closure_of(function)
            # Code that is not followed may call what it has wrapped.
            wrapped = [each for each in closure.values() if isinstance(each, types.FunctionType)]
            self.add(tuple(wrapped)) if is_trusted else self._add_attributes(None, [closure])
        if not is_trusted:
            self._add_attributes(function if vars(function) else None, [vars(function)] * bool(vars(function)))
            self.functions.setdefault(id(function.__code__), []).append(function)
            if id(function.__code__) in self._entered:
                self.enter(function.__code__)

    def _meet_instance(self, value: Any) -> None:
        cls = type(value)
        objects.require_transparent(value)
        if isinstance(value, objects.CONTAINERS) and not isinstance(value, tuple | frozenset):
            self.containers[id(value)] = value, _shallow_copy(self._histories.get(id(value), value))
            self.add(getattr(value, "default_factory", None) if hasattr(cls, "default_factory") else None)
        if objects.is_trusted(cls.__module__) and hasattr(cls, "explain") and not isinstance(value, nn.Module):
            self.add(vars(value).get("__wrapped__"))  # A compiled function runs plainly inside another.
        if cls in (*objects.CONTAINERS, object) or (
            objects.is_trusted(cls.__module__) and not isinstance(value, nn.Module)
        ):
            return
        if isinstance(value, nn.Module):
            self._meet_module(value)
        else:
            self._add_attributes(value, tables.attributes_of(value))
            if isinstance(value, types.SimpleNamespace):  # Comparing or printing one reads all of it, in C.
                self.reflect(value)
        self.add(cls)

    def _meet_module(self, module: nn.Module) -> None:
        self._classes.append((module, type(module)))
        own = [self.table(each) for each in private.tables_of(module)]
        is_steppable = next(supported_neurons(module), ("", None))[1] is module
        state, scratch = declared_attributes(module) if is_steppable else ([], [])
        for table in own:
            table.ignored.update(scratch)
            table.stored.update(state)
        self.forbid(vars(module).get(name) for name in scratch)
        self._add_attributes(module, [table.contents for table in own])
        self._instance_tables[id(vars(module))] = own
        for table in own:  # Resetting it may read these in code that is not followed.
            for name in state:
                self.read(table, name)
        if is_steppable:
            self.neurons.append(module)
            self.host_caches.update(adapter_for(module).caches)
            if self.on_neuron is not None:
                self.on_neuron(module)
        elif any(objects.is_trusted(cls.__module__) and not hasattr(cls, "is_view") for cls in type(module).__mro__):
            self.reflect(module)  # It is a layer of this library's, whose code is not followed.

    def _add_attributes(self, owner: Any, mappings: list[Mapping[str, Any]]) -> None:
        """Let names refer to `mappings`. Reflection on `owner` opens them."""
        own = [*map(self.table, mappings)]
        if owner is not None:
            self._instance_tables[id(owner)] = own
        for table in own:
            table.ignored |= _CACHES
            if not table.is_attributes:
                table.is_attributes = True
                for name, use in [*self.loaded.items()]:
                    self.read(table, name, use)
            if self._is_reflective and owner is not None:
                self._open(table)

    def forbid(self, values: Iterable[Any]) -> None:
        """Note tensors that no plan computes."""
        self.unrecorded.update({id(value): value for value in values if isinstance(value, Tensor)})

    def history_of(self, items: list[Any]) -> list[Any]:
        """Return what the call has appended to a list that it did not otherwise touch."""
        return items[len(self._histories[id(items)]) :]

    def written(self, table: Table) -> list[Any]:
        """Return the keys that the call has set or deleted. They do not include what another thread has set."""
        return [*{*table.changed(self.stored if table.is_attributes else ()), *table.overwritten}]

    def changed_containers(self, since: Mapping[int, Any] | None = None) -> list[tuple[Any, Any]]:
        """Return each container that holds other objects than before the call, or `since`, with what it held."""
        pairs = [(now, (since or {}).get(key, before)) for key, (now, before) in self.containers.items()]
        return [(now, before) for now, before in pairs if _identities(now) != _identities(before)]

    @contextmanager
    def undoing(self) -> Iterator[list[Any]]:
        """Take back what the enclosed trial writes. The list that is yielded then names what that was."""
        since = {key: dict(table.contents) for key, table in self.tables.items()}
        held = {key: _shallow_copy(now) for key, (now, _) in self.containers.items()}
        held |= {key: [*items] for key, items in self._accumulated_lists().items()}  # The trial may come to read one.
        changes: list[Any] = []
        try:
            yield changes
        finally:
            for key, items in self._accumulated_lists().items():
                changes += items[(length := len(held.get(key, self._histories[key]))) :] and ["a list"]
                del items[length:]
            for key, table in self.tables.items():
                before = since.get(key, table.before)
                for name in table.changed(self.stored if table.is_attributes else (), before):
                    changes.append(name)
                    table.write(name, before.get(name, ABSENT))
            for container, before in self.changed_containers(held):
                changes.append(f"a {type(container).__name__}")
                np.copyto(container, before) if isinstance(container, np.ndarray) else refill(container, before)

    def _accumulated_lists(self) -> dict[int, list[Any]]:
        values = (table.before[key] for table in self.tables.values() for key in table.accumulated)
        return {id(value): value for value in values if type(value) is list and id(value) not in self.containers}

    def assumptions(self, sources: list[Any], traits: dict[int, dict[str, Any]], read: list[Tensor]) -> Assumptions:
        """Return what a plan may take for granted. The arguments are as `Assumptions` has them."""
        absences = []
        typed: list[tuple[Mapping[Any, Any], Any, tuple[type, ...]]] = []
        for table in self.tables.values():
            written = set(self.written(table)) - table.read
            for key in table.accumulated:
                if key in table.counted or type(table.before[key]) is list:
                    typed.append((table.contents, key, (int, float) if key in table.counted else (list,)))
                else:
                    self._guard(table, key)
            # A store that changed nothing is not repeated, so it must again be one that would change nothing.
            unchanged = {*table.stored, *(self.stored if table.is_attributes else ())} - written - table.ignored
            for key in (unchanged & table.before.keys()) - table.read - table.accumulated:
                self._guard(table, key)
            if table.is_open:
                order = [key for key in table.before if key not in {*written, *table.ignored, *table.stored}]
                absences.append(Absence(table.contents, frozenset([*table.before, *written, *table.ignored]), order))
            elif absent := (table.read | unchanged) - table.before.keys():
                absences.append(Absence(table.contents, frozenset(absent), None))
        absences = [each for each in absences if isinstance(each.table, dict | types.MappingProxyType)]
        waves = [(private.buffers_of(rhythm), name) for rhythm in self._rhythms for name in Rhythm.WAVES]
        entries = [*self._entries.values()]
        return Assumptions(self._arguments, entries, absences, typed, self._classes, sources, traits, read, waves)


def declared_attributes(neuron: nn.Module) -> tuple[list[str], list[str]]:
    """Return the attributes in which a neuron keeps its state, and those that its step uses as scratch."""
    adapter: Any = adapter_for(neuron)
    state = [*adapter.roles_of(neuron)] if hasattr(adapter, "roles_of") else []
    return state, [name for name in getattr(adapter, "scratch", ()) if name not in state]


def _shallow_copy(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    return dict(type(container).items(container)) if isinstance(container, dict) else [*container]


def _identities(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.tobytes()
    if isinstance(container, dict):
        return [(id(key), id(value)) for key, value in type(container).items(container)]
    return [*map(id, container)]
