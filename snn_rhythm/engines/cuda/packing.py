"""A mask's schedule on the device, and the moves between dense data and packed data, [pairs, B]."""

import functools

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.engines.masks import Everyone, Index, Mask
from snn_rhythm.engines.schedule import Schedule, Window


class Packing:
    """Its tables are made on the host and copied without waiting, once per window."""

    def __init__(self, window: Window, mask: Mask, device: torch.device) -> None:
        self.steps, self.size, self.device = window.steps, mask.size, device
        is_dense = isinstance(mask, Everyone)
        schedule = Schedule.of(np.ones((self.steps, self.size), dtype=bool)) if is_dense else window.schedules[mask]
        counts = np.diff(schedule.starts)
        self.is_dense, self.pairs, self.widest = is_dense, len(schedule.neurons), int(counts.max())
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
        """From [T, B, size]."""
        return dense.mT.reshape(self.pairs, -1) if self.is_dense else dense.mT[self.step, self.neuron]

    def unpack(self, values: Tensor) -> Tensor:
        """To [T, B, size], with zeros for the pairs that it does not have."""
        if not self.is_dense:
            values = values.new_zeros(self.steps * self.size, values.shape[1]).index_copy(
                0, self.step * self.size + self.neuron, values
            )
        return values.view(self.steps, self.size, -1).mT.contiguous()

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
