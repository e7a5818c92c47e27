"""Convolves layers in which a whole channel is on or off at once, as all of an ungated layer's are.

Every position then joins the same channels, so several positions share each weight, and several channels share each
load. A layer's rows are first copied into a *stage*, in which the channels of one position lie side by side.
"""

from operator import floordiv, getitem, mod, mul, setitem
from typing import Any, NamedTuple

from snn_rhythm.compiler.backends.cpu.products import Side, add_block
from snn_rhythm.compiler.backends.cpu.records import (
    Floats,
    Indices,
    Number,
    OwnFloats,
    OwnIndices,
    Rows,
    Span,
    Sums,
    active,
)
from snn_rhythm.compiler.backends.cpu.simd.arithmetic import add, fma
from snn_rhythm.compiler.backends.cpu.simd.blocks import any_of, counter, each, joined, register_sums, split, zero_like
from snn_rhythm.compiler.backends.cpu.simd.pointers import address_of, lanes_of, shifted
from snn_rhythm.compiler.backends.cpu.simd.vectors import REGISTER, WIDEST, Pointer, inlined

_REGISTERS_PER_SUM = 64
"""A weight's gradient is summed over so many before its lanes are. Four channels of them fit the first-level cache."""

_two, _four = counter(lambda _: 2), counter(lambda _: 4)
_filling_widest = counter(lambda lanes: WIDEST // lanes)
_filling_register = counter(lambda lanes: REGISTER // lanes)


class Channels(NamedTuple):
    """This is one side of a convolution. The k-th channel that is on has the rows from `k * positions`."""

    rows: Rows
    span: Span
    positions: Number
    group_size: Number
    """A group has this many channels."""
    offsets: Indices
    """A weight's index is the sum of its tap and of the offsets of its two channels."""
    listed: OwnIndices
    """These are the offsets of the channels that are on."""
    bounds: OwnIndices
    """The channels of group g are the listed ones from `bounds[g]` up to `bounds[g + 1]`."""
    stage: Rows
    """This is [positions + 2, stride]. The first and the last place hold zeros, for the padding."""
    stage_parts: Sums
    """This is the same memory."""


class Taps(NamedTuple):
    places: Indices
    """This is [count, row]: the place in the source's stage under each tap, for each of the target's positions."""
    count: Number  # type: ignore[assignment]
    row: Number
    """It is even, so a row may end with a place in the padding."""
    groups: Number


@inlined
def _list(layer: Channels, groups: int, frame: Pointer) -> int:
    """Fill in `listed` and `bounds`, and return the number of channels that are on."""
    on = active(layer.span, frame)
    count, k = on.count // layer.positions, 0
    for group in range(groups):
        layer.bounds[group] = k
        while k < count and on.neurons[k * layer.positions] < (group + 1) * layer.group_size * layer.positions:
            layer.listed[k] = layer.offsets[on.neurons[k * layer.positions] // layer.positions]
            k += 1
    layer.bounds[groups] = count
    return count


@inlined
def _stage(layer: Channels, groups: int, frame: Pointer) -> int:
    """List and stage the channels that are on, and return the stage's stride."""
    count = _list(layer, groups, frame)
    stride = count | 1  # An odd stride spreads the positions over the cache's sets.
    for k in range(count):
        layer.stage[k] = layer.stage[(layer.positions + 1) * stride + k] = 0
        for position in range(layer.positions):
            layer.stage[(position + 1) * stride + k] = layer.rows[k * layer.positions + position]
    return stride


class Correlation(NamedTuple):
    """Going backward, the sides change places and the taps are inverted."""

    target: Channels
    source: Channels
    taps: Taps
    weight: Floats
    bias: Floats
    is_adding: Number


@inlined
def _start(op: Correlation, k: int, neurons: Pointer, position: int) -> Any:
    size = op.target.positions
    positions = _filling_widest(op.target.rows, position, size - 1)
    if op.is_adding:
        return joined(each(getitem, shifted(op.target.rows, k * size), positions))
    zero = joined(each(zero_like, op.target.rows, positions))
    return add(zero, op.bias[neurons[k * size] // size]) if address_of(op.bias) else zero


@inlined
def _finish(target: Channels, k: int, position: int, sums: Any) -> None:
    positions = _filling_widest(target.rows, position, target.positions - 1)
    each(setitem, shifted(target.rows, k * target.positions), positions, split(sums, target.rows))


@inlined
def _correlate_block(
    op: Correlation, block: tuple[int, ...], neurons: Pointer, position: int, group: int, stride: int
) -> None:
    source, positions = op.source, _filling_widest(op.target.rows, position, op.target.positions - 1)
    sums, weights = (
        each(_start, op, block, neurons, position),
        each(shifted, op.weight, each(getitem, op.target.listed, block)),
    )
    first, end = source.bounds[group], source.bounds[group + 1]
    for tap in range(op.taps.count):
        places = each(getitem, shifted(op.taps.places, tap * op.taps.row), positions)
        if any_of(places):
            columns = each(shifted, source.stage, each(mul, places, stride))
            for k in range(first, end):
                sums = each(
                    fma, each(getitem, weights, source.listed[k] + tap), joined(each(getitem, columns, k)), sums
                )
    each(_finish, op.target, block, position, sums)


@inlined
def correlate(op: Correlation, frame: Pointer) -> None:
    target, stride = op.target, _stage(op.source, op.taps.groups, frame)
    _list(target, op.taps.groups, frame)
    neurons = active(target.span, frame).neurons
    for position in range(0, target.positions, WIDEST // lanes_of(target.rows)):
        for group in range(op.taps.groups):
            last = target.bounds[group + 1] - 1
            for k in range(target.bounds[group], last + 1, 4):
                if last - k >= 2:
                    _correlate_block(op, _four(target.rows, k, last), neurons, position, group, stride)
                else:
                    _correlate_block(op, _two(target.rows, k, last), neurons, position, group, stride)


class KernelGradient(NamedTuple):
    grad: Channels
    source: Channels
    taps: Taps
    columns: OwnIndices
    """These are the offsets of the source's channels that are on, plus each tap."""
    total: OwnFloats


@inlined
def _heard(parts: Pointer, places: Pointer, position: int, stride: int) -> Any:
    positions = _filling_register(parts, position, position + 1)
    return joined(each(getitem, parts, each(mul, each(getitem, places, positions), stride)))


@inlined
def _own(parts: Pointer, position: int, stride: int) -> Any:
    return joined(each(getitem, parts, each(mul, _filling_register(parts, position + 1, position + 2), stride)))


@inlined
def kernel_gradient(op: KernelGradient, frame: Pointer) -> None:
    """Takes four channels by four columns at a time, each with a register of sums."""
    grad, source, taps = op.grad, op.source, op.taps
    width = lanes_of(grad.stage_parts)
    parts, together = lanes_of(grad.rows) // width, REGISTER // width
    grad_stride, stride = _stage(grad, taps.groups, frame) * parts, _stage(source, taps.groups, frame) * parts
    for k in range(source.bounds[taps.groups]):
        for tap in range(taps.count):
            op.columns[k * taps.count + tap] = source.listed[k] + tap
    stretch = _REGISTERS_PER_SUM * together // parts
    for start in range(0, grad.positions, stretch):
        for group in range(taps.groups):
            out = Side(0, 0, grad.listed, grad.bounds[group + 1] + 0)
            into = Side(0, 0, op.columns, source.bounds[group + 1] * taps.count)
            for r0 in range(grad.bounds[group], out.count, 4):
                grads = each(shifted, grad.stage_parts, each(mul, _four(grad.rows, r0, out.count - 1), parts))
                for c0 in range(source.bounds[group] * taps.count, into.count, 4):
                    columns = _four(grad.rows, c0, into.count - 1)
                    values = each(shifted, source.stage_parts, each(mul, each(floordiv, columns, taps.count), parts))
                    places = each(shifted, taps.places, each(mul, each(mod, columns, taps.count), taps.row))
                    sums = each(zero_like, joined(each(_own, grads, 0, 0)), columns)
                    for position in range(start, min(start + stretch, grad.positions), together):
                        for part in range(parts):
                            own = joined(each(_own, each(shifted, grads, part), position, grad_stride))
                            sums = each(
                                fma, each(_heard, each(shifted, values, part), places, position, stride), own, sums
                            )
                    add_block(op.total, 1, out, r0, into, c0, register_sums(sums[0], sums[1], sums[2], sums[3]))
