"""Firing rates, operations and energy."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from snn_rhythm.adapter import Role
from snn_rhythm.analysis.instrument import instrumented
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.functional import routed_linear


@dataclass(frozen=True)
class EnergyCosts:
    """Joules per operation. The defaults are for float32 arithmetic at 45 nm (Horowitz, ISSCC 2014), without memory
    access. Updating a neuron or a trace is priced as one multiply-accumulate."""

    accumulate: float = 0.9e-12
    multiply_accumulate: float = 4.6e-12
    neuron_update: float = 4.6e-12
    trace_update: float = 4.6e-12


@dataclass
class LayerActivity:
    firing_rate: float = 0.0
    """Spikes per neuron and step, off-steps included."""
    neuron_updates: float = 0.0
    """Per sample: the on-steps of all its neurons."""
    trace_updates: float = 0.0
    """Per sample: steps of free-running variables, which go on while their neuron is off."""


@dataclass
class Operations:
    """Per sample: the pairs of a non-zero input and a non-zero weight whose receiver is on."""

    accumulates: float = 0.0
    """Where the input holds only 0, 1 and -1."""
    multiply_accumulates: float = 0.0


class Activity(NamedTuple):
    layers: dict[str, LayerActivity]
    """By neuron layer."""
    synapses: dict[str, Operations]
    """By weight."""

    @property
    def accumulates(self) -> float:
        return sum(each.accumulates for each in self.synapses.values())

    @property
    def multiply_accumulates(self) -> float:
        return sum(each.multiply_accumulates for each in self.synapses.values())

    @property
    def synaptic_operations(self) -> float:
        return self.accumulates + self.multiply_accumulates

    def energy(self, costs: EnergyCosts = EnergyCosts()) -> float:
        """An estimate in joules per sample."""
        synapses = self.accumulates * costs.accumulate + self.multiply_accumulates * costs.multiply_accumulate
        return synapses + sum(
            layer.neuron_updates * costs.neuron_update + layer.trace_updates * costs.trace_update
            for layer in self.layers.values()
        )


def activity(model: nn.Module, x: Tensor, *, batch_dim: int = 1) -> Activity:
    """Count the work of `model(x)`, in linear maps, convolutions and LSTM cells. It needs a training step's memory.

    A result counts unless it goes only to neurons that are off and hold their state. Autograd finds out which: NaN
    is sent back from every variable that was updated, and unlike a true gradient no factor of zero can stop it.
    """
    return activity_of(model, (x,), x.shape[batch_dim])


@torch.enable_grad()
def activity_of(model: nn.Module, inputs: tuple[Any, ...], samples: int) -> Activity:
    """The same for `model(*inputs)`, a call with so many `samples`."""
    layers: dict[str, LayerActivity] = defaultdict(LayerActivity)
    rates: dict[str, list[float]] = defaultdict(list)
    updated: list[tuple[Tensor, Tensor]] = []

    def count(name: str, step: Observation) -> Observation:
        on, layer = step.on.expand(step.output.shape), layers[name]
        rates[name].append(float((step.output != 0).float().mean()) if step.spikes else 0.0)
        layer.neuron_updates += int(on.sum()) / samples
        for variable, value in step.state.items():
            layer.trace_updates += value.numel() / samples * (step.roles[variable] is Role.FREE)
            if value.requires_grad:
                updated.append((value, torch.full_like(value, torch.nan)))  # The gate's `where` stops it for held ones.
        return step.mapped(Tensor.detach)

    twin = instrumented(model, count).requires_grad_()
    with _Products() as products:
        twin(*inputs)
    needed: Any = [None] * len(products.calls)
    if updated and products.calls:
        values, seeds = zip(*updated, strict=True)
        needed = torch.autograd.grad(values, [call.result for call in products.calls], seeds, allow_unused=True)

    names = {id(weight): name for name, weight in twin.named_parameters()}
    synapses: dict[str, Operations] = defaultdict(Operations)
    for call, grad in zip(products.calls, needed, strict=True):
        pairs = call.pairs if grad is None else call.pairs[grad.isnan()]
        operations = float(pairs.cpu().sum(dtype=torch.float64)) / samples  # Apple's MPS has no float64.
        totals = synapses[names.get(id(_parameter_behind(call.weight)), "other")]
        totals.accumulates += operations * call.is_binary
        totals.multiply_accumulates += operations * (not call.is_binary)
    for name, layer in layers.items():
        layer.firing_rate = sum(rates[name]) / len(rates[name])
    return Activity(dict(layers), dict(synapses))


class _Product(NamedTuple):
    weight: Tensor
    result: Tensor
    pairs: Tensor
    """For each entry of the result, its non-zero terms."""
    is_binary: bool


class _Products(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Product] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is routed_linear:
            x, weight, route, branches = args
            return [self._product(F.linear, x, weight * (route == branch)) for branch in range(branches)]
        if func is torch.lstm_cell:
            return self._lstm_cell(*args)
        if func in (F.linear, F.conv1d, F.conv2d, F.conv3d):
            return self._product(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _product(self, func: Any, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        result = func(input, weight, bias, *args, **kwargs).requires_grad_()
        pairs = func((input != 0).float(), (weight != 0).float(), None, *args, **kwargs).round()
        self.calls.append(_Product(weight, result, pairs, bool(((input == 0) | (input.abs() == 1)).all())))
        return result.clone()  # The model may change it in place.

    def _lstm_cell(self, x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
        gates = self._product(F.linear, x, w_x, b_x) + self._product(F.linear, state[0], w_h, b_h)
        write, forget, candidate, read = gates.chunk(4, dim=-1)
        cell = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * cell.tanh(), cell


def _parameter_behind(weight: Tensor) -> Tensor | None:
    """The parameter itself, or the one that a masked or otherwise derived weight is first made from."""
    node: Any = weight.grad_fn
    while node is not None and not hasattr(node, "variable"):
        node = next((parent for parent, _ in node.next_functions if parent is not None), None)
    return weight if node is None else node.variable
