"""Notes what Python code reads and writes, other than through PyTorch's calls: attributes, globals and closures.

An attribute is watched if code that ran names it. All of a library module's are, since libraries are not followed.
"""

import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from snn_rhythm.compiler.capture.autograd_functions import original_of
from snn_rhythm.compiler.capture.guards import Contents, Guards, describe, picker, traits
from snn_rhythm.errors import NotFusableError
from snn_rhythm.gating.registry import adapters_in
from snn_rhythm.gating.traceless import Backup
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support import private

_LIBRARIES = frozenset(["torch", "numpy", "networkx", "typing_extensions", "snn_rhythm", "snn_rhythm_adapters"])
_PURE = frozenset(
    [
        *("abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "importlib"),
        *("itertools", "math", "numbers", "operator", "re", "types", "typing"),
    ]
)
_IMPURE_BUILTINS = frozenset(["print", "input", "open", "exec", "eval", "breakpoint", "globals"])
_REFLECTION = frozenset(["getattr", "hasattr", "vars", "__dict__"])
_AT_A_GLANCE = ("training", "forward", "observers", "variable", "more", "kind")
_GATE_CACHES = frozenset(["gate_phase", "phases", "_plans"])


class Refusal(BaseException):
    """Ends a capture. No `except Exception` in the user's code can swallow it."""


class _Entry(NamedTuple):
    table: dict[Any, Any] | None
    key: Any
    read: Callable[[], Any]
    write: Callable[[Any], None] | None
    value: Any
    description: Any
    leaves: list[Any]


class Watch:
    def __init__(self, on_module: Callable[[nn.Module], None] = lambda _: None) -> None:
        self.backup = Backup()
        self.modules: list[nn.Module] = []
        self.containers: dict[int, Any] = {}
        """Those that a later call may have to find anew, since only their contents are guarded."""
        self.objects: dict[int, Any] = {}
        self._libraries = set(_LIBRARIES)
        self._entries: dict[tuple[int, Any], _Entry] = {}
        self._names = {"forward", "training", "backward"}
        self._namespaces: list[Any] = []
        self._sized: list[Any] = []
        self._rhythms: list[Rhythm] = []
        self._codes: dict[types.CodeType, bool] = {}
        self._imports = 0
        self._arguments: list[Any] = []
        self._glanced: list[tuple[dict[str, Any], str, Any]] = []
        self._typed: list[nn.Module] = []
        self.on_module = on_module
        self._description = describe(None, [])

    def take_arguments(self, arguments: Any) -> None:
        """Those of the call, which the guards will be given anew each time."""
        self._description = self._describe(arguments, self._arguments)

    def add(self, value: Any) -> None:
        """Watch `value`, and all that can be reached from it."""
        self._describe(value, [])

    def glance(self, model: nn.Module) -> None:
        """Watch only which modules `model` consists of, their modes, and whether they have hooks."""
        for module in model.modules():
            if not isinstance(module, Rhythm):
                table, children = vars(module), private.children_of(module)
                self._typed.append(module)
                self._sized += [(table[name], len(table[name])) for name in ("_modules", *private.MODULE_HOOKS)]
                self._glanced += [(children, name, child) for name, child in children.items()]
                self._glanced += [(table, name, table.get(name)) for name in _AT_A_GLANCE]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the code that runs in this context."""
        before: Any = sys.getprofile()
        state = np.random.get_state()
        was_collecting = gc.isenabled()
        gc.disable()  # A collection runs finalisers and callbacks, which would be taken for the model's code.
        sys.setprofile(self.on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            if was_collecting:
                gc.enable()
            before.enable() if hasattr(before, "enable") else sys.setprofile(before)
        if any(not np.array_equal(old, new) for old, new in zip(state, np.random.get_state(), strict=True)):
            np.random.set_state(state)
            raise Refusal("it draws random numbers from NumPy; draw them with torch")

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._imports += (event == "call") - (event == "return")
        elif self._imports:
            return
        elif event == "c_call" and self._codes.get(code):
            _refuse_impure_builtin(argument, frame)
        elif event == "call" and code is private.CALL_OF_A_MODULE:
            with private.ignoring_torch_functions():
                self._meet(frame.f_locals["self"])
        elif event == "call" and not self._codes.get(code):
            self._enter(frame)

    def is_users(self, code: types.CodeType) -> bool:
        return self._codes.get(code, False)

    def _enter(self, frame: types.FrameType) -> None:
        code, package = frame.f_code, _package(frame.f_globals.get("__name__"))
        if package in self._libraries or package in sys.stdlib_module_names:
            caller = frame.f_back
            is_impure = package not in _PURE and package not in self._libraries
            if (is_impure or code.co_name in ("manual_seed", "seed")) and caller and self.is_users(caller.f_code):
                raise Refusal(f"it calls {package}.{code.co_name}, which must run every time ({line_of(caller)})")
            return
        self._codes[code] = True
        self.backup.add(frame.f_globals)
        self._names |= _loaded(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") | (_REFLECTION & set(code.co_names))
        with private.ignoring_torch_functions():
            for name in _loaded(code, "LOAD_GLOBAL"):
                self._watch(frame.f_globals, name)
            for namespace in self._namespaces[:]:
                self._watch_named(namespace)

    def _describe(self, value: Any, leaves: list[Any]) -> Any:
        try:
            description = describe(value, leaves, self._meet)
        except (NotFusableError, RecursionError) as error:
            raise Refusal(str(error)) from None
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                self.backup.add(leaf)
                self.containers[id(leaf)] = leaf
        return description

    def _watch(self, table: Any, key: Any, read: Any = None, write: Any = None) -> None:
        if (id(table), key) not in self._entries:
            own_table = None if read else table
            read = read or functools.partial(table.get, key)
            value = read() if own_table is None else self.backup.original(table).get(key)  # As before the call.
            entry = self._entries[id(table), key] = _Entry(own_table, key, read, write, value, None, [])
            self._entries[id(table), key] = entry._replace(description=self._describe(entry.value, entry.leaves))

    def _meet(self, value: Any) -> None:
        if id(value) in self.objects:
            return
        self.objects[id(value)] = value
        if isinstance(value, Rhythm):
            self._rhythms.append(value)  # Its first use may size it, so it is looked at afterwards.
        elif isinstance(value, nn.Module):
            self._meet_module(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
            self._describe((getattr(value, "__self__", None), getattr(value, "__func__", None)), [])
        elif isinstance(value, functools.partial):
            self._watch(value, "parts", lambda: (value.func, value.args, value.keywords))
        elif isinstance(value, types.FunctionType):
            self._meet_function(value)
        elif isinstance(value, Iterator):
            raise Refusal(f"it reads an iterator ({type(value).__name__}), which gives something else every time")
        elif isinstance(value, types.ModuleType | type):
            if not self._is_library(value.__name__ if isinstance(value, types.ModuleType) else value.__module__):
                self._add_namespace(value)
                self._describe(getattr(value, "__bases__", ()), [])
        elif _package(type(value).__module__) not in self._libraries or hasattr(value, "derivative"):
            self._add_namespace(value)
            self._meet(type(value))

    def _is_library(self, module: str) -> bool:
        return _package(module) in self._libraries or _package(module) in sys.stdlib_module_names

    def _meet_function(self, function: types.FunctionType) -> None:
        for index, cell in enumerate(function.__closure__ or ()):
            write = functools.partial(setattr, cell, "cell_contents")
            self._watch(function, index, functools.partial(_contents, cell), write)
        if not self._is_library(function.__module__):
            self._describe((function.__defaults__, function.__kwdefaults__), [])
            self._add_namespace(function)

    def _meet_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self._libraries.update(package for adapter in adapters_in(module) for package in adapter.libraries)
        self.backup.add(vars(module))
        for name in (*private.MODULE_CONTENTS, *private.MODULE_HOOKS):
            table = vars(module)[name]
            self.backup.add(table)
            self._sized.append((table, len(table)))
            for key in list(table):
                self._watch(table, key)
        bases = [base for base in type(module).__mro__[:-1] if base is not nn.Module and "forward" in vars(base)]
        if any(self._is_library(base.__module__) for base in bases):
            for key in vars(module).keys() - private.MODULE_INTERNALS - _GATE_CACHES:
                self._watch(vars(module), key)
            self._watch(vars(module), "observers")
        for base in bases:
            self._watch(base, "forward", functools.partial(getattr, base, "forward"))
        self._add_namespace(module)
        self._meet(type(module))
        self.on_module(module)

    def _add_namespace(self, owner: Any) -> None:
        if not isinstance(owner, type) and hasattr(owner, "__dict__"):
            self.backup.add(vars(owner))
        self._namespaces.append(owner)
        self._watch_named(owner)

    def _watch_named(self, owner: Any) -> None:
        is_module = isinstance(owner, nn.Module)
        table = getattr(owner, "__dict__", {})
        slots = {name for base in type(owner).__mro__ for name in vars(base).get("__slots__", ())}
        before = self.backup.original(table)
        names = self._names & (before.keys() | slots)
        if self._names & _REFLECTION and not isinstance(owner, types.ModuleType):
            names |= {name for name in before if not name.startswith("__")} - _GATE_CACHES
            self._sized.append((table, len(before)))
        if is_module:  # An attribute of the class may come to be hidden by one of the instance.
            hidden = {name for name in self._names if hasattr(type(owner), name) and not hasattr(nn.Module, name)}
            names = (names - private.MODULE_INTERNALS) | hidden | {"forward", "training"}
        for name in names:
            if isinstance(owner, type) or name in slots:
                read = (
                    functools.partial(_class_attribute, table, name)
                    if name in table
                    else functools.partial(getattr, owner, name, None)
                )
                self._watch(owner, name, read, functools.partial(setattr, owner, name))
            else:
                self._watch(table, name)

    def undo(self) -> None:
        """Put back all that the code has written. Raises if that included something which a plan cannot write."""
        self.backup.restore()
        changed = [entry for entry in self._entries.values() if describe(entry.read(), []) != entry.description]
        changed += [entry for entry in self._entries.values() if entry.write and entry.read() is not entry.value]
        for entry in changed:
            if entry.write is not None:
                entry.write(entry.value)
        if changed:
            what = changed[0].key if isinstance(changed[0].key, str) else "a variable of an enclosing function"
            raise Refusal(f"it changes {what}, which lies outside the model's own attributes")

    def guards(self, touched: list[Any], read: list[Tensor]) -> tuple[Guards, list[int]]:
        """For a call that used the tensors and containers `touched`; and where each is among the guards' leaves."""
        used = {id(leaf) for leaf in touched}
        entries = [
            entry
            for entry in self._entries.values()
            if not isinstance(entry.value, Tensor) or id(entry.value) in used or entry.key in self._names
        ]
        simple = [entry for entry in entries if entry.table is not None]
        same = [entry for entry in simple if not entry.leaves and not isinstance(entry.value, np.ndarray)]
        tensors = [entry for entry in simple if isinstance(entry.value, Tensor)]
        quick = {(id(entry.table), entry.key) for entry in (*same, *tensors)}
        described = [entry for entry in entries if (id(entry.table), entry.key) not in quick]
        by_call = [entry for entry in described if not entry.leaves and not isinstance(entry.value, np.ndarray)]
        by_call = [entry for entry in by_call if entry.read() is entry.value]
        described = [entry for entry in described if not any(entry is other for other in by_call)]
        leaves = [*self._arguments, *(leaf for entry in (*tensors, *described) for leaf in entry.leaves)]
        known = {id(leaf) for leaf in leaves}
        fixed = [leaf for leaf in touched if id(leaf) not in known]
        places: dict[int, int] = {}
        for index, leaf in enumerate([*leaves, *fixed]):
            places.setdefault(id(leaf), index)
        used_tensors = [leaf for leaf in touched if isinstance(leaf, Tensor)]
        waves = [(private.buffers_of(rhythm), name) for rhythm in self._rhythms for name in Rhythm.WAVES]
        identities = {(id(row[0]), row[1]): row for row in (*self._glanced, *((e.table, e.key, e.value) for e in same))}
        sized, typed = {id(row[0]): row for row in self._sized[::-1]}, list({*self.modules, *self._typed})
        guards = Guards(
            arguments=self._description,
            same=tuple([row[column] for row in identities.values()] for column in range(3)),  # type: ignore[arg-type]
            same_by_call=([entry.read for entry in by_call], [entry.value for entry in by_call]),
            sized=([table for table, _ in sized.values()], [size for _, size in sized.values()]),
            typed=(typed, [*map(type, typed)]),
            tensors=([entry.table for entry in tensors], [entry.key for entry in tensors]),  # type: ignore[misc]
            described=[(entry.read, entry.description) for entry in described],
            fixed=fixed,
            touched=(picker([places[id(leaf)] for leaf in used_tensors]), [*map(traits, used_tensors)]),
            aliases=[
                (places[id(leaf)], at) for at, leaf in enumerate(leaves) if id(leaf) in used and places[id(leaf)] != at
            ],
            read=(picker([places[id(tensor)] for tensor in read]), Contents(read)) if read else None,
            rhythms=([table for table, _ in waves], [name for _, name in waves], Contents([t[n] for t, n in waves])),
        )
        return guards, [places[id(leaf)] for leaf in touched]


def line_of(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _class_attribute(table: Any, name: str) -> Any:
    return original_of(table.get(name))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not yet assigned.
        return None


@functools.lru_cache(maxsize=1024)
def _loaded(code: types.CodeType, *operations: str) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname in operations)


def _refuse_impure_builtin(function: Any, frame: types.FrameType) -> None:
    owner = getattr(function, "__self__", None)
    module = owner.__name__ if isinstance(owner, types.ModuleType) else type(owner).__module__
    package = _package(module).lstrip("_")
    is_pure = package in _PURE or package not in sys.stdlib_module_names
    if (
        not is_pure
        or (module == "builtins" and function.__name__ in _IMPURE_BUILTINS)
        or "Generator" in type(owner).__name__
    ):
        raise Refusal(f"it calls {function.__name__}, which must run every time ({line_of(frame)})")
