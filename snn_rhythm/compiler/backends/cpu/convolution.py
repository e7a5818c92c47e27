"""Convolves layers whose neurons each have a wave of their own.

Each position takes one block product, from the taps whose source is on to the channels that are on.
"""

from typing import NamedTuple

from snn_rhythm.compiler.backends.cpu.moves import note_places
from snn_rhythm.compiler.backends.cpu.products import Side, Weights, multiply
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
from snn_rhythm.compiler.backends.cpu.simd.blocks import accumulate, dot
from snn_rhythm.compiler.backends.cpu.simd.pointers import shifted
from snn_rhythm.compiler.backends.cpu.simd.vectors import Pointer, inlined

FORWARD, SOURCE_GRADIENT, WEIGHT_GRADIENT = range(3)


class FeatureMap(NamedTuple):
    """This is one side of a convolution, with room to list the part of it that one position needs."""

    rows: Rows
    span: Span
    positions: Number
    group_size: Number
    """A group has this many channels."""
    places: OwnIndices
    """These zeros are lent to `note_places`. The place before the first stays zero, for the padding."""
    channels: OwnIndices
    listed_places: OwnIndices
    listed_neurons: OwnIndices


class ConvolutionRecord(NamedTuple):
    task: Number
    out: FeatureMap
    into: FeatureMap
    groups: Number
    taps: Indices
    kernel_size: Number
    weight: Floats
    """This is [out channels, fan-in]."""
    bias: Floats
    sums: Sums
    """These add up the weights' gradient."""


@inlined
def _list_channels(layer: FeatureMap, on: Active, group: int) -> int:
    """List the channels of the group that have an active neuron, and return their number."""
    count, channel, end = 0, group * layer.group_size, (group + 1) * layer.group_size
    for k in range(on.count):
        if channel * layer.positions <= on.neurons[k] < end * layer.positions:
            channel = on.neurons[k] // layer.positions
            layer.channels[count] = channel
            count, channel = count + 1, channel + 1
    return count


@inlined
def _receivers(out: FeatureMap, channels: int, position: int) -> Side:
    count = 0
    for k in range(channels):
        place = out.places[out.channels[k] * out.positions + position]
        out.listed_places[count], out.listed_neurons[count] = place - 1, out.channels[k]
        count += place > 0
    return Side(out.rows, out.listed_places, out.listed_neurons, count)


@inlined
def _senders(into: FeatureMap, channels: int, group: int, taps: Pointer, kernel_size: int) -> Side:
    """List the senders under the `taps`, numbered as the columns of the weights are."""
    count = 0
    for k in range(channels):
        first, column = into.channels[k] * into.positions, (into.channels[k] - group * into.group_size) * kernel_size
        for tap in range(kernel_size):
            place = into.places[first + taps[tap] if taps[tap] >= 0 else -1]
            into.listed_places[count], into.listed_neurons[count] = place - 1, column + tap
            count += place > 0
    return Side(into.rows, into.listed_places, into.listed_neurons, count)


@inlined
def convolution(op: ConvolutionRecord, frame: Pointer) -> None:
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
                multiply(out, into, Weights(op.weight, fan_in, 1, op.bias), False)
            elif op.task == SOURCE_GRADIENT:
                multiply(into, out, Weights(op.weight, 1, fan_in, op.bias), True)
            else:
                for r in range(out.count):
                    grad, sums = out.rows[out.places[r]], shifted(op.sums, out.neurons[r] * fan_in)
                    for k in range(into.count):
                        accumulate(sums, into.neurons[k], dot(grad, into.rows[into.places[k]]))
    note_places(op.out.places, out_on, False)
    note_places(op.into.places, into_on, False)
