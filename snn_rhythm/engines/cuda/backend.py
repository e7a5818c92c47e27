"""`snn_rhythm.engines.chain.Backend` for CUDA: a few launches per link, none of which waits for the device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from snn_rhythm.engines.chain import Link, LinkTensors
from snn_rhythm.engines.cuda import products
from snn_rhythm.engines.cuda.source import kernels
from snn_rhythm.engines.schedule import Schedule, dense_schedule
from snn_rhythm.engines.tracing.program import PASS_THROUGH, Program

_ROWS, _LANES = 32, 64
# A recurrent layer is parallel over samples only, so it takes the narrowest block that tl.dot allows.
_RECURRENT_LANES = 16


def takes_routes(branches: int) -> bool:
    return False


def prefers_blas(duty: float, batch: int) -> bool:
    return duty > 0.25


def forward(
    links: Sequence[Link], x: Tensor, keep_state: bool, keep_tape: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    batch, senders = x.shape[1], _input_schedule(links[0], x)
    values, states, saved = _pack(x, senders), [], []
    for link in links:
        tensors, program, visits = link.tensors, link.program, link.visits
        drives = values[None]
        if len(tensors.weights):
            drives = x.new_empty(len(tensors.weights), visits.pairs, batch)
            for drive, weight, bias in zip(drives, tensors.weights, tensors.biases, strict=True):
                _product(drive, visits, values, senders, weight, bias)
        state = tensors.state.mT.clone(memory_format=torch.contiguous_format)
        tape = x.new_empty(len(program.taped) * keep_tape, visits.pairs, batch)
        output = drives[0] if program is PASS_THROUGH else x.new_empty(visits.pairs, batch)
        if program is not PASS_THROUGH:
            feedbacks = x.new_empty(len(tensors.feedback_weights), visits.pairs, batch)
            _scan("forward", link, keep_tape, tensors.feedback_weights, state, drives, feedbacks, tape, output)
        keep = torch.nn.functional.dropout(torch.ones_like(output), link.dropout) if link.dropout else x.new_empty(0)
        states += [state.mT.contiguous()] * keep_state
        saved += [values, tape, keep] * keep_tape
        values, senders = output * keep if link.dropout else output, visits
    return _unpack(values, senders), states, saved


def backward(
    links: Sequence[Link],
    x: Tensor,
    tape: Sequence[Tensor],
    grad_y: Tensor,
    grad_states: Sequence[Tensor | None],
    need_x: bool,
    need_state: bool,
) -> tuple[Tensor | None, list[LinkTensors]]:
    schedules = [_input_schedule(links[0], x), *(link.visits for link in links)]
    grad, grads = _pack(grad_y, schedules[-1]), []
    for index, link in reversed(list(enumerate(links))):
        values, taped, keep = tape[3 * index : 3 * index + 3]
        tensors, senders, visits = link.tensors, schedules[index], link.visits
        drives, own = _scan_gradient(link, taped, grad * keep if link.dropout else grad, grad_states[index])
        grads.append(own)
        grad = torch.zeros_like(values) if len(tensors.weights) else drives[0]
        for k, weight in enumerate(tensors.weights):
            _weight_gradient(own.weights[k], drives[k], visits, values, senders, delay=0)
            own.biases[k].index_add_(0, visits.neuron, drives[k].sum(dim=1))
            if index or need_x:
                no_bias = x.new_zeros(senders.size)
                grad += _product(torch.empty_like(values), senders, drives[k], visits, weight.T.contiguous(), no_bias)
    return _unpack(grad, schedules[0]) if need_x else None, grads[::-1]


def _scan_gradient(link: Link, tape: Tensor, grad: Tensor, grad_last: Tensor | None) -> tuple[Tensor, LinkTensors]:
    """The gradients of a link's drives, and of its tensors with those of the input weights still zero."""
    program, visits, zeros = link.program, link.visits, LinkTensors(*map(torch.zeros_like, link.tensors))
    if program is PASS_THROUGH:
        return grad[None], zeros
    state = (zeros.state if grad_last is None else grad_last).mT.clone(memory_format=torch.contiguous_format)
    drives, feedbacks = (
        grad.new_empty(len(nodes), *grad.shape) for nodes in (program.grad_drives, program.grad_feedbacks)
    )
    spikes = torch.empty_like(grad) if len(feedbacks) else grad
    params = grad.new_zeros(cdiv(grad.shape[1], _lanes(program)), len(program.learned), visits.size)
    weights = link.tensors.feedback_weights.mT.contiguous()
    _scan("backward", link, True, weights, state, drives, feedbacks, tape, grad, spikes, params)
    for total, feedback in zip(zeros.feedback_weights, feedbacks, strict=True):
        _weight_gradient(total, feedback, visits, spikes, visits, delay=1)
        # The first step heard the spikes of the starting state.
        head = slice(visits.widest)
        opening = torch.where((visits.step[head] == 0)[:, None], feedback[head], 0)
        total.index_add_(0, visits.neuron[head], opening @ link.tensors.state[program.spike])
    return drives, zeros._replace(params=params.sum(dim=0), state=state.mT)


def _scan(direction: str, link: Link, keep_tape: bool, weights: Tensor, state: Tensor, *arrays: Tensor) -> None:
    visits, program, batch = link.visits, link.program, state.shape[2]
    if program.spike is None:
        order, rounds, blocks = _visit_table(visits), visits.most_visits, cdiv(visits.size, _ROWS)
    else:
        order, rounds, blocks = torch.arange(visits.size, dtype=torch.int32, device=state.device), visits.steps, 1
    launch(
        getattr(kernels(program), direction),
        (blocks, cdiv(batch, _lanes(program))),
        *(visits.starts, visits.neuron, visits.flags, order, _constants(program, state.device), link.tensors.params),
        *(weights, state, *arrays, rounds, visits.size, visits.pairs, batch),
        ROWS=_ROWS,
        LANES=_lanes(program),
        TAPE=keep_tape,
    )


def _product(
    out: Tensor, receivers: Schedule, values: Tensor, senders: Schedule, weight: Tensor, bias: Tensor
) -> Tensor:
    batch = out.shape[1]
    grid = receivers.steps, cdiv(receivers.widest, _ROWS), cdiv(batch, _LANES)
    arrays = out, receivers.starts, receivers.neuron, values, senders.starts, senders.neuron, weight, bias
    launch(products.product, grid, *arrays, senders.size, batch, ROWS=_ROWS, LANES=_LANES)
    return out


def _weight_gradient(
    total: Tensor, grad: Tensor, receivers: Schedule, values: Tensor, senders: Schedule, delay: int
) -> None:
    grid = receivers.steps - delay, cdiv(receivers.widest, _ROWS), cdiv(senders.widest, _ROWS)
    arrays = total, grad, receivers.starts, receivers.neuron, values, senders.starts, senders.neuron
    launch(products.weight_gradient, grid, *arrays, senders.size, grad.shape[1], DELAY=delay, ROWS=_ROWS, LANES=_LANES)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if all(grid):
        # Unfused, so that a spike which the backward pass computes again falls on the same side of its threshold.
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants, enable_fp_fusion=False)


def _lanes(program: Program) -> int:
    return _LANES if program.spike is None else _RECURRENT_LANES


def _input_schedule(first: Link, x: Tensor) -> Schedule:
    return dense_schedule(len(x), (x.shape[2],), x.device) if len(first.tensors.weights) else first.visits


def _pack(x: Tensor, schedule: Schedule) -> Tensor:
    return x.mT[schedule.step, schedule.neuron].contiguous()


def _unpack(values: Tensor, schedule: Schedule) -> Tensor:
    x = values.new_zeros(schedule.steps, values.shape[1], schedule.size)
    x.mT[schedule.step, schedule.neuron] = values
    return x


@functools.lru_cache(maxsize=32)
def _visit_table(schedule: Schedule) -> Tensor:
    """int32 [most visits, size]: the pair of each neuron's k-th visit, or -1."""
    step, neuron = schedule.step, schedule.neuron
    visited = neuron.new_zeros(schedule.steps, schedule.size).index_put_((step, neuron), torch.ones_like(neuron))
    pairs = torch.arange(schedule.pairs, dtype=torch.int32, device=neuron.device)
    table = neuron.new_full((schedule.most_visits, schedule.size), -1)
    return table.index_put_((visited.cumsum(dim=0)[step, neuron] - 1, neuron), pairs)


@functools.lru_cache(maxsize=256)
def _constants(program: Program, device: torch.device) -> Tensor:
    return torch.tensor([node.label for node in program.constants], dtype=torch.float32).to(device, non_blocking=True)
