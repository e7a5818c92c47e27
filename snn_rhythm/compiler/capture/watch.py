"""Follows the lines that a call runs on this thread, and tells the reach what each can touch before it does."""

import gc
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from snn_rhythm.compiler.capture import objects
from snn_rhythm.compiler.capture.bytecode import Line, lines_of
from snn_rhythm.compiler.capture.decisions import Decisions
from snn_rhythm.compiler.capture.reach import Reach
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.tables import ABSENT, Table
from snn_rhythm.compiler.ir.draws import Generators
from snn_rhythm.support import private

CALL_OF_A_MODULE = nn.Module.__call__.__code__

_MODULE_GLOBALS = nn.Module.__call__.__globals__
_STANDARD_LIBRARY = sys.stdlib_module_names - {"importlib", "_frozen_importlib"}

TraceFunction = Callable[[types.FrameType, str, Any], Any]


FunctionHandler = Callable[[list[type], list[Any]], Callable[[Any], None] | None]
"""Is told that the `forward` of one of these autograd functions begins, and returns what to call with its result."""

_IS_SWITCHING_CHEAP = sys.version_info < (3, 12)
"""Later releases instrument all running code anew whenever tracing is switched on or off."""


class Watch:
    """Follows one recording, and the trials that are made for it."""

    def __init__(self, arguments: Any) -> None:
        self.reach = Reach(arguments)
        self.decisions, self.generators = Decisions(), Generators()
        self.muted = 0
        """While this is not zero, no new function is followed."""
        self.modules: dict[int, int] = {}
        """For each frame that calls a module, the module. Both are known by their ids."""
        self._called: dict[int, nn.Module] = {}
        self._handlers: Any = None
        self._tracers: dict[int, TraceFunction | None] = {}
        self._codes: list[types.CodeType] = []

    @contextmanager
    def following(self, on_error: Callable[[Exception], None], on_function: FunctionHandler) -> Iterator[None]:
        """Follow the code that runs in this context. `on_error` is given each refusal, and may raise it."""
        trace, muted, handlers = sys.gettrace(), self.muted, self._handlers
        self.muted, self._handlers = 0, (on_error, on_function)
        with without_collection():  # A collection runs finalisers, which would be taken for the model's code.
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(trace)
                self.muted, self._handlers = muted, handlers

    def unseen(self, action: Callable[..., Any], *args: Any) -> Any:
        """Return `action(*args)` without following it, at full speed."""
        self.muted += 1
        if trace := _IS_SWITCHING_CHEAP and sys.gettrace():
            sys.settrace(None)
        try:
            return action(*args)
        finally:
            if trace:
                sys.settrace(trace)
            self.muted -= 1

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> TraceFunction | None:
        if self.muted:
            return None
        code = frame.f_code
        if _is_utility(frame) and getattr(frame.f_back and frame.f_back.f_trace, "watch", None) is not self:
            return None  # It serves code that is itself not followed.
        if id(code) not in self._tracers:
            self._codes.append(code)
            self._tracers[id(code)] = self._checked(self._tracer_for, frame)
        if code is CALL_OF_A_MODULE:
            module = frame.f_locals["self"]
            self.modules[id(frame)] = id(module)
            if id(module) not in self._called:
                self._called[id(module)] = module
                self._checked(self.reach.call, module)
        elif id(code) in self.reach.autograd_functions:
            classes = self.reach.autograd_functions[id(code)]
            if finish := self._checked(self._handlers[1], classes, _arguments(frame)):
                return self._until_return(self._tracers[id(code)], finish)
        elif code.co_name == "_find_and_load":
            self.muted += 1
            return self._until_return(None, self._unmute)
        return self._tracers[id(code)]

    def _until_return(self, tracer: TraceFunction | None, finish: Callable[[Any], None]) -> TraceFunction:
        def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
            if event == "return":
                finish(argument)
            elif tracer is not None:
                tracer(frame, event, argument)

        on_event.watch = self  # type: ignore[attr-defined]
        return on_event

    def _unmute(self, _: Any) -> None:
        self.muted -= 1

    def _checked(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            with private.ignoring_torch_functions():
                return action(*args)
        except Exception as error:
            return self._handlers[0](error)

    def _tracer_for(self, frame: types.FrameType) -> TraceFunction | None:
        code = frame.f_code
        if objects.is_trusted(frame.f_globals.get("__name__"), code.co_qualname):
            return None
        self.reach.enter(code)
        lines = lines_of(code, code.co_firstlineno)
        pending, decisions = dict(lines), self.decisions
        deciding = {number: line for number, line in lines.items() if line.decides or line.looked_into}

        def on_line(frame: types.FrameType, event: str, argument: Any) -> None:
            number = frame.f_lineno
            if deciding and event != "exception":
                decisions.end(frame)
            if event == "exception":
                decisions.has_cuts |= argument[0] not in (StopIteration, GeneratorExit, AttributeError)
            elif event == "return":
                decisions.receive(frame.f_back, argument)
            elif event == "line" and not self.muted:
                if number in deciding:
                    self._checked(decisions.begin, deciding[number], frame)
                if number in pending:
                    self._checked(self._visit, pending[number], frame)
                    if not pending[number].reflected:  # Its variable may hold another object next time.
                        del pending[number]

        on_line.watch = self  # type: ignore[attr-defined]
        return on_line

    def _visit(self, line: Line, frame: types.FrameType) -> None:
        reach, own = self.reach, self.reach.table(frame.f_globals)
        if line.unknown:
            raise Refusal(f"this Python has an instruction, {line.unknown}, that is not known", "Upgrade snn_rhythm.")
        reach.stored |= line.stores
        reach.assign(line.assignments)
        for name, use in line.loads:
            reach.load(name, use)
        for names in line.globals:
            self._read_global(own, names, frame.f_builtins)
        own.stored |= line.stored_globals
        own.overwritten |= set() if line.has_jumps else line.stored_globals - own.read
        for name, dots in line.imports:
            parts = importlib.util.resolve_name("." * dots + name, frame.f_globals.get("__package__")).split(".")
            for end in range(len(parts)):
                if reach.read(reach.table(sys.modules), ".".join(parts[: end + 1])) is ABSENT:
                    raise Refusal(f"it imports {name} for the first time", "Import it at the top of the file.")
        for variable in line.reflected:
            reach.reflect(ABSENT if variable is None else frame.f_locals.get(variable, frame.f_globals.get(variable)))

    def _read_global(self, table: Table, names: list[str], builtins: dict[str, Any]) -> None:
        """Read `a.b.c`. An attribute of a module is known exactly, and so need not be looked for in other objects."""
        if f"{table.contents.get('__name__')}.{names[0]}" in self.reach.host_caches:
            return
        if names[0] not in table.contents:
            self.reach.add(builtins.get(names[0]))
        while len(names) > 1 and isinstance(module := table.contents.get(names[0]), types.ModuleType):
            if module.__name__ == "torch._VF":  # It forwards to PyTorch's operators, for recurrent layers.
                return
            if names[1] not in vars(module):
                raise objects.opaque(f"{module.__name__}.{names[1]}")
            self.reach.pass_through(table, names[0])
            table, names = self.reach.table(vars(module)), names[1:]
        self.reach.read(table, names[0])
        for name in names[1:]:
            self.reach.load(name)


@contextmanager
def without_collection() -> Iterator[None]:
    """Put off garbage collection."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_utility(frame: types.FrameType) -> bool:
    """Return whether a frame is in the standard library, or is one of `nn.Module`'s methods called by another."""
    if frame.f_globals is _MODULE_GLOBALS:
        return frame.f_back is not None and frame.f_back.f_globals is _MODULE_GLOBALS
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _STANDARD_LIBRARY


def _arguments(frame: types.FrameType) -> list[Any]:
    """Return the positional arguments of a function that has just begun."""
    code, variables = frame.f_code, frame.f_locals
    named = [variables[name] for name in code.co_varnames[: code.co_argcount]]
    has_more = code.co_flags & inspect.CO_VARARGS
    return [*named, *(variables[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] if has_more else ())]
