"""Notes the numbers that a call's deciding lines see, which show whether it would go otherwise at another length."""

import functools
import itertools
import operator
import types
from typing import Any

from torch import Tensor

from snn_rhythm.compiler.capture.bytecode import Line
from snn_rhythm.compiler.capture.tables import attributes_of

_MOST_ITEMS, _DEEPEST = 16, 3


class Decisions:
    """A line *decides* if it branches, compares, slices, looks up, subtracts or rounds."""

    def __init__(self) -> None:
        self.seen: set[tuple[Any, Any]] = set()
        """Each such line, with numbers that it has seen."""
        self.has_cuts = False
        """Whether a line has sliced, zipped or raised. That may do nothing at one length and something at another."""
        self._running: dict[int, Any] = {}

    def begin(self, line: Line, frame: types.FrameType) -> None:
        """Note that a deciding line is about to run."""
        variables = frame.f_locals
        if not line.decides and all(isinstance(variables.get(name or ""), Tensor) for name in line.looked_into):
            return
        key = self._running[id(frame)] = frame.f_code, frame.f_lineno
        self.has_cuts |= line.has_slices
        values = [*map(variables.get, line.variables), *(frame.f_globals.get(names[0]) for names in line.globals)]
        self.seen.add((key, tuple([_numbers(value, line) for value in values])))

    def end(self, frame: types.FrameType) -> None:
        """Note that a frame has gone on to another line."""
        self._running.pop(id(frame), None)

    def receive(self, frame: types.FrameType | None, value: Any) -> None:
        """Note a result that the line which `frame` is running is given, by a function or by a tensor."""
        if frame is not None and id(frame) in self._running:
            self.seen.add((self._running[id(frame)], _numbers(value, Line())))


def _numbers(value: Any, line: Line, depth: int = 0) -> Any:
    if isinstance(value, int | float | range):
        return value
    if isinstance(value, Tensor):
        return value.shape if line.measures else None
    if depth == _DEEPEST:
        return None
    if isinstance(value, dict | list | tuple):
        items = itertools.islice(type(value).values(value) if isinstance(value, dict) else value, _MOST_ITEMS)
        numbers = [_numbers(item, line, depth + 1) for item in items if not isinstance(item, Tensor)]
        return tuple(filter(_is_telling, numbers)) + (len(value),) * (line.measures or line.has_slices) or None
    names = [name for name, _ in line.loads] + [name for chain in line.globals for name in chain[1:]]
    tables = attributes_of(value) if names and not isinstance(value, types.ModuleType) else ()
    numbers = [_numbers(table[name], line, depth + 1) for table in tables for name in names if name in table]
    return tuple(filter(_is_telling, numbers)) or None


_is_telling = functools.partial(operator.is_not, None)
