"""Runs a `Filter`, whose state changes at every step but is read at few.

The gradient of the decay would need the state at every step. So the forward pass also carries the state's *slope*, its
derivative with respect to the decay, and saves that only where the state is read.
"""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.moves import TAPE_ROWS_AHEAD
from snn_rhythm.compiler.backends.cpu.records import STEPS, TILE, Floats, Number, Rows, Span, Sums, T, Tape, active
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import add, fma, mul
from snn_rhythm.compiler.backends.cpu.simd.blocks import accumulate
from snn_rhythm.compiler.backends.cpu.simd.pointers import address_of, prefetch, stream
from snn_rhythm.compiler.backends.cpu.simd.vectors import Pointer, inlined


class Filtering(NamedTuple):
    output: Rows
    reads: Span
    source: Rows
    state: Rows
    slope: Rows
    decay: Floats
    offset: Floats
    tape: Tape
    last_slope: Tape


@inlined
def advance(op: Filtering, frame: Pointer) -> None:
    on, size, is_taped = active(op.reads, frame), op.reads.size, address_of(op.tape) != 0
    for n in range(size):
        state = op.state[n]
        if is_taped:
            op.slope[n] = fma(op.decay[n], op.slope[n], state)
        op.state[n] = fma(op.decay[n], state, add(op.source[n], op.offset[n]))
    for k in range(on.count):
        op.output[k] = op.state[on.neurons[k]]
        if is_taped:
            stream(op.tape, on.taped + k, op.slope[on.neurons[k]])
    for n in range(size if address_of(op.last_slope) and frame[T] == frame[STEPS] - 1 else 0):
        op.last_slope[frame[TILE] * size + n] = op.slope[n]


class FilterGradient(NamedTuple):
    grad_output: Rows
    reads: Span
    grad_state: Rows
    """After a step, this is the gradient of that step's state, and so also that of the source."""
    decay: Floats
    grad_decay: Sums
    grad_offset: Sums
    tape: Tape
    last_slope: Tape
    is_closing: Number
    """If set, it only goes on from the first step to the initial state."""


@inlined
def retreat(op: FilterGradient, frame: Pointer) -> None:
    on, size = active(op.reads, frame), op.reads.size
    if op.is_closing or frame[T] < frame[STEPS] - 1:
        for n in range(size):
            grad = op.grad_state[n]
            accumulate(op.grad_offset, n, grad)
            op.grad_state[n] = mul(grad, op.decay[n])
    elif address_of(op.last_slope):
        for n in range(size):
            accumulate(op.grad_decay, n, mul(op.grad_state[n], op.last_slope[frame[TILE] * size + n]))
    for k in range(-1 if op.is_closing else on.count - 1, -1, -1):
        prefetch(op.tape, on.taped + k - TAPE_ROWS_AHEAD)
        n, grad = on.neurons[k], op.grad_output[k]
        accumulate(op.grad_decay, n, mul(grad, op.tape[on.taped + k]))
        op.grad_state[n] = add(op.grad_state[n], grad)
