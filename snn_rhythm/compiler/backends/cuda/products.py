"""These products use only the block of a weight matrix that joins the senders and receivers that are on.

Everything is float32, with IEEE products: TF32 would move spikes across their thresholds.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor


@triton.jit
def block_product(
    weight: Pointer,
    fan_in: int,
    receivers: tl.tensor,
    live: tl.tensor,
    values: Pointer,
    senders: Pointer,
    first: int,
    end: int,
    samples: tl.tensor,
    batch: int,
    BY_NEURON: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Return what `receivers` hear from the pairs `first` to `end`, [ROWS, LANES].

    `values` has a row per neuron if `BY_NEURON`, and otherwise a row per pair.
    """
    total = tl.zeros([ROWS, LANES], tl.float32)
    for start in range(first, end, ROWS):
        pairs = start + tl.arange(0, ROWS)
        sending = pairs < end
        j = tl.load(senders + pairs, sending, other=0).to(tl.int64)
        rows = j if BY_NEURON else pairs.to(tl.int64)
        block = tl.load(weight + receivers[:, None] * fan_in + j[None, :], live[:, None] & sending[None, :], other=0.0)
        present = sending[:, None] & (samples < batch)[None, :]
        x = tl.load(values + rows[:, None] * batch + samples[None, :], present, other=0.0)
        if LANES >= 16:
            total += tl.dot(block, x, input_precision="ieee")
        else:  # Narrower than tl.dot allows.
            total += tl.sum(block[:, :, None] * x[None, :, :], 1)
    return total


@triton.jit
def product(
    out: Pointer,
    receiver_starts: Pointer,
    receivers: Pointer,
    values: Pointer,
    sender_starts: Pointer,
    senders: Pointer,
    weight: Pointer,
    bias: Pointer,
    fan_in: int,
    batch: int,
    HAS_BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid is (steps, blocks of receivers, blocks of samples)."""
    t = tl.program_id(0)
    first_pair, end_pair = tl.load(receiver_starts + t) + tl.program_id(1) * ROWS, tl.load(receiver_starts + t + 1)
    if first_pair < end_pair:
        pairs, samples = first_pair + tl.arange(0, ROWS), tl.program_id(2) * LANES + tl.arange(0, LANES)
        live = pairs < end_pair
        i = tl.load(receivers + pairs, live, other=0).to(tl.int64)
        first, end = tl.load(sender_starts + t), tl.load(sender_starts + t + 1)
        total = tl.load(bias + i, live, other=0.0)[:, None] if HAS_BIAS else 0.0
        total += block_product(weight, fan_in, i, live, values, senders, first, end, samples, batch, False, ROWS, LANES)
        present = live[:, None] & (samples < batch)[None, :]
        tl.store(out + pairs.to(tl.int64)[:, None] * batch + samples[None, :], total, present)


@triton.jit
def weight_gradient(
    total: Pointer,
    grad: Pointer,
    receiver_starts: Pointer,
    receivers: Pointer,
    values: Pointer,
    sender_starts: Pointer,
    senders: Pointer,
    fan_in: int,
    batch: int,
    DELAY: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid is (steps, blocks of receivers, blocks of senders). Receivers hear `DELAY` steps late."""
    t = tl.program_id(0)
    first_row = tl.load(receiver_starts + t + DELAY) + tl.program_id(1) * ROWS
    first_column = tl.load(sender_starts + t) + tl.program_id(2) * ROWS
    end_row, end_column = tl.load(receiver_starts + t + DELAY + 1), tl.load(sender_starts + t + 1)
    if (first_row < end_row) & (first_column < end_column):
        rows, columns = (first_row + tl.arange(0, ROWS)).to(tl.int64), (first_column + tl.arange(0, ROWS)).to(tl.int64)
        receiving, sending = rows < end_row, columns < end_column
        block = tl.zeros([ROWS, ROWS], tl.float32)
        for start in range(0, batch, LANES):
            samples = start + tl.arange(0, LANES)
            real = samples < batch
            g = tl.load(grad + rows[:, None] * batch + samples[None, :], receiving[:, None] & real[None, :], other=0.0)
            x = tl.load(
                values + columns[None, :] * batch + samples[:, None], sending[None, :] & real[:, None], other=0.0
            )
            block += tl.dot(g, x, input_precision="ieee")
        i = tl.load(receivers + rows, receiving, other=0).to(tl.int64)
        j = tl.load(senders + columns, sending, other=0)
        tl.atomic_add(
            total + i[:, None] * fan_in + j[None, :], block, receiving[:, None] & sending[None, :], sem="relaxed"
        )
