"""A mask's schedule on the device, and the moves between dense data and packed data, [pairs, B]."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snn_rhythm.engines.cuda import launching
from snn_rhythm.engines.cuda.products import Pointer
from snn_rhythm.engines.masks import Everyone, Index, Mask
from snn_rhythm.engines.schedule import Schedule, Window

_TILE = 32


class Packing:
    """Its tables are made on the host and copied without waiting, once per window."""

    def __init__(self, window: Window, mask: Mask, device: torch.device) -> None:
        self.steps, self.size, self.device = window.steps, mask.size, device
        is_dense = isinstance(mask, Everyone)
        schedule = Schedule.of(np.ones((self.steps, self.size), dtype=bool)) if is_dense else window.schedules[mask]
        counts = np.diff(schedule.starts)
        self.pairs, self.widest = len(schedule.neurons), int(counts.max())
        self._step, self._neuron = np.repeat(np.arange(self.steps), counts), schedule.neurons
        self.starts, self.neuron, self.step = map(self.on_device, (schedule.starts, self._neuron, self._step))
        self._rows: dict[tuple[Packing, Index | None], Tensor] = {}

    @torch.inference_mode(False)
    def on_device(self, table: np.ndarray) -> Tensor:
        return torch.from_numpy(table).to(self.device, non_blocking=True)

    @functools.cached_property
    def visits(self) -> Tensor:
        """int32 [most visits, size]: the pair of each neuron's k-th visit, or -1."""
        order = np.argsort(self._neuron, kind="stable")
        neurons = self._neuron[order]
        turns = np.arange(self.pairs) - np.searchsorted(neurons, neurons)
        table = np.full((turns.max(initial=-1) + 1, self.size), -1, dtype=np.int32)
        table[turns, neurons] = order
        return self.on_device(table)

    def pack(self, dense: Tensor) -> Tensor:
        """From [T, B, size], or from [1, B, size] for the same at every step."""
        return _Move.apply(dense, self, True)

    def unpack(self, values: Tensor) -> Tensor:
        """To [T, B, size], with zeros for the pairs that it does not have."""
        return _Move.apply(values, self, False)

    def pick(self, values: Tensor, source: "Packing", index: Index | None) -> Tensor:
        """Its own rows, from `values` that are packed as `source` is."""
        if source is self and index is None:
            return values
        if (source, index) not in self._rows:
            rows = np.full((self.steps, source.size + 1), source.pairs)  # The last column serves the -1s.
            rows[source._step, source._neuron] = np.arange(source.pairs)
            self._rows[source, index] = self.on_device(
                rows[self._step, self._neuron if index is None else index.sources[self._neuron]]
            )
        return torch.cat([values, values.new_zeros(1, values.shape[1])]).index_select(0, self._rows[source, index])


class _Move(torch.autograd.Function):
    """Packs or unpacks. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, packing: Packing, packs: bool) -> Tensor:
        ctx.packing, ctx.packs, batch = packing, packs, given.shape[1]
        if packs:
            dense, values = given.contiguous(), given.new_empty(packing.pairs, batch)
        else:
            blank = given.new_empty if packing.pairs == packing.steps * packing.size else given.new_zeros
            dense, values = blank(packing.steps, batch, packing.size), given.contiguous()
        grid = triton.cdiv(packing.pairs, _TILE), triton.cdiv(batch, _TILE)
        sizes = packing.pairs, packing.size, batch * packing.size * (len(dense) > 1), batch
        launching.launch(move, grid, dense, values, packing.step, packing.neuron, *sizes, PACKS=packs, TILE=_TILE)
        return values if packs else dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, ctx.packing, not ctx.packs), None, None  # Autograd sums the steps of a still input.


@triton.jit
def move(
    dense: Pointer,
    values: Pointer,
    step: Pointer,
    neuron: Pointer,
    pairs: int,
    size: int,
    per_step: int,
    batch: int,
    PACKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (tiles of pairs, tiles of samples). Each tile is transposed, so that both sides go by rows."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    samples = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    live, real = rows < pairs, samples < batch
    place = tl.load(step + rows, live, other=0).to(tl.int64) * per_step + tl.load(neuron + rows, live, other=0)
    in_dense, in_values = (
        dense + samples[:, None] * size + place[None, :],
        values + rows[:, None] * batch + samples[None, :],
    )
    if PACKS:
        tl.store(in_values, tl.trans(tl.load(in_dense, real[:, None] & live[None, :])), live[:, None] & real[None, :])
    else:
        tl.store(in_dense, tl.trans(tl.load(in_values, live[:, None] & real[None, :])), real[:, None] & live[None, :])
