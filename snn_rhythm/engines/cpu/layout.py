"""Copies one step of one tile between a dense [B, size] array and scratch rows, [rows, lanes], a lane per sample."""

from numpy import ndarray as Array

from snn_rhythm.engines.cpu.simd import kernel, prefetch

# Samples are copied this many at a time. A wide layer puts them all in one cache set, which holds few more.
_GROUP = 8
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
    """Row k gets column `neurons[k]`.

    Spare lanes repeat the last sample, since on zeros a neuron might overflow; their gradient is zero.
    """
    samples = dense[tile * rows.shape[1] :]
    for first in range(0, rows.shape[1], _GROUP):
        if first + _GROUP <= len(samples):
            group, lanes = samples[first:], rows[:, first:]
            for k in range(len(neurons)):
                n = neurons[k]
                for lane in range(_GROUP):
                    lanes[k, lane] = group[lane, n]
            continue
        for lane in range(first, first + _GROUP):
            blank, sample = is_gradient and lane >= len(samples), samples[min(lane, len(samples) - 1)]
            for k in range(len(neurons)):
                rows[k, lane] = 0 if blank else sample[neurons[k]]


@kernel
def scatter(rows: Array, dense: Array, tile: int, neurons: Array) -> None:
    """Column `neurons[k]` gets row k, and the other columns get zero."""
    samples = dense[tile * rows.shape[1] : (tile + 1) * rows.shape[1]]
    for first in range(0, len(samples), _GROUP):
        group, lanes = samples[first : first + _GROUP], rows[:, first:]
        if len(neurons) < dense.shape[1]:
            for lane in range(len(group)):
                for column in range(dense.shape[1]):
                    group[lane, column] = 0
        if len(group) == _GROUP:
            for k in range(len(neurons)):
                n = neurons[k]
                for lane in range(_GROUP):
                    group[lane, n] = lanes[k, lane]
            continue
        for lane in range(len(group)):
            for k in range(len(neurons)):
                group[lane, neurons[k]] = lanes[k, lane]
