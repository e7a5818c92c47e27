"""These are the products of `routed_linear`. Branch b's rows lie `b * spacing` after those of branch 0."""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.products import add_block, side_of
from snn_rhythm.compiler.backends.cpu.records import Bytes, Floats, Number, OwnFloats, Rows, Span, active
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import fma
from snn_rhythm.compiler.backends.cpu.simd.blocks import dots, register_sums
from snn_rhythm.compiler.backends.cpu.simd.vectors import Pointer, inlined

# So many receivers share each load of a sender; their branches' rows stay in the first-level cache.
_BLOCK = 8


class Routed(NamedTuple):
    branch_rows: Rows
    receivers: Span
    source: Rows
    senders: Span
    weight: Floats
    route: Bytes
    branches: Number
    spacing: Number
    total: OwnFloats
    """This adds up the weights' gradient."""


@inlined
def routed_product(op: Routed, frame: Pointer) -> None:
    """Each branch's rows become the sum over its own synapses."""
    out, into = active(op.receivers, frame), active(op.senders, frame)
    for block in range(0, out.count, _BLOCK):
        end = min(block + _BLOCK, out.count)
        for branch in range(op.branches):
            for r in range(block, end):
                op.branch_rows[branch * op.spacing + r] = 0
        for k in range(into.count):
            j, x = into.neurons[k], op.source[k]
            for r in range(block, end):
                synapse = out.neurons[r] * op.senders.size + j
                row = op.route[synapse] * op.spacing + r
                op.branch_rows[row] = fma(op.weight[synapse], x, op.branch_rows[row])


@inlined
def routed_source_gradient(op: Routed, frame: Pointer) -> None:
    """The senders' rows gain the gradient that comes back from the branches."""
    out, into = active(op.receivers, frame), active(op.senders, frame)
    for block in range(0, out.count, _BLOCK):
        for k in range(into.count):
            j, total = into.neurons[k], op.source[k]
            for r in range(block, min(block + _BLOCK, out.count)):
                synapse = out.neurons[r] * op.senders.size + j
                total = fma(op.weight[synapse], op.branch_rows[op.route[synapse] * op.spacing + r], total)
            op.source[k] = total


@inlined
def routed_weight_gradient(op: Routed, frame: Pointer) -> None:
    """Each synapse takes the gradient of its own branch."""
    out, into = side_of(op.branch_rows, op.receivers, frame), side_of(op.source, op.senders, frame)
    last_row, last_column = out.count - 1, into.count - 1
    for r0 in range(0, out.count, 4):
        r = r0, min(r0 + 1, last_row), min(r0 + 2, last_row), min(r0 + 3, last_row)
        for c0 in range(0, into.count, 4):
            sums = register_sums(
                _column(op, out.neurons, r, into.neurons, c0),
                _column(op, out.neurons, r, into.neurons, min(c0 + 1, last_column)),
                _column(op, out.neurons, r, into.neurons, min(c0 + 2, last_column)),
                _column(op, out.neurons, r, into.neurons, min(c0 + 3, last_column)),
            )
            add_block(op.total, op.senders.size, out, r0, into, c0, sums)


@inlined
def _column(op: Routed, receivers: Pointer, r: tuple[int, ...], senders: Pointer, c: int) -> object:
    j, columns = senders[c], op.senders.size
    return dots(
        op.source[c],
        op.branch_rows[op.route[receivers[r[0]] * columns + j] * op.spacing + r[0]],
        op.branch_rows[op.route[receivers[r[1]] * columns + j] * op.spacing + r[1]],
        op.branch_rows[op.route[receivers[r[2]] * columns + j] * op.spacing + r[2]],
        op.branch_rows[op.route[receivers[r[3]] * columns + j] * op.spacing + r[3]],
    )
