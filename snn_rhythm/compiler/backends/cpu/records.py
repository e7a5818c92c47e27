"""A *record* holds the arguments of an operation.

It is a named tuple in the kernel, and a row of int64 words outside it. A field's annotation says what its word
means. The *frame* is a worker's table of all that changes between calls.
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from snn_rhythm.compiler.backends.cpu.simd import pointers
from snn_rhythm.compiler.backends.cpu.simd.pointers import shifted
from snn_rhythm.compiler.backends.cpu.simd.vectors import inlined

T, TILE, STEPS, BATCH, OFFSET, SCRATCH, EVERYONE, NOTHING = range(8)
"""These begin a frame. `T` counts from the call's first step, which is `OFFSET` steps into the window."""
HEAD = 8


def _as_is(builder: Any, word: Any, frame: Any) -> Any:
    return word


def _in_frame(builder: Any, word: Any, frame: Any) -> Any:
    return frame(word)


def _in_scratch(builder: Any, word: Any, frame: Any) -> Any:
    return builder.add(frame(SCRATCH), builder.mul(word, word.type(4)))


Number = Annotated[int, "", _as_is]
# The word is a place in the frame. `NOTHING` holds zero, for an array that is absent.
Given = Annotated[int, "", _in_frame]
Floats = Annotated[Any, "float32", _in_frame]
Indices = Annotated[Any, "int32", _in_frame]
Bytes = Annotated[Any, "uint8", _in_frame]
Tape = Annotated[Any, "vector", _in_frame]
# The word counts floats from the start of the worker's scratch.
Rows = Annotated[Any, "vector", _in_scratch]
Sums = Annotated[Any, "part", _in_scratch]
Registers = Annotated[Any, "register", _in_scratch]
OwnFloats = Annotated[Any, "float32", _in_scratch]
OwnIndices = Annotated[Any, "int32", _in_scratch]


class Span(NamedTuple):
    """Lists the neurons that have a row at each step, as a `Schedule` does. Without `starts`, all have one."""

    starts: Indices
    neurons: Indices
    size: Number
    is_late: Number
    """If set, it follows the schedule a step behind, with everyone at the call's first step."""


class Active(NamedTuple):
    """This is a span at one step."""

    count: int  # type: ignore[assignment]
    neurons: Any
    pair: int
    """This is the number of its first pair in the window."""
    taped: int
    """This is the number of that pair among those of all tiles in this call, and so its place on a tape."""


def _fields(cls: Any) -> list[Any]:
    return [get_args(hint)[1:] or hint for hint in get_type_hints(cls, include_extras=True).values()]


@functools.cache
def reader(cls: Any, lanes: int) -> Any:
    """In a kernel, `reader(cls, lanes)(record, frame)` is the record as a `cls`."""
    return pointers.reader(_fields, cls, lanes)


def words(record: Any) -> Iterator[Any]:
    for field in record:
        yield from words(field) if isinstance(field, tuple) else [field]


@inlined
def everyone(frame: Any) -> Any:
    """Return the indices 0, 1, 2 and so on."""
    return pointers.indices_at(frame[EVERYONE])


@inlined
def _first_pair(span: Span, step: int) -> int:
    return span.starts[step] + 0 if pointers.address_of(span.starts) else step * span.size


@inlined
def active(span: Span, frame: Any) -> Active:
    opening, late = frame[OFFSET], span.is_late
    step, first = opening + frame[T] - late, _first_pair(span, opening)
    earlier_tiles = frame[TILE] * (_first_pair(span, opening + frame[STEPS] - late) - first + late * span.size)
    if step < opening:
        return Active(span.size, everyone(frame), 0, earlier_tiles)
    pair = _first_pair(span, step)
    neurons = shifted(span.neurons, pair) if pointers.address_of(span.starts) else everyone(frame)
    return Active(_first_pair(span, step + 1) - pair, neurons, pair, earlier_tiles + late * span.size + pair - first)
