"""Products over the block of a weight matrix that joins the senders that are on to the receivers that are on.

Neurons are taken four at a time; past the end the last is computed again and dropped.
"""

from typing import Any, NamedTuple

from snn_rhythm.compiler.backends.cpu.records import Floats, Number, OwnFloats, Rows, Span, Sums, active, everyone
from snn_rhythm.compiler.backends.cpu.simd import (
    Pointer,
    accumulate,
    address_of,
    dots,
    fma,
    inlined,
    lane,
    register_sums,
    shifted,
    splat,
)


class Side(NamedTuple):
    """The neuron `neurons[k]` has the row `places[k]`."""

    rows: Any
    places: Any
    neurons: Any
    count: int  # type: ignore[assignment]


@inlined
def side_of(rows: Pointer, span: Span, frame: Pointer) -> Side:
    on = active(span, frame)
    return Side(rows, everyone(frame), on.neurons, on.count)


@inlined
def _start(out: Side, k: int, bias: Pointer, is_adding: bool) -> Any:
    if is_adding:
        return out.rows[out.places[k]]
    return splat(out.rows, bias[out.neurons[k]] if address_of(bias) else 0)


@inlined
def multiply(out: Side, into: Side, weight: Pointer, columns: int, bias: Pointer, is_adding: bool) -> None:
    """The rows of `out` become `weight @ into + bias`, or else gain that product."""
    last = out.count - 1
    for r0 in range(0, out.count, 4):
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        w0, w1 = shifted(weight, out.neurons[r0] * columns), shifted(weight, out.neurons[r1] * columns)
        s0, s1 = _start(out, r0, bias, is_adding), _start(out, r1, bias, is_adding)
        if r1 == last:
            for k in range(into.count):
                j, x = into.neurons[k], into.rows[into.places[k]]
                s0, s1 = fma(w0[j], x, s0), fma(w1[j], x, s1)
        else:
            w2, w3 = shifted(weight, out.neurons[r2] * columns), shifted(weight, out.neurons[r3] * columns)
            s2, s3 = _start(out, r2, bias, is_adding), _start(out, r3, bias, is_adding)
            for k in range(into.count):
                j, x = into.neurons[k], into.rows[into.places[k]]
                s0, s1, s2, s3 = fma(w0[j], x, s0), fma(w1[j], x, s1), fma(w2[j], x, s2), fma(w3[j], x, s3)
            out.rows[out.places[r2]], out.rows[out.places[r3]] = s2, s3
        out.rows[out.places[r0]], out.rows[out.places[r1]] = s0, s1


class Product(NamedTuple):
    """Going backward, the sides change places and the weights are transposed."""

    target: Rows
    receivers: Span
    source: Rows
    senders: Span
    weight: Floats
    bias: Floats
    is_adding: Number


@inlined
def product(op: Product, frame: Pointer) -> None:
    out, into = side_of(op.target, op.receivers, frame), side_of(op.source, op.senders, frame)
    multiply(out, into, op.weight, op.senders.size, op.bias, op.is_adding != 0)


class WeightGradient(NamedTuple):
    grad: Rows
    receivers: Span
    source: Rows
    senders: Span
    total: OwnFloats
    """[out, in]."""


@inlined
def weight_gradient(op: WeightGradient, frame: Pointer) -> None:
    """Adds the sum over samples of each receiver's gradient times each sender's value."""
    out, into = side_of(op.grad, op.receivers, frame), side_of(op.source, op.senders, frame)
    last_row, last_column = out.count - 1, into.count - 1
    for r0 in range(0, out.count, 4):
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
    """A row per neuron."""


@inlined
def bias_gradient(op: BiasGradient, frame: Pointer) -> None:
    on = active(op.receivers, frame)
    for k in range(on.count):
        accumulate(op.sums, on.neurons[k], op.grad[k])
