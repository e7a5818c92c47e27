"""These operations move or fill rows, with no arithmetic on weights."""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.records import (
    Active,
    Floats,
    Given,
    Indices,
    Number,
    OwnIndices,
    Rows,
    Span,
    Tape,
    active,
)
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import add, ge, uniform, where
from snn_rhythm.compiler.backends.cpu.simd.pointers import address_of, prefetch, stream
from snn_rhythm.compiler.backends.cpu.simd.vectors import Pointer, inlined

TAPE_ROWS_AHEAD = 32
"""The backward pass asks for the tape this many rows ahead of its use."""


class Lookahead(NamedTuple):
    """Names the tape of the cell that reads a product's output. It has `width` rows per pair."""

    tape: Tape
    width: Number


@inlined
def look_ahead(tape: Lookahead, on: Active, first: int, count: int) -> None:
    """Ask for a part of what the cell will read at the backward pass's next step. Memory is idle during a product."""
    for row in range(first * tape.width, (first + count) * tape.width):
        prefetch(tape.tape, on.taped * tape.width - 1 - row)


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
    """Load the rows from the tape or, if there is none, set them to zero."""
    on = active(op.span, frame)
    if not address_of(op.tape):
        for k in range(on.count):
            op.rows[k] = 0
        return
    for k in range(on.count):
        prefetch(op.tape, on.taped + k - TAPE_ROWS_AHEAD)
        op.rows[k] = op.tape[on.taped + k]


class Drawing(NamedTuple):
    rows: Rows
    span: Span
    seed: Given
    odds: Floats
    """These are the probability of a zero, and the value of the other entries."""


@inlined
def draw(op: Drawing, frame: Pointer) -> None:
    """Dropout's factors follow from the seed and the pair, so the backward pass draws the same ones again."""
    on, probability, scale = active(op.span, frame), op.odds[0], op.odds[1]
    for k in range(on.count):
        op.rows[k] = where(ge(uniform(op.rows, op.seed + on.taped + k), probability), scale, 0)


class Pick(NamedTuple):
    """Links the rows of a reader to those of a source that is on at other times, or in another order."""

    reader: Rows
    readers: Span
    source: Rows
    sources: Span
    index: Indices
    """This is the source of each reader, or -1. If it is absent, they are numbered alike."""
    places: OwnIndices
    """These zeros are lent to `note_places`."""
    is_first: Number
    is_last: Number
    """Picks from one source that follow each other, as a pooling window's do, note its places only once."""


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
    if op.is_first and not is_dense:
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
    if op.is_last and not is_dense:
        note_places(op.places, sources, False)


@inlined
def pick(op: Pick, frame: Pointer) -> None:
    _move(op, frame, False)


@inlined
def add_back(op: Pick, frame: Pointer) -> None:
    """This is the backward pass of `pick`."""
    _move(op, frame, True)
