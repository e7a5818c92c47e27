"""Copies one step of one tile between a dense [B, size] array and scratch rows, [rows, lanes], a lane per sample.

Samples are copied `BLOCK` at a time. A wide layer puts them all in one cache set, which holds few more.
"""

from numpy import ndarray as Array

from snn_rhythm.engines.cpu.simd import BLOCK, kernel, prefetch, transpose_block

_CACHE_LINE = 64
_PREFETCHED_BYTES = 4096


@kernel
def prefetch_step(dense: Array, t: int, tile: int, lanes: int) -> None:
    """A tile's steps lie too far apart in `dense`, [T, B, size], for the processor to foresee them."""
    first = t * dense.strides[0] + tile * lanes * dense.strides[1]
    for offset in range(0, min(lanes * dense.strides[1], _PREFETCHED_BYTES), _CACHE_LINE):
        prefetch(dense, first + offset)


@kernel
def prefetch_row(tape: Array, tile: int, row: int) -> None:
    """`tape` is [tiles, rows] of vectors."""
    for offset in range(0, tape.itemsize, _CACHE_LINE):
        prefetch(tape, tile * tape.strides[0] + row * tape.itemsize + offset)


@kernel
def gather(rows: Array, dense: Array, tile: int, neurons: Array, is_gradient: bool) -> None:
    """Row k gets column `neurons[k]`. The neurons are distinct and in order.

    Spare lanes repeat the last sample, since on zeros a neuron might overflow; their gradient is zero.
    """
    lanes, size = rows.shape[1], dense.shape[1]
    samples = dense[tile * lanes :]
    # A single feature needs no transposing, and setting up blocks would cost several times as much as the copy.
    if size == len(neurons) == 1 and len(samples) >= lanes:
        for lane in range(lanes):
            rows[0, lane] = samples[lane, 0]
        return
    for first in range(0, lanes, BLOCK):
        if first + BLOCK > len(samples):
            for lane in range(first, first + BLOCK):
                blank, sample = is_gradient and lane >= len(samples), samples[min(lane, len(samples) - 1)]
                for k in range(len(neurons)):
                    rows[k, lane] = 0 if blank else sample[neurons[k]]
        elif len(neurons) == size >= BLOCK:
            for column in range(0, size, BLOCK):
                k = min(column, size - BLOCK)  # The last block overlaps the one before.
                transpose_block(rows, samples, first, k)
        else:
            group, part = samples[first:], rows[:, first:]
            for k in range(len(neurons)):
                n = neurons[k]
                for lane in range(BLOCK):
                    part[k, lane] = group[lane, n]


@kernel
def scatter(rows: Array, dense: Array, tile: int, neurons: Array) -> None:
    """Column `neurons[k]` gets row k, and the other columns get zero. The neurons are distinct and in order."""
    lanes, size = rows.shape[1], dense.shape[1]
    samples = dense[tile * lanes : (tile + 1) * lanes]
    for first in range(0, len(samples), BLOCK):
        if len(neurons) == size >= BLOCK and first + BLOCK <= len(samples):
            for column in range(0, size, BLOCK):
                transpose_block(samples, rows, min(column, size - BLOCK), first)
            continue
        group, part = samples[first : first + BLOCK], rows[:, first:]
        if len(neurons) < size:
            for lane in range(len(group)):
                for column in range(size):
                    group[lane, column] = 0
        if len(group) == BLOCK:
            for k in range(len(neurons)):
                n = neurons[k]
                for lane in range(BLOCK):
                    group[lane, n] = part[k, lane]
            continue
        for lane in range(len(group)):
            for k in range(len(neurons)):
                group[lane, neurons[k]] = part[k, lane]
