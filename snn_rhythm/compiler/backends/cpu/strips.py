"""Copies one step of one tile between a dense [B, size] array and scratch rows, which have a lane per strip.

It is `layout` for a `FoldedCircuit`. A tile is always full, and its strips are those of one sample.
"""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.records import TILE, Floats, Given, Indices, Number, Rows, Span, T, active
from snn_rhythm.compiler.backends.cpu.simd.pointers import address_of, as_floats, lanes_of, shifted, transpose_block
from snn_rhythm.compiler.backends.cpu.simd.vectors import BLOCK, Pointer, inlined


class StripExchange(NamedTuple):
    rows: Rows
    span: Span
    dense: Floats
    """This is [T, B, size], with its last axis contiguous."""
    step_stride: Given
    sample_stride: Given
    strips: Number
    run: Number
    columns: Indices
    """This is the column of each neuron of the first strip."""


@inlined
def _tile_of(op: StripExchange, frame: Pointer) -> Pointer:
    first = frame[TILE] * lanes_of(op.rows)
    sample, strip = first // op.strips, first % op.strips
    return shifted(op.dense, frame[T] * op.step_stride + sample * op.sample_stride + strip * op.run)


@inlined
def _move(op: StripExchange, frame: Pointer, is_outward: bool) -> None:
    on, lanes, tile = active(op.span, frame), lanes_of(op.rows), _tile_of(op, frame)
    for first in range(0, lanes, BLOCK):
        k = 0
        while k < on.count:
            column = op.columns[on.neurons[k]]
            row, dense = shifted(as_floats(op.rows), k * lanes + first), shifted(tile, first * op.run + column)
            # Columns only rise, so those between these two are neighbours as well.
            if k + BLOCK <= on.count and op.columns[on.neurons[k + BLOCK - 1]] == column + BLOCK - 1:
                if is_outward:
                    transpose_block(dense, op.run, row, lanes)
                else:
                    transpose_block(row, lanes, dense, op.run)
                k += BLOCK
                continue
            for lane in range(BLOCK):
                if is_outward:
                    dense[lane * op.run] = row[lane]
                else:
                    row[lane] = dense[lane * op.run]
            k += 1


@inlined
def gather(op: StripExchange, frame: Pointer) -> None:
    """Row k gets the k-th active neuron of each strip, or zeros if there is no array."""
    if address_of(op.dense):
        _move(op, frame, False)
        return
    for k in range(active(op.span, frame).count):
        op.rows[k] = 0


@inlined
def scatter(op: StripExchange, frame: Pointer) -> None:
    """The k-th active neuron of each strip gets row k, and the other neurons get zero."""
    if active(op.span, frame).count < op.span.size:
        tile = _tile_of(op, frame)
        for neuron in range(0, op.span.size, op.run):
            runs = shifted(tile, op.columns[neuron])
            for index in range(lanes_of(op.rows) * op.run):
                runs[index] = 0
    _move(op, frame, True)
