"""A convolution as one block product per position: from the taps whose source is on to the channels that are on."""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.moves import note_places
from snn_rhythm.compiler.backends.cpu.products import Side, multiply
from snn_rhythm.compiler.backends.cpu.records import (
    Active,
    Floats,
    Indices,
    Number,
    OwnIndices,
    Rows,
    Span,
    Sums,
    active,
)
from snn_rhythm.compiler.backends.cpu.simd import Pointer, accumulate, dot, inlined, shifted

FORWARD, REPLY, WEIGHT_GRADIENT = range(3)


class Layer(NamedTuple):
    """One side of a convolution, with room to list the part of it that one position needs."""

    rows: Rows
    span: Span
    positions: Number
    group_size: Number
    """Channels in a group."""
    places: OwnIndices
    """Zeros, which are lent to `note_places`. The place before the first stays zero, for the padding."""
    channels: OwnIndices
    listed_places: OwnIndices
    listed_neurons: OwnIndices


class Convolution(NamedTuple):
    task: Number
    out: Layer
    into: Layer
    groups: Number
    taps: Indices
    kernel_size: Number
    weight: Floats
    """[out channels, fan-in], transposed for the reply."""
    bias: Floats
    sums: Sums
    """The weights' gradient."""


@inlined
def _list_channels(layer: Layer, on: Active, group: int) -> int:
    """Those of the group that have an active neuron. Returns their number."""
    count, channel, end = 0, group * layer.group_size, (group + 1) * layer.group_size
    for k in range(on.count):
        if channel * layer.positions <= on.neurons[k] < end * layer.positions:
            channel = on.neurons[k] // layer.positions
            layer.channels[count] = channel
            count, channel = count + 1, channel + 1
    return count


@inlined
def _receivers(out: Layer, channels: int, position: int) -> Side:
    count = 0
    for k in range(channels):
        place = out.places[out.channels[k] * out.positions + position]
        out.listed_places[count], out.listed_neurons[count] = place - 1, out.channels[k]
        count += place > 0
    return Side(out.rows, out.listed_places, out.listed_neurons, count)


@inlined
def _senders(into: Layer, channels: int, group: int, taps: Pointer, kernel_size: int) -> Side:
    """They are numbered as the columns of the weights."""
    count = 0
    for k in range(channels):
        first, column = into.channels[k] * into.positions, (into.channels[k] - group * into.group_size) * kernel_size
        for tap in range(kernel_size):
            place = into.places[first + taps[tap] if taps[tap] >= 0 else -1]
            into.listed_places[count], into.listed_neurons[count] = place - 1, column + tap
            count += place > 0
    return Side(into.rows, into.listed_places, into.listed_neurons, count)


@inlined
def convolution(op: Convolution, frame: Pointer) -> None:
    out_on, into_on = active(op.out.span, frame), active(op.into.span, frame)
    note_places(op.out.places, out_on, True)
    note_places(op.into.places, into_on, True)
    fan_in = op.into.group_size * op.kernel_size
    for group in range(op.groups):
        out_channels, into_channels = _list_channels(op.out, out_on, group), _list_channels(op.into, into_on, group)
        for position in range(op.out.positions if out_channels else 0):
            out = _receivers(op.out, out_channels, position)
            if out.count == 0:
                continue
            into = _senders(op.into, into_channels, group, shifted(op.taps, position * op.kernel_size), op.kernel_size)
            if op.task == FORWARD:
                multiply(out, into, op.weight, fan_in, op.bias, False)
            elif op.task == REPLY:
                multiply(into, out, op.weight, op.groups * op.out.group_size, op.bias, True)
            else:
                for r in range(out.count):
                    grad, sums = out.rows[out.places[r]], shifted(op.sums, out.neurons[r] * fan_in)
                    for k in range(into.count):
                        accumulate(sums, into.neurons[k], dot(grad, into.rows[into.places[k]]))
    note_places(op.out.places, out_on, False)
    note_places(op.into.places, into_on, False)
