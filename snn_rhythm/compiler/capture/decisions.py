"""Notes the numbers that a call's deciding lines see, which show whether it would go otherwise at another length."""

import types
from typing import Any

from torch import Tensor

from snn_rhythm.compiler.capture.bytecode import Line

_MOST_ITEMS = 16


class Decisions:
    """A line *decides* if it branches, compares, slices, or does more with numbers than add, multiply and divide."""

    def __init__(self) -> None:
        self.seen: set[tuple[Any, Any]] = set()
        """Each such line, with numbers that it has seen."""
        self.has_cuts = False
        """Whether a line has sliced or zipped. That may do nothing at one length and something at another."""
        self._running: dict[int, Any] = {}

    def begin(self, line: Line, frame: types.FrameType) -> None:
        """Note that a deciding line is about to run."""
        key = self._running[id(frame)] = frame.f_code, frame.f_lineno
        variables = frame.f_locals
        self.has_cuts |= line.has_slices
        self.seen.add((key, tuple([_numbers(variables.get(name), line) for name in line.variables])))

    def end(self, frame: types.FrameType) -> None:
        """Note that a frame has gone on to another line."""
        self._running.pop(id(frame), None)

    def receive(self, frame: types.FrameType | None, value: Any) -> None:
        """Note a result that the line which `frame` is running is given, by a function or by a tensor."""
        if frame is not None and id(frame) in self._running:
            self.seen.add((self._running[id(frame)], _numbers(value, Line())))


def _numbers(value: Any, line: Line) -> Any:
    if isinstance(value, int | float | range):
        return value
    if isinstance(value, Tensor):
        return value.shape if line.measures else None
    if isinstance(value, dict | list | tuple):
        items = [*value.values()] if isinstance(value, dict) else value
        numbers = tuple([each for each in items[:_MOST_ITEMS] if isinstance(each, int | float)])
        return numbers, len(value) * (line.measures or line.has_slices)
    return None
