"""This is the `Backend` for the CPU. It gives a circuit's listings their tensors, and runs them."""

import array
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.compiler.backends import memory
from snn_rhythm.compiler.backends.cpu import records, source, threads
from snn_rhythm.compiler.backends.cpu.folding import FoldedCircuit, folded
from snn_rhythm.compiler.backends.cpu.listing import Listing, Taped
from snn_rhythm.compiler.backends.cpu.passes import BackwardPass, forward_listing
from snn_rhythm.compiler.backends.cpu.simd.vectors import BLOCK, REGISTER, WIDEST
from snn_rhythm.compiler.ir.circuit import Circuit, Convolution, Noise, Product, outputs_of, size_of
from snn_rhythm.compiler.ir.schedule import Window
from snn_rhythm.compiler.ir.values import Value

HAS_DELAYS = HAS_FILTERS = True
NEEDS_EXACT_WINDOWS = False

_CROSSING = 60
"""Taking a value out of a kernel and back in costs about as much as this many multiply-adds."""
_SPLITTING = 100_000
"""Making two kernels of one costs about this many, for each step of a typical sequence."""
_USES_WORTH_A_COPY = 16
"""Weights are copied into the layout that suits a product only if a call goes through them this often."""
_MATRIX = ("matrix", "row stride", "column stride")

_Time = tuple[Window, int, int]
"""A call covers so many steps, from an offset in a window: (window, offset, steps)."""
_Draws = dict[Noise, tuple[int, np.ndarray]]
"""In one call, each dropout has a seed, which PyTorch's generator draws, and its `Drawing.odds`."""


def _odds(probability: float) -> np.ndarray:
    return np.array([probability, 1 / (1 - probability) if probability < 1 else 0], dtype=np.float32)


_KEEPING_ALL = _odds(0)


def make_kernel(circuit: Circuit) -> "CpuKernel":
    return CpuKernel(folded(circuit))


def takes_routes(branches: int) -> bool:
    # A routed synapse costs about as much as two masked ones.
    return 2 < branches <= 256


def prefers_pytorch(node: Product | Convolution, senders: float, receivers: float, batch: int) -> bool:
    lanes, output = _lanes_for(batch), outputs_of(node)[0]
    terms = size_of(output) * size_of(node.weight)
    ours = senders * receivers * terms * _effort(node, lanes) * max(1, lanes / batch)
    # A kernel has at most a thread for each tile, whereas PyTorch also divides the neurons among its threads.
    theirs = terms * min(1, -(-batch // lanes) / torch.get_num_threads())
    return ours > theirs + _CROSSING * size_of(output) + _SPLITTING / batch


def _effort(node: Product | Convolution, lanes: int) -> float:
    """Estimate the time of a multiply-add in the kernel, relative to one in PyTorch."""
    full = 1 if REGISTER >= 16 else 1.2  # With half as many registers, some sums are kept in memory.
    if isinstance(node, Product):
        return full * max(1, 0.85 * REGISTER / lanes)
    if node.is_by_channel:  # The sum over lanes in the weights' gradient is shared among the positions.
        return full + 3 * REGISTER / (lanes * len(node.taps))
    return 0.6 + 2 * REGISTER / lanes  # Listing the taps costs the same however few the lanes are.


def _lanes_for(batch: int) -> int:
    """Wide tiles spread the cost of indexing over more samples, but each thread needs a tile of its own."""
    lanes = WIDEST
    while lanes > BLOCK and (lanes - min(lanes // 2, REGISTER)) * torch.get_num_threads() >= batch:
        lanes //= 2
    return lanes


class _Launcher:
    """Fills in a listing's frame, and runs it."""

    def __init__(self, listing: Listing, tiles: int) -> None:
        self.listing, self.tiles = listing, tiles
        self._everyone = np.arange(listing.widest, dtype=np.int32)
        self._frame = [0] * (records.HEAD + len(listing.places))
        self._frame[records.BATCH], self._frame[records.EVERYONE] = listing.circuit.batch, self._everyone.ctypes.data
        self.by_kind: dict[str, list[tuple[Any, int]]] = {}
        key: Any
        for key, place in listing.places.items():
            self.by_kind.setdefault(key[0], []).append((key[-1], place))
        for index, place in self.by_kind.get("array", []):
            self._frame[place] = listing.arrays[index].ctypes.data
        self._matrices = [
            (listing.circuit.tensors.index(key[0]), key[1], *(listing.places[name, key] for name in _MATRIX))
            for key, _ in self.by_kind.get("matrix", [])
        ]
        self._words, self._driver = listing.words.ctypes.data, source.driver()

    def strides_of(self, kind: str, key: Any) -> tuple[int, int] | None:
        """Return the places of a dense array's two strides."""
        places = self.listing.places
        return (
            (places["step stride", kind, key], places["sample stride", kind, key])
            if ("step stride", kind, key) in places
            else None
        )

    def contiguous(self, kind: str, key: Any, value: Value) -> int:
        """Fix the strides of an array that is always contiguous. Returns the place of its address."""
        step, sample = self.strides_of(kind, key)  # type: ignore[misc]
        self._frame[step], self._frame[sample] = math.prod(value.shape) * value.is_sequence, size_of(value)
        return self.listing.places[kind, key]

    def frame(self, time: _Time, noise: _Draws) -> list[int]:
        window, offset, steps = time
        if self not in window.prepared:
            frame = self._frame.copy()
            for name in ("starts", "neurons"):
                for mask, place in self.by_kind.get(name, []):
                    frame[place] = getattr(window.schedules[mask], name).ctypes.data
            for timing, place in self.by_kind.get("flags", []):
                frame[place] = window.flags[timing].ctypes.data
            pairs = sum(window.pairs(mask, 0, window.steps) for mask in self.listing.circuit.masks.values())
            window.prepared[self] = frame, self.tiles * self.listing.lanes * pairs / window.steps
        frame = window.prepared[self][0].copy()  # type: ignore[index]
        frame[records.OFFSET], frame[records.STEPS] = offset, steps
        for node, place in self.by_kind.get("seed", ()):
            seed, odds = noise[node]
            frame[place], frame[self.listing.places["odds", node]] = seed, odds.ctypes.data
        return frame

    def enter_matrices(self, frame: list[int], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Put the products' weights in the frame, and return them as the kernel reads them, to be kept alive."""
        matrices, is_long = [], frame[records.STEPS] * self.tiles >= _USES_WORTH_A_COPY
        for index, is_by_column, place, row, column in self._matrices:
            matrices.append(tensors[index].T.contiguous().T if is_by_column and is_long else tensors[index])
            frame[place], (frame[row], frame[column]) = matrices[-1].data_ptr(), matrices[-1].stride()
        return matrices

    def run(self, frame: list[int], window: Window) -> Tensor:
        """Run the listing, and return the workers' scratch, [workers, floats]."""
        workers = threads.workers_for(self.tiles, window.prepared[self][1] * frame[records.STEPS])  # type: ignore[index]
        scratch = memory.empty(workers, self.listing.floats)
        job = array.array(
            "q", [0, workers, self.tiles, self._words, scratch.data_ptr(), self.listing.floats // 2, len(frame), *frame]
        )
        threads.run(self._driver, job.buffer_info()[0], workers)
        return scratch


def _enter(frame: list[int], tensor: Tensor, place: int, strides: tuple[int, int] | None, is_sequence: bool) -> Tensor:
    """Put a tensor's address and strides in the frame. Returns it as the kernel reads it, which must be kept alive."""
    if strides is None:
        tensor = tensor.contiguous()
    else:
        if tensor.ndim != 2 + is_sequence:
            tensor = tensor.flatten(1 + is_sequence)
        steps = tensor.stride()
        if steps[-1] != 1 and tensor.shape[-1] > 1:
            tensor = tensor.contiguous()
            steps = tensor.stride()
        frame[strides[0]], frame[strides[1]] = steps[:2] if is_sequence else (0, steps[0])
    frame[place] = tensor.data_ptr()
    return tensor


class CpuKernel:
    """Runs a circuit by its forward listing, and makes a backward one for each set of gradients that is asked for."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit, self.lanes = circuit, _lanes_for(circuit.batch)
        self._unfolded: dict[Value, Value] = {}
        if isinstance(circuit, FoldedCircuit):
            self.lanes, self._unfolded = math.gcd(self.lanes, REGISTER, circuit.strips), circuit.unfolded
        self.tiles = -(-circuit.batch // self.lanes)
        self.forward_pass = _Launcher(forward_listing(circuit, self.lanes), self.tiles)
        self._backward_passes: dict[tuple[bool, ...], tuple[BackwardPass, _Launcher, list[Any], list[Any]]] = {}
        self._odds = {node: _odds(node.probability) for node in circuit.nodes if isinstance(node, Noise)}
        inputs = self._bindings(self.forward_pass, "tensor", circuit.tensors)
        self._weights = [binding[:2] for binding in inputs if binding[2] is None]
        self._dense = [binding for binding in inputs if binding[2] is not None]
        self._results = [
            (self.forward_pass.contiguous("result", value, self._outside(value)), self._outside(value))
            for value in circuit.results
        ]

    def _outside(self, value: Value) -> Value:
        """Return the value that has the shape of the caller's tensor."""
        return self._unfolded.get(value, value)

    def _own_window(self, window: Window) -> Window:
        """Return the schedules of one strip, over the same steps as `window`."""
        if self not in window.prepared:
            masks = [*{*self.circuit.masks.values()}]
            window.prepared[self] = Window(window.start, window.steps, masks, self.circuit.timings)
        return window.prepared[self]  # type: ignore[return-value]

    def sources(self) -> list[str]:
        listings = [self.forward_pass.listing, *(made.listing for made, *_ in self._backward_passes.values())]
        return [text for listing in listings for text in listing.sources]

    def run(
        self, tensors: Sequence[Tensor], window: Window, offset: int, steps: int, is_noisy: bool
    ) -> Sequence[Tensor]:
        if isinstance(circuit := self.circuit, FoldedCircuit):
            window = self._own_window(window)
            tensors = [
                tensor.flatten().expand(circuit.unfolded[value].shape) if value in circuit.params else tensor
                for tensor, value in zip(tensors, circuit.tensors, strict=True)
            ]
        noise: _Draws = {}
        for node, odds in self._odds.items():
            noise[node] = (int(torch.randint(2**62, (), device="cpu")), odds) if is_noisy else (0, _KEEPING_ALL)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _Circuit.apply(self, (window, offset, steps), noise, *tensors)
        return self.forward(tensors, (window, offset, steps), noise, keeps_tapes=False)[0]

    @staticmethod
    def _bindings(launcher: _Launcher, kind: str, values: Sequence[Value]) -> list[tuple[Any, ...]]:
        """List the index and the other arguments of `_enter` for each of `values` that the listing uses."""
        places = launcher.listing.places
        used = [(index, value) for index, value in enumerate(values) if (kind, value) in places]
        return [
            (index, places[kind, value], launcher.strides_of(kind, value), value.is_sequence) for index, value in used
        ]

    def forward(
        self, tensors: Sequence[Tensor], time: _Time, noise: _Draws, keeps_tapes: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the results, and the tapes in the order of the listing's."""
        launcher, tapes = self.forward_pass, []
        frame = launcher.frame(time, noise)
        alive = [_enter(frame, tensors[index], place, strides, flag) for index, place, strides, flag in self._dense]
        for index, place in self._weights:
            alive.append(tensors[index].contiguous())
            frame[place] = alive[-1].data_ptr()
        alive += launcher.enter_matrices(frame, tensors)
        results = [_new(frame, place, value, time[2]) for place, value in self._results]
        for key, taped in launcher.listing.tapes.items() if keeps_tapes else ():
            tapes.append(memory.empty(self.tiles * _rows(taped, *time), self.lanes))
            frame[launcher.listing.places["tape", key]] = tapes[-1].data_ptr()
        launcher.run(frame, time[0])
        del alive
        return results, tapes

    def backward(
        self,
        tensors: Sequence[Tensor],
        tapes: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        time: _Time,
        noise: _Draws,
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        values = self.circuit.tensors
        if needs not in self._backward_passes:
            made = BackwardPass(
                self.circuit, self.lanes, {value for value, need in zip(values, needs, strict=True) if need}
            )
            launcher = _Launcher(made.listing, self.tiles)
            for key in made.gradients:
                launcher.contiguous("gradient", key, self._outside(key[0]))
            inputs = self._bindings(launcher, "tensor", values)
            seeds = self._bindings(launcher, "grad", self.circuit.results)
            self._backward_passes[needs] = made, launcher, inputs, seeds
        backward, launcher, inputs, seeds = self._backward_passes[needs]
        frame, places = launcher.frame(time, noise), launcher.listing.places
        alive = [_enter(frame, tensors[index], *rest) for index, *rest in inputs]
        alive += launcher.enter_matrices(frame, tensors)
        alive += [_enter(frame, grads[index], *rest) for index, *rest in seeds if grads[index] is not None]  # type: ignore[arg-type]
        for key, tape in zip(self.forward_pass.listing.tapes, tapes, strict=True):
            if ("tape", key) in places:
                frame[places["tape", key]] = tape.data_ptr()
        parts = [
            (key[0], _new(frame, places["gradient", key], self._outside(key[0]), time[2])) for key in backward.gradients
        ]
        scratch = launcher.run(frame, time[0])
        for value, start, (rows, columns, terms), row, is_transposed in launcher.listing.totals:
            total = scratch.as_strided((len(scratch), rows, columns * terms), (scratch.shape[1], row, 1), start).sum(0)
            total = total.view(-1, terms).sum(1) if terms > 1 else total
            parts.append((value, total.T.contiguous() if is_transposed else total.view(value.shape)))
        found: dict[Value, Tensor] = {}
        for value, part in parts:
            found[value] = found[value] + part if value in found else part
        return [found.get(value) if need else None for value, need in zip(values, needs, strict=True)]


def _new(frame: list[int], place: int, value: Value, steps: int) -> Tensor:
    tensor = memory.empty(steps, *value.shape) if value.is_sequence else memory.empty(*value.shape)
    frame[place] = tensor.data_ptr()
    return tensor


def _rows(taped: Taped, window: Window, offset: int, steps: int) -> int:
    if taped.is_once:
        return taped.mask.size
    return taped.width * (window.pairs(taped.mask, offset, steps - taped.is_late) + taped.is_late * taped.mask.size)


class _Circuit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: CpuKernel, time: _Time, noise: _Draws, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, tapes = kernel.forward(tensors, time, noise, keeps_tapes=True)
        ctx.save_for_backward(*tensors, *tapes)
        ctx.set_materialize_grads(False)
        ctx.kernel, ctx.call, ctx.shapes = kernel, (time, noise), [tensor.shape for tensor in tensors]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.shapes)
        if all(grad is None for grad in grads):
            return (None,) * (3 + count)
        # The kernels check no bounds, and `.data` can be replaced without autograd noticing.
        if any(
            tensor.shape != shape or not tensor.is_cpu or tensor.element_size() not in (1, 4)
            for tensor, shape in zip(saved, ctx.shapes, strict=False)
        ):
            raise RuntimeError("a tensor changed its shape, type or device between the forward and the backward pass")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = ctx.kernel.backward(saved[:count], saved[count:], grads, *ctx.call, ctx.needs_input_grad[3:])
        return None, None, None, *found
