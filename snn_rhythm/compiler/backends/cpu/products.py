"""These products use only the block of a weight matrix that joins the senders and receivers that are on.

Neurons are taken a block at a time. The last one fills up the last block, and so is computed more than once.
"""

from operator import getitem, mul, setitem
from typing import Any, NamedTuple

from snn_rhythm.compiler.backends.cpu.moves import Lookahead, look_ahead
from snn_rhythm.compiler.backends.cpu.records import (
    Floats,
    Given,
    Number,
    OwnFloats,
    Rows,
    Span,
    Sums,
    active,
    everyone,
)
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import add, fma, splat
from snn_rhythm.compiler.backends.cpu.simd.blocks import accumulate, counter, dots, each, lane, register_sums, zero_like
from snn_rhythm.compiler.backends.cpu.simd.pointers import address_of, shifted
from snn_rhythm.compiler.backends.cpu.simd.vectors import REGISTER, Pointer, inlined


class Side(NamedTuple):
    """The neuron `neurons[k]` has the row `places[k]`."""

    rows: Any
    places: Any
    neurons: Any
    count: int  # type: ignore[assignment]


class Weights(NamedTuple):
    """The weight from sender j to receiver i is `matrix[i * receiver_stride + j * sender_stride]`."""

    matrix: Any
    receiver_stride: int
    sender_stride: int
    bias: Any


@inlined
def side_of(rows: Pointer, span: Span, frame: Pointer) -> Side:
    on = active(span, frame)
    return Side(rows, everyone(frame), on.neurons, on.count)


@inlined
def _multiply_block(out: Side, block: tuple[int, ...], into: Side, weights: Weights, is_adding: bool) -> None:
    neurons, places = each(getitem, out.neurons, block), each(getitem, out.places, block)
    rows = each(shifted, weights.matrix, each(mul, neurons, weights.receiver_stride))
    if is_adding:
        sums = each(getitem, out.rows, places)
    elif address_of(weights.bias):
        sums = each(splat, out.rows, each(getitem, weights.bias, neurons))
    else:
        sums = each(zero_like, out.rows, block)
    for k in range(into.count):
        column = each(getitem, rows, into.neurons[k] * weights.sender_stride)
        sums = each(fma, column, into.rows[into.places[k]], sums)
    each(setitem, out.rows, places, sums)


# It takes eight independent registers of sums to hide the latency of a multiply-add.
_block = counter(lambda lanes: 4 if lanes > REGISTER else 8)
_half_block = counter(lambda lanes: 2 if lanes > REGISTER else 4)


@inlined
def multiply(out: Side, into: Side, weights: Weights, is_adding: bool) -> None:
    """Set the rows of `out` to `matrix @ into + bias`, or else add the product to them."""
    last, size = out.count - 1, len(_block(out.rows, 0, 0))
    for first in range(0, out.count, size):
        if out.count - first > size // 2:
            _multiply_block(out, _block(out.rows, first, last), into, weights, is_adding)
        else:
            _multiply_block(out, _half_block(out.rows, first, last), into, weights, is_adding)


class ProductRecord(NamedTuple):
    """Going backward, the sides change places, and so do the strides."""

    target: Rows
    receivers: Span
    source: Rows
    senders: Span
    weight: Floats
    receiver_stride: Given
    sender_stride: Given
    bias: Floats
    is_adding: Number


@inlined
def product(op: ProductRecord, frame: Pointer) -> None:
    out, into = side_of(op.target, op.receivers, frame), side_of(op.source, op.senders, frame)
    multiply(out, into, Weights(op.weight, op.receiver_stride, op.sender_stride, op.bias), op.is_adding != 0)


class WeightGradient(NamedTuple):
    grad: Rows
    receivers: Span
    source: Rows
    senders: Span
    total: OwnFloats
    """This is [out, in]."""
    lookahead: Lookahead


@inlined
def weight_gradient(op: WeightGradient, frame: Pointer) -> None:
    """Adds the sum over samples of each receiver's gradient times each sender's value.

    This is for a few senders. With more, `outer_products` is quicker.
    """
    out, into = side_of(op.grad, op.receivers, frame), side_of(op.source, op.senders, frame)
    last_row, last_column = out.count - 1, into.count - 1
    for r0 in range(0, out.count, 4):
        look_ahead(op.lookahead, active(op.receivers, frame), r0, 4)
        g0, g1 = op.grad[r0], op.grad[min(r0 + 1, last_row)]
        g2, g3 = op.grad[min(r0 + 2, last_row)], op.grad[min(r0 + 3, last_row)]
        for c0 in range(0, into.count, 4):
            sums = register_sums(
                dots(op.source[c0], g0, g1, g2, g3),
                dots(op.source[min(c0 + 1, last_column)], g0, g1, g2, g3),
                dots(op.source[min(c0 + 2, last_column)], g0, g1, g2, g3),
                dots(op.source[min(c0 + 3, last_column)], g0, g1, g2, g3),
            )
            add_block(op.total, op.senders.size, out, r0, into, c0, sums)


@inlined
def add_block(total: Pointer, columns: int, out: Side, r0: int, into: Side, c0: int, sums: object) -> None:
    """Adds sixteen sums, sender by sender, to the entries of the four receivers and senders from `r0` and `c0`."""
    i, j = shifted(out.neurons, r0), shifted(into.neurons, c0)
    if out.count - r0 >= 4 and into.count - c0 >= 4:
        rows, senders = (i[0] * columns, i[1] * columns, i[2] * columns, i[3] * columns), (j[0], j[1], j[2], j[3])
        for c in range(4):
            for r in range(4):
                total[rows[r] + senders[c]] += lane(sums, 4 * c + r)
        return
    for c in range(min(4, into.count - c0)):
        for r in range(min(4, out.count - r0)):
            total[i[r] * columns + j[c]] += lane(sums, 4 * c + r)


class BiasGradient(NamedTuple):
    grad: Rows
    receivers: Span
    sums: Sums
    """There is one for each run."""
    run: Number
    """So many neighbouring neurons share a bias and are on together, as the positions of a channel may be."""


@inlined
def bias_gradient(op: BiasGradient, frame: Pointer) -> None:
    on = active(op.receivers, frame)
    if op.run == 1:
        for k in range(on.count):
            accumulate(op.sums, on.neurons[k], op.grad[k])
        return
    for first in range(0, on.count, op.run):
        total = op.grad[first]
        for k in range(first + 1, first + op.run):
            total = add(total, op.grad[k])
        accumulate(op.sums, on.neurons[first] // op.run, total)
