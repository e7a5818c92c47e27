"""The Triton kernels as differentiable functions of packed data. None of them waits for the device."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from snn_rhythm.compiler.backends.cuda import launching, products
from snn_rhythm.compiler.backends.cuda.packing import Packing
from snn_rhythm.compiler.ir.circuit import Cell

_ROWS, LANES = 32, 64
_SCAN_ROWS, _SCAN_LANES = 4, 32
"""One value per thread: even a dendritic neuron then fits in registers."""
_AHEAD = 8
"""Visits whose loads are under way at once. A visit's arithmetic takes far less time than a load."""
_MULTIPROCESSORS = 128
"""About as many as a large card has. A recurrent layer is parallel over samples only, so it spreads them this thin."""
_WIDEST_RECURRENT = 4


def _product(values: Tensor, weight: Tensor, bias: Tensor | None, receivers: Packing, senders: Packing) -> Tensor:
    batch = values.shape[1]
    out, grid = (
        values.new_empty(receivers.pairs, batch),
        (receivers.steps, cdiv(receivers.widest, _ROWS), cdiv(batch, LANES)),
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


def _weight_gradient(grad: Tensor, values: Tensor, receivers: Packing, senders: Packing, delay: int = 0) -> Tensor:
    """[receivers, senders], where the receivers hear `delay` steps late."""
    if torch.are_deterministic_algorithms_enabled():  # The kernel adds with atomics, in no fixed order.
        heard = senders.unpack(values)[: senders.steps - delay]
        return receivers.unpack(grad)[delay:].flatten(0, 1).T @ heard.flatten(0, 1)
    total = grad.new_zeros(receivers.size, senders.size)
    grid = receivers.steps - delay, cdiv(receivers.widest, _ROWS), cdiv(senders.widest, _ROWS)
    arrays = (
        total,
        grad.contiguous(),
        receivers.starts,
        receivers.neuron,
        values.contiguous(),
        senders.starts,
        senders.neuron,
    )
    launching.launch(
        products.weight_gradient, grid, *arrays, senders.size, grad.shape[1], DELAY=delay, ROWS=_ROWS, LANES=_ROWS
    )
    return total


class BlockProduct(torch.autograd.Function):
    """[sender pairs, B] to [receiver pairs, B]."""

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
        grad_weight = _weight_gradient(grad, values, receivers, senders) if ctx.needs_input_grad[1] else None
        grad_bias = None
        if ctx.needs_input_grad[2]:
            grad_bias = grad.new_zeros(receivers.size).index_add_(0, receivers.neuron, grad.sum(1))
        return grad_values, grad_weight, grad_bias, None, None


@dataclass(frozen=True)
class CellKernels:
    """A cell, ready for one window."""

    cell: Cell
    module: ModuleType
    visits: Packing
    flags: Tensor
    constants: Tensor

    def lanes(self, batch: int) -> int:
        spread = min(next_power_of_2(cdiv(batch, _MULTIPROCESSORS)), _WIDEST_RECURRENT)
        return spread if self.cell.feedback else _SCAN_LANES

    def run(
        self, direction: str, keeps_tape: bool, params: Tensor, weights: Tensor, state: Tensor, *arrays: Tensor
    ) -> None:
        visits, batch = self.visits, state.shape[2]
        if self.cell.feedback:
            order, rounds, blocks = torch.arange(visits.size, dtype=torch.int32, device=state.device), visits.steps, 1
            shape = {"ROWS": _ROWS, "AHEAD": 1}
        else:
            order, rounds, blocks = visits.visits, len(visits.visits), cdiv(visits.size, _SCAN_ROWS)
            shape = {"ROWS": _SCAN_ROWS, "AHEAD": _AHEAD}
        arrays = visits.starts, visits.neuron, self.flags, order, self.constants, params, weights, state, *arrays
        sizes, lanes = (rounds, visits.size, visits.pairs, batch), self.lanes(batch)
        kernel, grid = getattr(self.module, direction), (blocks, cdiv(batch, lanes))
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
        ctx.kernels = kernels
        return outputs, last

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad_outputs: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        (tape, params, weights, *spikes), kernels = ctx.saved_tensors, ctx.kernels
        program, visits, batch = kernels.cell.program, kernels.visits, grad_last.shape[2]
        state, drives = _own_copy(grad_last), tape.new_empty(len(program.grad_drives), visits.pairs, batch)
        sums = tape.new_zeros(cdiv(batch, kernels.lanes(batch)), len(program.learned), visits.size)
        arrays = state, drives, tape, grad_outputs.contiguous(), sums
        kernels.run("backward", True, params.contiguous(), weights.mT.contiguous(), *arrays)
        grad_params, grad_weights = torch.zeros_like(params), torch.empty_like(weights)
        for index, total in zip(program.learned, sums.sum(0), strict=True):
            grad_params[index] = total
        for k, (drive, variable, output, *_) in enumerate(kernels.cell.feedback):
            grad_weights[k] = _weight_gradient(drives[drive], spikes[1][output], visits, visits, delay=1)
            # The first step heard the spikes of the starting state.
            head = slice(visits.widest)
            opening = torch.where((visits.step[head] == 0)[:, None], drives[drive, head], 0)
            grad_weights[k].index_add_(0, visits.neuron[head], opening @ spikes[0][variable].T)
        return None, None, drives, grad_params, state, grad_weights


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
