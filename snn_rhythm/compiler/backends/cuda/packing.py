"""Moves data between its dense form, [T, B, size], and its packed form, [pairs, B], which has no off neurons."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snn_rhythm.compiler.backends.cuda import launching
from snn_rhythm.compiler.backends.cuda.products import Pointer
from snn_rhythm.compiler.ir.masks import Everyone, Index, Mask
from snn_rhythm.compiler.ir.schedule import Schedule, Window

_TILE = 32


class Packing:
    """Holds a schedule on the device. Its tables are made on the host, once per window, and copied without waiting."""

    def __init__(self, schedule: Schedule, size: int, device: torch.device) -> None:
        self.steps, self.size, self.device = len(schedule.starts) - 1, size, device
        counts = np.diff(schedule.starts)
        self.pairs, self.widest = len(schedule.neurons), int(counts.max())
        self._step, self._neuron = np.repeat(np.arange(self.steps), counts), schedule.neurons
        self.starts, self.neuron = self.on_device(schedule.starts), self.on_device(self._neuron)
        self._rows: dict[tuple[Packing, Index | None], Tensor] = {}

    @classmethod
    def of(cls, window: Window, mask: Mask, device: torch.device) -> "Packing":
        is_dense = isinstance(mask, Everyone)
        return cls(_everyone(window.steps, mask.size) if is_dense else window.schedules[mask], mask.size, device)

    @functools.cached_property
    def everyone_once(self) -> "Packing":
        """This packs one step at which all neurons are on, as a state is."""
        return Packing(_everyone(1, self.size), self.size, self.device)

    @torch.inference_mode(False)
    def on_device(self, table: np.ndarray) -> Tensor:
        return torch.from_numpy(table).to(self.device, non_blocking=True)

    @functools.cached_property
    def visits(self) -> Tensor:
        """This table, int32 [most visits, size], holds the pair of each neuron's k-th visit, or -1."""
        order = np.argsort(self._neuron, kind="stable")
        neurons = self._neuron[order]
        turns = np.arange(self.pairs) - np.searchsorted(neurons, neurons)
        table = np.full((turns.max(initial=-1) + 1, self.size), -1, dtype=np.int32)
        table[turns, neurons] = order
        return self.on_device(table)

    @functools.cached_property
    def places(self) -> Tensor:
        """This table, int32 [steps, size], holds the pair of each step and neuron, or -1."""
        return self.on_device(self._places(self.size, -1))

    def _places(self, columns: int, absent: int) -> np.ndarray:
        table = np.full((self.steps, columns), absent, dtype=np.int32)
        table[self._step, self._neuron] = np.arange(self.pairs)
        return table

    def pack(self, dense: Tensor) -> Tensor:
        """Pack [T, B, size], or [1, B, size] if it is the same at every step."""
        return _Move.apply(dense, self, True)

    def unpack(self, values: Tensor) -> Tensor:
        """Unpack to [T, B, size], with zeros for the pairs that the schedule does not have."""
        return _Move.apply(values, self, False)

    def pick(self, values: Tensor, source: "Packing", index: Index | None) -> Tensor:
        """Take this packing's rows from `values`, which are packed as `source` is."""
        if source is self and index is None:
            return values
        if (source, index) not in self._rows:
            rows = source._places(source.size + 1, source.pairs)  # The last column serves the -1s.
            self._rows[source, index] = self.on_device(
                rows[self._step, self._neuron if index is None else index.sources[self._neuron]]
            )
        return torch.cat([values, values.new_zeros(1, values.shape[1])]).index_select(0, self._rows[source, index])


def _everyone(steps: int, size: int) -> Schedule:
    return Schedule.of(np.ones((steps, size), dtype=bool))


class _Move(torch.autograd.Function):
    """Packs or unpacks. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, packing: Packing, packs: bool) -> Tensor:
        ctx.packing, ctx.packs, batch = packing, packs, given.shape[1]
        if packs:
            dense, values = given.contiguous(), given.new_empty(packing.pairs, batch)
        else:
            dense, values = given.new_empty(packing.steps, batch, packing.size), given.contiguous()
        grid = packing.steps * launching.blocks(packing.size, _TILE), launching.blocks(batch, _TILE)
        sizes = batch * packing.size * (len(dense) > 1), packing.size, batch
        launching.launch(move, grid, dense, values, packing.places, *sizes, PACKS=packs, TILE=_TILE)
        return values if packs else dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, ctx.packing, not ctx.packs), None, None  # Autograd sums the steps of a still input.


@triton.jit
def move(
    dense: Pointer,
    values: Pointer,
    places: Pointer,
    per_step: int,
    size: int,
    batch: int,
    PACKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (steps × tiles of neurons, tiles of samples). Triton transposes each tile on the chip."""
    tiles = tl.cdiv(size, TILE)
    t = (tl.program_id(0) // tiles).to(tl.int64)
    n, samples = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    pair = tl.load(places + t * size + n, n < size, other=-1).to(tl.int64)
    in_dense = dense + t * per_step + samples.to(tl.int64)[None, :] * size + n[:, None]
    in_values, real = values + pair[:, None] * batch + samples[None, :], (samples < batch)[None, :]
    present = (pair >= 0)[:, None] & real
    if PACKS:
        tl.store(in_values, tl.load(in_dense, (n < size)[:, None] & real), present)
    else:
        tl.store(in_dense, tl.load(in_values, present, other=0.0), (n < size)[:, None] & real)
