"""Wraps the Triton kernels as differentiable functions of packed data. None of them waits for the device."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm.compiler.backends.cuda import launching, products
from snn_rhythm.compiler.backends.cuda.launching import blocks
from snn_rhythm.compiler.backends.cuda.packing import Packing
from snn_rhythm.compiler.ir.circuit import Cell

_ROWS, LANES = 32, 64
_SCAN_ROWS, _SCAN_LANES = 4, 32
"""A scan gives each thread one value, so that even a dendritic neuron fits in registers."""
_AHEAD = 8
"""The loads of this many visits are under way at once, since a visit's arithmetic takes far less time than a load."""
_MULTIPROCESSORS = 128
"""A large card has about this many. A recurrent layer is parallel over samples only, and spreads them over all."""
_WIDEST_RECURRENT = 4


def _product(values: Tensor, weight: Tensor, bias: Tensor | None, receivers: Packing, senders: Packing) -> Tensor:
    batch = values.shape[1]
    out, grid = (
        values.new_empty(receivers.pairs, batch),
        (receivers.steps, blocks(receivers.widest, _ROWS), blocks(batch, LANES)),
    )
    arrays = (
        out,
        receivers.starts,
        receivers.neuron,
        values.contiguous(),
        senders.starts,
        senders.neuron,
        weight.contiguous(),
        out if bias is None else bias.contiguous(),
    )
    constants = {"HAS_BIAS": bias is not None, "ROWS": _ROWS, "LANES": LANES, "num_warps": 8}
    launching.launch(products.product, grid, *arrays, senders.size, batch, **constants)
    return out


class _Senders(NamedTuple):
    """These packed `values` are heard `delay` steps after each of their `steps`."""

    packing: Packing
    values: Tensor
    steps: int
    delay: int = 0


def _add_weight_gradient(total: Tensor, grad: Tensor, receivers: Packing, senders: _Senders) -> Tensor:
    """Add to `total`, which is [receivers, senders], and return it."""
    packing, values, steps, delay = senders
    if torch.are_deterministic_algorithms_enabled():  # The kernel adds with atomics, in no fixed order.
        # This is the only use of cuBLAS, and no graph is recorded in this mode. See `replay`.
        with torch.autocast(grad.device.type, enabled=False):
            heard = packing.unpack(values)[:steps].flatten(0, 1)
            return total.add_(receivers.unpack(grad)[delay : delay + steps].flatten(0, 1).T @ heard)
    grid = steps, blocks(receivers.widest, _ROWS), blocks(packing.widest, _ROWS)
    sides = grad.contiguous(), receivers.starts, receivers.neuron, values.contiguous(), packing.starts, packing.neuron
    shape = {"DELAY": delay, "ROWS": _ROWS, "LANES": _ROWS}
    launching.launch(products.weight_gradient, grid, total, *sides, packing.size, grad.shape[1], **shape)
    return total


class BlockProduct(torch.autograd.Function):
    """Applies a linear map to packed data, from [sender pairs, B] to [receiver pairs, B]."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, receivers: Packing, senders: Packing
    ) -> Tensor:
        ctx.save_for_backward(values, weight)
        ctx.sides = receivers, senders
        return _product(values, weight, bias, receivers, senders)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), (receivers, senders) = ctx.saved_tensors, ctx.sides
        grad_values = _product(grad, weight.T, None, senders, receivers) if ctx.needs_input_grad[0] else None
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            heard = _Senders(senders, values, senders.steps)
            grad_weight = _add_weight_gradient(grad.new_zeros(weight.shape), grad, receivers, heard)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.new_zeros(receivers.size).index_add_(0, receivers.neuron, grad.sum(1))
        return grad_values, grad_weight, grad_bias, None, None


@dataclass(frozen=True)
class CellKernels:
    """Holds the two kernels of a cell, with the tables that they need for one window."""

    cell: Cell
    module: ModuleType
    visits: Packing
    flags: Tensor
    constants: Tensor

    def lanes(self, batch: int) -> int:
        spread = min(1 << (blocks(batch, _MULTIPROCESSORS) - 1).bit_length(), _WIDEST_RECURRENT)
        return spread if self.cell.feedback else _SCAN_LANES

    def run(
        self, direction: str, keeps_tape: bool, params: Tensor, weights: Tensor, state: Tensor, *arrays: Tensor
    ) -> None:
        visits, batch = self.visits, state.shape[2]
        if self.cell.feedback:
            order, rounds, groups = visits.everyone_once.neuron, visits.steps, 1
            shape = {"ROWS": _ROWS, "AHEAD": 1}
        else:
            order, rounds, groups = visits.visits, len(visits.visits), blocks(visits.size, _SCAN_ROWS)
            shape = {"ROWS": _SCAN_ROWS, "AHEAD": _AHEAD}
        arrays = visits.starts, visits.neuron, self.flags, order, self.constants, params, weights, state, *arrays
        sizes, lanes = (rounds, visits.size, visits.pairs, batch), self.lanes(batch)
        kernel, grid = getattr(self.module, direction), (groups, blocks(batch, lanes))
        launching.launch(kernel, grid, *arrays, *sizes, **shape, LANES=lanes, TAPE=keeps_tape)


class Scan(torch.autograd.Function):
    """Takes a cell through all its visits.

    `drives` are [drives, pairs, B], `params` [parameters, size], `state` [variables, size, B] and `weights`
    [feedbacks, size, size]. It returns the outputs, [outputs, pairs, B], and the last state.
    """

    @staticmethod
    def forward(
        ctx: Any, kernels: CellKernels, keeps_tape: bool, drives: Tensor, params: Tensor, state: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        program, pairs, batch = kernels.cell.program, kernels.visits.pairs, state.shape[2]
        tape = state.new_empty(len(program.taped) * keeps_tape, pairs, batch)
        outputs, last = state.new_empty(len(program.outputs), pairs, batch), _own_copy(state)
        drives = _own_copy(drives) if kernels.cell.feedback else drives.contiguous()  # Feedback is added in place.
        kernels.run("forward", keeps_tape, params.contiguous(), weights.contiguous(), last, drives, tape, outputs)
        ctx.save_for_backward(tape, params, weights, *((state, outputs) if kernels.cell.feedback else ()))
        ctx.set_materialize_grads(False)
        ctx.kernels = kernels
        return outputs, last

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad_outputs: Tensor | None, grad_last: Tensor | None) -> tuple[Tensor | None, ...]:
        (tape, params, weights, *spikes), kernels = ctx.saved_tensors, ctx.kernels
        program, visits, batch = kernels.cell.program, kernels.visits, tape.shape[2]
        state = (
            tape.new_zeros(len(program.new_state), visits.size, batch) if grad_last is None else _own_copy(grad_last)
        )
        if grad_outputs is None:
            grad_outputs = tape.new_zeros(len(program.outputs), visits.pairs, batch)
        drives = tape.new_empty(len(program.grad_drives), visits.pairs, batch)
        sums = tape.new_zeros(blocks(batch, kernels.lanes(batch)), len(params) * bool(program.learned), visits.size)
        arrays = state, drives, tape, grad_outputs.contiguous(), sums
        kernels.run("backward", True, params.contiguous(), weights.mT.contiguous(), *arrays)
        grad_weights = _feedback_gradients(kernels, drives, *spikes) if ctx.needs_input_grad[5] else None
        return None, None, drives, sums.sum(0) if program.learned else None, state, grad_weights


def _feedback_gradients(kernels: CellKernels, grad_drives: Tensor, first_state: Tensor, outputs: Tensor) -> Tensor:
    """The first step heard the spikes of the starting state, and each later one those of the step before."""
    visits, feedback = kernels.visits, kernels.cell.feedback
    totals = grad_drives.new_zeros(len(feedback), visits.size, visits.size)
    for total, (drive, variable, output, *_) in zip(totals, feedback, strict=True):
        _add_weight_gradient(
            total, grad_drives[drive], visits, _Senders(visits.everyone_once, first_state[variable], 1)
        )
        _add_weight_gradient(total, grad_drives[drive], visits, _Senders(visits, outputs[output], visits.steps - 1, 1))
    return totals


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
