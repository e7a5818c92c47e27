"""Copies one step of one tile between a dense [B, size] array and scratch rows, which have a lane per sample.

Samples are copied `BLOCK` at a time. A wide layer puts them all in one cache set, which holds few more.
"""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.records import BATCH, TILE, Active, Floats, Given, Number, Rows, Span, T, active
from snn_rhythm.compiler.backends.cpu.simd.pointers import (
    address_of,
    as_floats,
    lanes_of,
    prefetch,
    shifted,
    transpose_block,
)
from snn_rhythm.compiler.backends.cpu.simd.vectors import BLOCK, Pointer, inlined

_FLOATS_PER_CACHE_LINE = 16
_PREFETCHED_FLOATS = 1024


class Exchange(NamedTuple):
    rows: Rows
    span: Span
    dense: Floats
    """This is [T, B, size], with its last axis contiguous."""
    step_stride: Given
    sample_stride: Given
    direction: Number
    """This is 1 in the forward pass and -1 in the backward pass."""
    is_gradient: Number


@inlined
def tile_of(op: Exchange, frame: Pointer) -> tuple[Pointer, int]:
    """Return the tile's first sample at this step, and its number of samples.

    It also asks for the start of the next step, since steps lie too far apart for the processor to foresee.
    """
    lanes = lanes_of(op.rows)
    samples = shifted(op.dense, frame[T] * op.step_stride + frame[TILE] * lanes * op.sample_stride)
    if op.step_stride:
        for offset in range(0, min(lanes * op.sample_stride, _PREFETCHED_FLOATS), _FLOATS_PER_CACHE_LINE):
            prefetch(samples, op.direction * op.step_stride + offset)
    return samples, min(lanes, frame[BATCH] - frame[TILE] * lanes)


@inlined
def _starts_a_run(on: Active, k: int) -> bool:
    """Tell whether `BLOCK` active neurons from the k-th on are neighbours, as those of one channel are."""
    return k + BLOCK <= on.count and on.neurons[k + BLOCK - 1] == on.neurons[k] + BLOCK - 1


@inlined
def gather(op: Exchange, frame: Pointer) -> None:
    """Row k gets the k-th active column, or zeros if there is no array.

    Spare lanes repeat the last sample, since on zeros a neuron might overflow; their gradient is zero.
    """
    on, lanes, size = active(op.span, frame), lanes_of(op.rows), op.span.size
    if not address_of(op.dense):
        for k in range(on.count):
            op.rows[k] = 0
        return
    (samples, count), floats, stride = tile_of(op, frame), as_floats(op.rows), op.sample_stride
    if count < lanes or stride == 0:
        last, is_blank = shifted(samples, (count - 1) * stride), op.is_gradient and count < lanes
        for k in range(on.count):
            op.rows[k] = 0 if is_blank else last[on.neurons[k]]
        if not is_blank and (stride == 0 or count == 1):
            return
    if size == on.count == stride == 1:
        for lane in range(count):
            floats[lane] = samples[lane]
        return
    for first in range(0, count - BLOCK + 1, BLOCK):
        group = shifted(samples, first * stride)
        if on.count == size >= BLOCK:
            for column in range(0, size, BLOCK):
                k = min(column, size - BLOCK)  # The last block overlaps the one before.
                transpose_block(shifted(floats, k * lanes + first), lanes, shifted(group, k), stride)
            continue
        k = 0
        while k < on.count:
            n = on.neurons[k]
            if _starts_a_run(on, k):
                transpose_block(shifted(floats, k * lanes + first), lanes, shifted(group, n), stride)
                k += BLOCK
                continue
            for lane in range(BLOCK):
                floats[k * lanes + first + lane] = group[lane * stride + n]
            k += 1
    for lane in range(count - count % BLOCK, count):
        for k in range(on.count):
            floats[k * lanes + lane] = samples[lane * stride + on.neurons[k]]


@inlined
def scatter(op: Exchange, frame: Pointer) -> None:
    """The k-th active column gets row k, and the other columns get zero."""
    on, lanes, size = active(op.span, frame), lanes_of(op.rows), op.span.size
    (samples, count), floats, stride = tile_of(op, frame), as_floats(op.rows), op.sample_stride
    for first in range(0, count, BLOCK):
        group, members = shifted(samples, first * stride), min(BLOCK, count - first)
        if on.count == size >= BLOCK and members == BLOCK:
            for column in range(0, size, BLOCK):
                k = min(column, size - BLOCK)
                transpose_block(shifted(group, k), stride, shifted(floats, k * lanes + first), lanes)
            continue
        if on.count < size:
            for index in range(members * size):  # Results are contiguous.
                group[index] = 0
        if members == BLOCK:
            k = 0
            while k < on.count:
                n = on.neurons[k]
                if _starts_a_run(on, k):
                    transpose_block(shifted(group, n), stride, shifted(floats, k * lanes + first), lanes)
                    k += BLOCK
                    continue
                for lane in range(BLOCK):
                    group[lane * stride + n] = floats[k * lanes + first + lane]
                k += 1
            continue
        for lane in range(members):
            for k in range(on.count):
                group[lane * stride + on.neurons[k]] = floats[k * lanes + first + lane]
