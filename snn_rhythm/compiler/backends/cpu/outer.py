"""Adds up a product's weight gradient as outer products, with a lane per neuron in place of a lane per sample.

The neurons that are on at one side, usually the senders, are first packed into registers, one for each sample. No sum
over lanes is then needed, and a register of sums reaches its row of the gradient by a few permutations.
"""

from operator import getitem, mul, setitem
from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.layout import Exchange, tile_of
from snn_rhythm.compiler.backends.cpu.moves import Lookahead, look_ahead
from snn_rhythm.compiler.backends.cpu.records import (
    BATCH,
    TILE,
    Active,
    Number,
    OwnIndices,
    Registers,
    Rows,
    Span,
    active,
)
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import add, fma
from snn_rhythm.compiler.backends.cpu.simd.blocks import counter, each, permuted, zero_like
from snn_rhythm.compiler.backends.cpu.simd.pointers import as_floats, copy_register, lanes_of, shifted, transpose_block
from snn_rhythm.compiler.backends.cpu.simd.vectors import BLOCK, REGISTER, Pointer, inlined

BLOCK_ROWS = 8
"""This many rows of the gradient share each load of a packed register."""


class Packed(NamedTuple):
    """Holds the neurons that are on, in groups of `REGISTER`.

    A *piece* is the part of a group that falls in one register of a row of the gradient.
    """

    span: Span
    values: Registers
    """This is [groups, samples]."""
    first_pieces: OwnIndices
    """The pieces of group g are `first_pieces[g]` up to `first_pieces[g + 1]`."""
    targets: OwnIndices
    """Each piece falls in this register of a row."""
    lanes: OwnIndices
    """This is [pieces, REGISTER]: for each lane of that register, the group's lane that goes there, or -1."""


@inlined
def _list_pieces(packed: Packed, frame: Pointer) -> None:
    on, piece, previous = active(packed.span, frame), -1, -1
    for lane in range(REGISTER):
        packed.lanes[lane] = -1
    for k in range(on.count):
        n = on.neurons[k]
        piece += (n // REGISTER != previous) | (k % REGISTER == 0)
        for lane in range(REGISTER):
            packed.lanes[(piece + 1) * REGISTER + lane] = -1
        packed.targets[piece] = previous = n // REGISTER
        packed.lanes[piece * REGISTER + n % REGISTER] = k % REGISTER
        packed.first_pieces[k // REGISTER + 1] = piece + 1
    packed.first_pieces[0] = 0


class RowPacking(NamedTuple):
    packed: Packed
    rows: Rows


@inlined
def pack_rows(op: RowPacking, frame: Pointer) -> None:
    """Lanes past the last neuron get whatever follows its row, and are never used."""
    lanes, target, source = lanes_of(op.rows), as_floats(op.packed.values), as_floats(op.rows)
    for k in range(0, active(op.packed.span, frame).count, BLOCK):
        group = shifted(target, (k - k % REGISTER) * lanes + k % REGISTER)
        for first in range(0, lanes, BLOCK):
            transpose_block(shifted(group, first * REGISTER), REGISTER, shifted(source, k * lanes + first), lanes)
    _list_pieces(op.packed, frame)


class InputPacking(NamedTuple):
    packed: Packed
    input: Exchange


@inlined
def pack_input(op: InputPacking, frame: Pointer) -> None:
    """A dense input has a lane per neuron already, so it is only copied."""
    (samples, count), lanes, size = tile_of(op.input, frame), lanes_of(op.input.rows), op.packed.span.size
    whole = size // REGISTER
    for sample in range(count):
        values = shifted(samples, sample * op.input.sample_stride)
        for group in range(whole):
            copy_register(op.packed.values, group * lanes + sample, shifted(values, group * REGISTER))
        rest = as_floats(shifted(op.packed.values, whole * lanes + sample))
        for lane in range(size - whole * REGISTER):
            rest[lane] = values[whole * REGISTER + lane]
    _list_pieces(op.packed, frame)


class OuterProducts(NamedTuple):
    packed: Packed
    factors: Rows
    span: Span
    """These are the rows and the neurons of the other side."""
    total: Registers
    """This is [neurons + 1, row]. The last row takes the sums that only fill up a block."""
    row: Number
    lookahead: Lookahead


_block = counter(lambda _: BLOCK_ROWS)


@inlined
def _row_of(op: OuterProducts, out: Active, k: int) -> int:
    return op.row * (out.neurons[k] if k < out.count else op.span.size)


@inlined
def outer_products(op: OuterProducts, frame: Pointer) -> None:
    out, lanes, packed = active(op.span, frame), lanes_of(op.factors), op.packed
    groups = (active(packed.span, frame).count + REGISTER - 1) // REGISTER
    samples = min(lanes, frame[BATCH] - frame[TILE] * lanes)
    for first in range(0, out.count, BLOCK_ROWS):
        look_ahead(op.lookahead, out, first, BLOCK_ROWS)
        block = _block(op.factors, first, out.count)
        factors = each(
            shifted, as_floats(shifted(op.factors, first)), each(mul, _block(op.factors, 0, BLOCK_ROWS), lanes)
        )
        rows = each(_row_of, op, out, block)
        for group in range(groups):
            sums = each(zero_like, op.total, block)
            for sample in range(samples):
                sums = each(fma, each(getitem, factors, sample), packed.values[group * lanes + sample], sums)
            for piece in range(packed.first_pieces[group], packed.first_pieces[group + 1]):
                total, indices = shifted(op.total, packed.targets[piece]), shifted(packed.lanes, piece * REGISTER)
                each(setitem, total, rows, each(add, each(getitem, total, rows), each(permuted, sums, indices)))
