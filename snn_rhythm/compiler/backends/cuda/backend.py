"""This is the `Backend` for CUDA. It runs a circuit node by node, each over the whole sequence."""

import math
from collections.abc import Sequence
from typing import assert_never, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.backends.cuda import source
from snn_rhythm.compiler.backends.cuda.functions import LANES, BlockProduct, CellKernels, Scan
from snn_rhythm.compiler.backends.cuda.launching import blocks
from snn_rhythm.compiler.backends.cuda.packing import Packing
from snn_rhythm.compiler.backends.cuda.replay import Replays
from snn_rhythm.compiler.ir.circuit import (
    Cell,
    Circuit,
    Convolution,
    Delay,
    Filter,
    Input,
    Node,
    Noise,
    Product,
    Select,
    Tap,
    outputs_of,
    size_of,
)
from snn_rhythm.compiler.ir.program import IDENTITY
from snn_rhythm.compiler.ir.schedule import Window
from snn_rhythm.compiler.ir.values import Env, Value

HAS_DELAYS = HAS_FILTERS = False
NEEDS_EXACT_WINDOWS = True

_CUBLAS_COST, _MOVE_COST = 0.15, 10
"""A weight in cuBLAS, and packing or unpacking a neuron, cost this many weights in the block product on an H100."""
_SPLITTING = 2.5e6
"""Making two circuits of one costs the host as much as this many, for each step of a typical sequence."""


def takes_routes(branches: int) -> bool:
    return False


def prefers_pytorch(node: Product | Convolution, senders: float, receivers: float, batch: int) -> bool:
    """cuDNN takes every convolution, and cuBLAS every wide product of which much is needed."""
    if isinstance(node, Convolution):
        return True
    outputs, inputs = node.weight.shape
    ours = senders * receivers * outputs * inputs * blocks(batch, LANES) * LANES
    return ours > batch * (_CUBLAS_COST * outputs * inputs + _MOVE_COST * (outputs + inputs)) + _SPLITTING


def make_kernel(circuit: Circuit) -> "CudaKernel":
    return CudaKernel(circuit)


class CudaKernel:
    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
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
        if self not in window.prepared:
            prepared = _Prepared(self.circuit, self._sources, window)
            # Side by side: a recording holds `prepared`, and must not keep its own weak key alive.
            window.prepared[self] = prepared, Replays(prepared.size)
        prepared, replays = cast(tuple[_Prepared, Replays], window.prepared[self])
        return replays.run(prepared.compute, [*tensors, *prepared.noise(is_noisy)])


class _Prepared:
    """Holds a circuit's tables for one window."""

    def __init__(self, circuit: Circuit, sources: dict[Cell, str], window: Window) -> None:
        self.circuit, self.device = circuit, circuit.results[0].device
        by_mask = {mask: Packing.of(window, mask, self.device) for mask in {*circuit.masks.values()}}
        self.packings = {part: by_mask[mask] for part, mask in circuit.masks.items()}
        self.cells = {cell: _kernels_of(cell, code, self.packings[cell], window) for cell, code in sources.items()}
        self.noises = [node for node in circuit.nodes if isinstance(node, Noise)]
        with torch.inference_mode(False):
            self.zero, self._one = torch.arange(2, dtype=torch.float32, device=self.device)
        edges = sum(
            math.prod(value.shape) * window.steps**value.is_sequence for value in (*circuit.tensors, *circuit.results)
        )
        inside = sum(self.packings[wire].pairs for node in circuit.nodes for wire in outputs_of(node)) * circuit.batch
        self.size = 4 * (edges + inside)

    def noise(self, is_noisy: bool) -> list[Tensor]:
        """Draw dropout's packed factors. This is done beforehand, so that `compute` can be repeated."""
        shapes = [(self.packings[node].pairs, self.circuit.batch) for node in self.noises]
        return [
            F.dropout(self._one.expand(shape), node.probability * is_noisy)
            for node, shape in zip(self.noises, shapes, strict=True)
        ]

    def compute(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Compute the circuit's results from its tensors and then the `noise`."""
        circuit, names = self.circuit, (*self.circuit.tensors, *(node.output for node in self.noises))
        run = _Run(self, dict(zip(names, tensors, strict=True)))
        for node in circuit.nodes:
            run.add(node)
        for sequence, wire in circuit.sequences.items():
            run.results[sequence] = self.packings[wire].unpack(run.packed[wire]).view(-1, *sequence.shape)
        return [run.results[value] for value in circuit.results]


def _kernels_of(cell: Cell, code: str, visits: Packing, window: Window) -> CellKernels:
    flags = window.flags.get(cell.timing, np.zeros(1, dtype=np.uint8))  # type: ignore[arg-type]
    constants = np.array([*(expr.label for expr in cell.program.constants), 0], dtype=np.float32)  # Never empty.
    return CellKernels(cell, source.kernels(code), visits, visits.on_device(flags), visits.on_device(constants))


class _Run:
    """Holds the packed values of one call."""

    def __init__(self, prepared: _Prepared, tensors: Env) -> None:
        self.cells, self.packings, self.tensors = prepared.cells, prepared.packings, tensors
        self.batch, self.zero = prepared.circuit.batch, prepared.zero
        self.packed: Env = {}
        self.results: Env = {}

    def add(self, node: Node) -> None:
        own = self.packings[node]
        match node:
            case Input(wire):
                self.packed[wire] = own.pack(self.tensors[wire].reshape(-1, self.batch, size_of(wire)))
            case Noise(wire):
                self.packed[wire] = self.tensors[wire]
            case Product(outputs, senders, weight, bias):
                (wire,) = outputs
                given = self.packed[senders], self.tensors[weight], None if bias is None else self.tensors[bias]
                self.packed[wire] = BlockProduct.apply(*given, own, self.packings[senders])
            case Cell() if node.program is IDENTITY:
                self.packed[node.outputs[0]] = self._picked(node.drives[0], own)
            case Cell():
                self._scan(node, own)
            case Select() | Delay() | Filter() | Convolution():
                raise TypeError(f"the CUDA back end has no kernel for a {type(node).__name__}")
            case _:
                assert_never(node)

    def _per_pair(self, bias: Value | None, packing: Packing) -> Tensor:
        values = self.zero if bias is None else self.tensors[bias].index_select(0, packing.neuron)[:, None]
        return values.expand(packing.pairs, self.batch)

    def _picked(self, tap: Tap, packing: Packing) -> Tensor:
        return packing.pick(self.packed[tap.wire], self.packings[tap.wire], tap.index)

    def _scan(self, cell: Cell, visits: Packing) -> None:
        biases = {each.drive: self._per_pair(each.bias, visits) for each in cell.feedback}
        drives = [biases[at] if at in biases else self._picked(tap, visits) for at, tap in enumerate(cell.drives)]
        params = (*cell.params, *cell.program.settings)
        parts = (
            self._stacked(drives, visits.pairs, self.batch),
            self._stacked([self.tensors[param].reshape(-1).expand(cell.size) for param in params], cell.size),
            self._stacked([self.tensors[first].flatten(1).T for first in cell.state], cell.size, self.batch),
            self._stacked([self.tensors[each.weight] for each in cell.feedback], cell.size, cell.size),
        )
        keeps_tape = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
        outputs, state = Scan.apply(self.cells[cell], keeps_tape, *parts)
        # The gradient of `unbind` is a copy.
        self.packed |= dict(zip(cell.outputs, [outputs.squeeze(0)] if len(outputs) == 1 else outputs, strict=True))
        for at, last in enumerate(cell.finals):
            if last is not None:
                self.results[last] = state[at].T.contiguous().view(last.shape)

    def _stacked(self, tensors: list[Tensor], *shape: int) -> Tensor:
        """Stack `tensors`. One alone is not copied, and none give [0, *shape]."""
        if not tensors:
            return self.zero.new_empty(0, *shape)
        return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
