"""`snn_rhythm.engines.backend.Backend` for CUDA: a circuit runs node by node, each over the whole sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.engines.circuit import Cell, Circuit, Convolution, Input, Node, Noise, Product, Tap, size_of
from snn_rhythm.engines.cuda import source
from snn_rhythm.engines.cuda.functions import BlockProduct, CellKernels, Scan
from snn_rhythm.engines.cuda.packing import Packing
from snn_rhythm.engines.graph import Env, Value
from snn_rhythm.engines.lowering.program import IDENTITY
from snn_rhythm.engines.schedule import Window

HAS_DELAYS = False
NEEDS_EXACT_WINDOWS = True

_NARROW = 128
"""Beside a side this narrow, a product costs less than unpacking its other side would."""


def takes_routes(branches: int) -> bool:
    return False


def prefers_pytorch(node: Product | Convolution, senders: float, receivers: float, batch: int) -> bool:
    """cuDNN takes every convolution, and cuBLAS every wide product of which more than a sixteenth is needed."""
    return isinstance(node, Convolution) or (senders * receivers > 1 / 16 and min(node.weight.shape) > _NARROW)


class Kernel:
    def __init__(self, circuit: Circuit) -> None:
        self.circuit, self.device = circuit, circuit.results[0].device
        self._sources = {
            node: source.source_of(node)
            for node in circuit.nodes
            if isinstance(node, Cell) and node.program is not IDENTITY
        }

    def sources(self) -> list[str]:
        return list(self._sources.values())

    def run(
        self, tensors: Sequence[Tensor], window: Window, offset: int, steps: int, is_noisy: bool
    ) -> Sequence[Tensor]:
        circuit = self.circuit
        run = _Run(self, window, dict(zip(circuit.tensors, tensors, strict=True)), is_noisy)
        for node in circuit.nodes:
            run.add(node)
        for sequence, wire in circuit.sequences.items():
            run.results[sequence] = run.packing(wire).unpack(run.packed[wire]).view(steps, *sequence.shape)
        return [run.results[value] for value in circuit.results]

    def kernels_of(self, cell: Cell, visits: Packing, window: Window) -> CellKernels:
        flags = window.flags.get(cell.timing, np.zeros(1, dtype=np.uint8))  # type: ignore[arg-type]
        constants = np.array([0, *(node.label for node in cell.program.constants)], dtype=np.float32)
        return CellKernels(
            cell, source.kernels(self._sources[cell]), visits, visits.on_device(flags), visits.on_device(constants)[1:]
        )


class _Run:
    """The packed values of one call."""

    def __init__(self, kernel: Kernel, window: Window, tensors: Env, is_noisy: bool) -> None:
        self.kernel, self.window, self.tensors, self.is_noisy = kernel, window, tensors, is_noisy
        self.batch, self.blank = kernel.circuit.batch, torch.zeros((), dtype=torch.float32, device=kernel.device)
        self.packed: Env = {}
        self.results: Env = {}

    def packing(self, of: Node | Value) -> Packing:
        mask, prepared = self.kernel.circuit.masks[of], self.window.prepared
        if mask not in prepared:
            prepared[mask] = Packing(self.window, mask, self.kernel.device)
        return prepared[mask]  # type: ignore[return-value]

    def add(self, node: Node) -> None:
        own = self.packing(node)
        match node:
            case Input(wire):
                dense = self.tensors[wire].reshape(-1, self.batch, size_of(wire))
                self.packed[wire] = own.pack(dense.expand(own.steps, -1, -1))
            case Noise(wire, probability):
                self.packed[wire] = F.dropout(
                    (self.blank + 1).expand(own.pairs, self.batch), probability * self.is_noisy
                )
            case Product((wire,), senders, weight, bias):
                product = BlockProduct.apply(self.packed[senders], self.tensors[weight], own, self.packing(senders))
                self.packed[wire] = product if bias is None else product + self._per_pair(bias, own)
            case Cell() if node.program is IDENTITY:
                self.packed[node.outputs[0]] = self._picked(node.drives[0], own)
            case Cell():
                self._scan(node, own)

    def _per_pair(self, bias: Value | None, packing: Packing) -> Tensor:
        values = self.blank if bias is None else self.tensors[bias].index_select(0, packing.neuron)[:, None]
        return values.expand(packing.pairs, self.batch)

    def _picked(self, tap: Tap, packing: Packing) -> Tensor:
        return packing.pick(self.packed[tap.wire], self.packing(tap.wire), tap.index)

    def _scan(self, cell: Cell, visits: Packing) -> None:
        prepared: Any = self.window.prepared
        if cell not in prepared:
            prepared[cell] = self.kernel.kernels_of(cell, visits, self.window)
        biases = {each.drive: self._per_pair(each.bias, visits) for each in cell.feedback}
        drives = [biases[at] if at in biases else self._picked(tap, visits) for at, tap in enumerate(cell.drives)]
        parts = (
            self._stacked(drives, visits.pairs, self.batch),
            self._stacked([self.tensors[param].reshape(-1).expand(cell.size) for param in cell.params], cell.size),
            self._stacked([self.tensors[first].flatten(1).T for first in cell.state], cell.size, self.batch),
            self._stacked([self.tensors[each.weight] for each in cell.feedback], cell.size, cell.size),
        )
        keeps_tape = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
        outputs, state = Scan.apply(prepared[cell], keeps_tape, *parts)
        self.packed |= dict(zip(cell.outputs, outputs.unbind(0), strict=True))
        for at, last in enumerate(cell.finals):
            if last is not None:
                self.results[last] = state[at].T.contiguous().view(last.shape)

    def _stacked(self, tensors: list[Tensor], *shape: int) -> Tensor:
        """Without a copy for one tensor, and [0, *shape] for none."""
        if not tensors:
            return self.blank.new_empty(0, *shape)
        return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
