"""The compiled loops of the dense layers. Each takes the tasks of a job until none is left."""

import math
from typing import Any

import numba
from numba import float32, float64

from snn_rhythm.compiler.backends.cpu.dense.registers import lane_sum, load, store, zeros
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import fma
from snn_rhythm.compiler.backends.cpu.simd.pointers import as_floats, doubles_at, prefetch, shifted, take_next, words_at
from snn_rhythm.compiler.backends.cpu.simd.vectors import REGISTER, Pointer, inlined

_reordering = numba.njit(fastmath={"reassoc", "contract"}, forceinline=True, error_model="numpy", _nrt=False)
"""Compiles a helper whose sums may be taken in any order, and so in vectors."""

NEXT_TASK, GROUPS, ROWS, CHANNELS, POSITIONS, TASK_CHANNELS = range(6)
EPS, X, GRAD, OUT, WEIGHT, BIAS, MOMENTS, GRAD_SUMS, FACTORS = range(6, 15)
"""A job for `normalise` consists of six numbers and these addresses. In the forward pass, `GRAD` is zero.

`MOMENTS` holds the means and the biased variances, and `GRAD_SUMS` the gradients of the bias and the weight. Both are
float64 [groups, 2, channels]. `FACTORS` is scratch, float32 [groups, 4, channels], and `EPS` is one float64.
"""
SAMPLES, GROUP_SIZE, LEFT_ROWS, RIGHT_ROWS, LENGTH, LEFT, RIGHT, PRODUCTS = range(1, 9)
"""A job for `multiply_rows` or `mix_rows` consists of `NEXT_TASK`, five more numbers and three addresses."""


@inlined
def _floats_at(address: int, offset: int) -> Pointer:
    return shifted(as_floats(words_at(address)), offset)


@inlined
def _per_channel(job: Pointer, pairs: int, group: int, first: int) -> tuple[Pointer, Pointer]:
    row = shifted(doubles_at(job[pairs]), 2 * group * job[CHANNELS] + first)
    return row, shifted(row, job[CHANNELS])


@_reordering
def _sums(terms: Pointer, x: Pointer, count: int) -> tuple[float, float]:
    total = product = 0.0
    for k in range(count):
        total, product = total + float64(terms[k]), product + float64(terms[k]) * float64(x[k])
    return total, product


@inlined
def _add_up(job: Pointer, of: int, start: int, channels: int, totals: Pointer, products: Pointer) -> None:
    """Sum the array `of`, and its product with x, for each channel. In float64, a large mean costs no digits."""
    positions = job[POSITIONS]
    for c in range(channels):
        totals[c] = products[c] = 0
    for row in range(job[ROWS]):
        at = start + row * job[CHANNELS] * positions
        terms, x = _floats_at(job[of], at), _floats_at(job[X], at)
        if positions == 1:  # The vectors then run along the channels.
            for c in range(channels):
                term, value = float64(terms[c]), float64(x[c])
                totals[c] += term
                products[c] += term * value
            continue
        for c in range(channels):
            total, product = _sums(shifted(terms, c * positions), shifted(x, c * positions), positions)
            totals[c] += total
            products[c] += product


@inlined
def _apply(job: Pointer, at: int, channels: int, factors: Pointer) -> None:
    """Write one row of `(x - mean) * slope + shift`, plus `grad * scale` in the backward pass."""
    positions, stride, is_backward = job[POSITIONS], job[CHANNELS], job[GRAD] != 0
    means, slopes = factors, shifted(factors, stride)
    shifts, scales = shifted(factors, 2 * stride), shifted(factors, 3 * stride)
    x, grad, out = _floats_at(job[X], at), _floats_at(job[GRAD], at), _floats_at(job[OUT], at)
    if positions == 1 and is_backward:
        for c in range(channels):
            out[c] = (x[c] - means[c]) * slopes[c] + shifts[c] + grad[c] * scales[c]
    elif positions == 1:
        for c in range(channels):
            out[c] = (x[c] - means[c]) * slopes[c] + shifts[c]
    else:
        for c in range(channels):
            mean, slope, shift, scale = means[c], slopes[c], shifts[c], scales[c]
            if is_backward:
                for k in range(positions):
                    out[k] = (x[k] - mean) * slope + shift + grad[k] * scale
            else:
                for k in range(positions):
                    out[k] = (x[k] - mean) * slope + shift
            x, grad, out = shifted(x, positions), shifted(grad, positions), shifted(out, positions)


@inlined
def _normalise_channels(job: Pointer, group: int, first: int, channels: int) -> None:
    count, stride, is_backward = job[ROWS] * job[POSITIONS], job[CHANNELS], job[GRAD] != 0
    start = (group * job[ROWS] * stride + first) * job[POSITIONS]
    factors = _floats_at(job[FACTORS], 4 * group * stride + first)
    means, variances = _per_channel(job, MOMENTS, group, first)
    totals, products = _per_channel(job, GRAD_SUMS if is_backward else MOMENTS, group, first)
    _add_up(job, GRAD if is_backward else X, start, channels, totals, products)
    for c in range(channels):
        if not is_backward:
            means[c] = totals[c] / count
            variances[c] = abs(products[c] / count - means[c] * means[c])  # Rounding can take it below zero.
        inverse = 1 / math.sqrt(variances[c] + doubles_at(job[EPS])[0])
        scale = inverse * _floats_at(job[WEIGHT], first)[c]
        if is_backward:
            products[c] = (products[c] - means[c] * totals[c]) * inverse
            slope, shift = -scale * inverse * products[c] / count, -scale * totals[c] / count
        else:
            slope, shift = scale, _floats_at(job[BIAS], first)[c]
        factors[c], factors[stride + c] = float32(means[c]), float32(slope)
        factors[2 * stride + c], factors[3 * stride + c] = float32(shift), float32(scale)
    for row in range(job[ROWS] if job[OUT] else 0):
        _apply(job, start + row * stride * job[POSITIONS], channels, factors)


@inlined
def normalise(job: Pointer) -> None:
    """Make either pass of a BatchNorm over [groups, rows, channels, positions]. With no `OUT`, only take the sums.

    A task is a few channels of one group. It is read once for its sums and once more, from the cache, for its result.
    """
    size, task = job[TASK_CHANNELS], take_next(job)
    per_group = (job[CHANNELS] + size - 1) // size
    while task < job[GROUPS] * per_group:
        first = task % per_group * size
        _normalise_channels(job, task // per_group, first, min(size, job[CHANNELS] - first))
        task = take_next(job)


@inlined
def _four_rows(rows: Pointer, first: int, count: int, length: int) -> tuple[Pointer, ...]:
    """The last row stands in for those past the end."""
    second, third, fourth = min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
    return (
        shifted(rows, first * length),
        shifted(rows, second * length),
        shifted(rows, third * length),
        shifted(rows, fourth * length),
    )


@inlined
def _add_multiples(sums: tuple[Any, ...], factor: Any, terms: tuple[Any, ...]) -> tuple[Any, ...]:
    a, b, c, d = terms
    return fma(factor, a, sums[0]), fma(factor, b, sums[1]), fma(factor, c, sums[2]), fma(factor, d, sums[3])


@inlined
def _totals(sums: tuple[Any, ...]) -> tuple[float, ...]:
    return lane_sum(sums[0]), lane_sum(sums[1]), lane_sum(sums[2]), lane_sum(sums[3])


@inlined
def _dot_products(
    left: tuple[Pointer, ...], right: tuple[Pointer, ...], length: int, ahead: tuple[Pointer, Pointer]
) -> tuple[tuple[float, ...], ...]:
    """Multiply four rows with four others, over a whole number of registers. The sixteen sums stay in registers.

    Memory is idle meanwhile, so it is asked for two rows that lie `ahead`.
    """
    a = b = c = d = zeros(), zeros(), zeros(), zeros()
    for k in range(0, length, REGISTER):
        prefetch(ahead[0], k)
        prefetch(ahead[1], k)
        terms = load(right[0], k), load(right[1], k), load(right[2], k), load(right[3], k)
        a, b = _add_multiples(a, load(left[0], k), terms), _add_multiples(b, load(left[1], k), terms)
        c, d = _add_multiples(c, load(left[2], k), terms), _add_multiples(d, load(left[3], k), terms)
    return _totals(a), _totals(b), _totals(c), _totals(d)


@inlined
def multiply_rows(job: Pointer) -> None:
    """Compute `left @ right.T` for each sample. With few long rows, BLAS spends most of its time on packing them."""
    rows, columns, length, sample = job[LEFT_ROWS], job[RIGHT_ROWS], job[LENGTH], take_next(job)
    whole, is_symmetric = length - length % REGISTER, job[LEFT] == job[RIGHT] and rows == columns
    while sample < job[SAMPLES]:
        left, right = _floats_at(job[LEFT], sample * rows * length), _floats_at(job[RIGHT], sample * columns * length)
        products, turn = _floats_at(job[PRODUCTS], sample * rows * columns), 0
        for row in range(0, rows, 4):
            for column in range(row if is_symmetric else 0, columns, 4):
                ours, theirs = _four_rows(left, row, rows, length), _four_rows(right, column, columns, length)
                ahead = (
                    shifted(left, (rows + turn % rows) * length),
                    shifted(right, (columns + turn % columns) * length),
                )
                sums, turn = _dot_products(ours, theirs, whole, ahead), turn + 1
                for i in range(min(4, rows - row)):
                    for j in range(min(4, columns - column)):
                        product = sums[i][j]
                        for k in range(whole, length):
                            product += ours[i][k] * theirs[j][k]
                        products[(row + i) * columns + column + j] = product
                        if is_symmetric:
                            products[(column + j) * columns + row + i] = product
        sample = take_next(job)


@inlined
def _store_four(floats: Pointer, start: int, vectors: tuple[Any, ...]) -> None:
    for at in range(4):
        store(floats, start + at * REGISTER, vectors[at])


@inlined
def mix_rows(job: Pointer) -> None:
    """Compute `left = products @ right` for each sample, whose rows hold at least four registers.

    `GROUP_SIZE` samples in a row share their matrix of `products`.
    """
    rows, columns, length, sample = job[LEFT_ROWS], job[RIGHT_ROWS], job[LENGTH], take_next(job)
    while sample < job[SAMPLES]:
        left, right = _floats_at(job[LEFT], sample * rows * length), _floats_at(job[RIGHT], sample * columns * length)
        matrix = _floats_at(job[PRODUCTS], sample // job[GROUP_SIZE] * rows * columns)
        for row in range(0, rows, 4):
            factors, targets = _four_rows(matrix, row, rows, columns), _four_rows(left, row, rows, length)
            for block in range(0, length, 4 * REGISTER):
                k = min(block, length - 4 * REGISTER)  # The last block overlaps the one before.
                a = b = c = d = zeros(), zeros(), zeros(), zeros()
                for j in range(columns):
                    x = shifted(right, j * length + k)
                    terms = load(x, 0), load(x, REGISTER), load(x, 2 * REGISTER), load(x, 3 * REGISTER)
                    a, b = _add_multiples(a, factors[0][j], terms), _add_multiples(b, factors[1][j], terms)
                    c, d = _add_multiples(c, factors[2][j], terms), _add_multiples(d, factors[3][j], terms)
                _store_four(targets[0], k, a)
                _store_four(targets[1], k, b)
                _store_four(targets[2], k, c)
                _store_four(targets[3], k, d)
        sample = take_next(job)
