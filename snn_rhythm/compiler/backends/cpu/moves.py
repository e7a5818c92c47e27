"""Operations that only move rows."""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.records import Active, Indices, Number, OwnIndices, Rows, Span, Tape, active
from snn_rhythm.compiler.backends.cpu.simd import Pointer, add, address_of, inlined, prefetch, stream

TAPE_ROWS_AHEAD = 32
"""How far ahead of its use the backward pass asks for the tape."""


class Copy(NamedTuple):
    target: Rows
    source: Rows
    span: Span
    is_adding: Number


@inlined
def copy(op: Copy, frame: Pointer) -> None:
    for k in range(active(op.span, frame).count):
        op.target[k] = add(op.target[k], op.source[k]) if op.is_adding else op.source[k]


class Taping(NamedTuple):
    rows: Rows
    span: Span
    tape: Tape


@inlined
def save(op: Taping, frame: Pointer) -> None:
    on = active(op.span, frame)
    for k in range(on.count if address_of(op.tape) else 0):
        stream(op.tape, on.taped + k, op.rows[k])


@inlined
def restore(op: Taping, frame: Pointer) -> None:
    """Zeros, if there is no tape."""
    on = active(op.span, frame)
    if not address_of(op.tape):
        for k in range(on.count):
            op.rows[k] = 0
        return
    for k in range(on.count):
        prefetch(op.tape, on.taped + k - TAPE_ROWS_AHEAD)
        op.rows[k] = op.tape[on.taped + k]


class Pick(NamedTuple):
    """Between the rows of a reader, and those of a source that is on at other times or in another order."""

    reader: Rows
    readers: Span
    source: Rows
    sources: Span
    index: Indices
    """The source of each reader, or -1. If absent, they are numbered alike."""
    places: OwnIndices
    """Zeros, which are lent to `note_places`."""


@inlined
def note_places(places: Pointer, on: Active, is_noting: bool) -> None:
    """`places[n]` becomes one more than the row of each active neuron n, or zero again."""
    for k in range(on.count):
        places[on.neurons[k]] = k + 1 if is_noting else 0


@inlined
def _source_row(op: Pick, reader: int, is_dense: bool) -> int:
    source = op.index[reader] + 0 if address_of(op.index) else reader + 0
    return source if is_dense or source < 0 else op.places[source] - 1


@inlined
def _move(op: Pick, frame: Pointer, is_backward: bool) -> None:
    readers, sources = active(op.readers, frame), active(op.sources, frame)
    is_dense = sources.count == op.sources.size
    if not is_dense:
        note_places(op.places, sources, True)
    for k in range(readers.count):
        row = _source_row(op, readers.neurons[k], is_dense)
        if is_backward:
            if row >= 0:
                op.source[row] = add(op.source[row], op.reader[k])
        elif row >= 0:
            op.reader[k] = op.source[row]
        else:
            op.reader[k] = 0
    if not is_dense:
        note_places(op.places, sources, False)


@inlined
def pick(op: Pick, frame: Pointer) -> None:
    _move(op, frame, False)


@inlined
def add_back(op: Pick, frame: Pointer) -> None:
    """The gradient of `pick`."""
    _move(op, frame, True)
