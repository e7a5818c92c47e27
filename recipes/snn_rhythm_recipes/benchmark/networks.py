"""One network in each library. All map [T, B, in] to time-averaged logits [B, out]."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes.benchmark.cases import OURS, PLAIN, Case

_BETA, _THRESHOLD = 0.9, 0.3


def build(case: Case, contender: str) -> nn.Module:
    readout = nn.Linear(case.widths[-2], case.widths[-1])
    shapes = list(enumerate(pairwise(case.widths[:-1])))
    if contender.startswith("SpikingJelly"):
        return _SpikingJelly([shape for _, shape in shapes], readout, multi_step=contender.endswith("multi-step"))
    neuron = case.neuron if contender in (OURS, PLAIN) else "LIFBoxCell"
    layers = [_layer(neuron, index, *shape) for index, shape in shapes]
    if contender != OURS:
        return _Loop(layers, readout, compiled=contender.endswith("compiled"))
    for index, layer in enumerate(layers):
        sr.gate(layer[-1], case.rhythm(index), reset_on_wake=neuron != "ASRNN")
    return _Averaged(sr.Sequential(*(part for layer in layers for part in layer), readout, engine="fused"))


def _layer(neuron: str, index: int, inputs: int, size: int) -> list[nn.Module]:
    """Its weights, unless the neurons own them, and its neurons."""
    if neuron.endswith("Cell"):
        import norse.torch as norse

        cell = getattr(norse, neuron)
        return [cell(inputs, size)] if "Recurrent" in neuron else [nn.Linear(inputs, size), cell()]
    makers: dict[str, Callable[[], nn.Module]] = {
        "Leaky": lambda: snn.Leaky(_BETA, _THRESHOLD),
        "RLeaky": lambda: snn.RLeaky(_BETA, linear_features=size, threshold=_THRESHOLD),
        "Synaptic": lambda: snn.Synaptic(0.5, _BETA, _THRESHOLD),
        "ASRNN": lambda: sr.neurons.ALIF(size, tau_mem=5.0, tau_adapt=700.0, recurrent=index < 2),
    }
    return [nn.Linear(inputs, size), makers[neuron]()]


class _Averaged(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).mean(dim=0)


class _Loop(nn.Module):
    """The loop of snnTorch's and Norse's tutorials."""

    def __init__(self, layers: list[list[nn.Module]], readout: nn.Module, compiled: bool) -> None:
        super().__init__()
        self.weights = nn.ModuleList(layer[0] if len(layer) > 1 else nn.Identity() for layer in layers)
        self.neurons, self.readout = nn.ModuleList(layer[-1] for layer in layers), readout
        self.later_step = torch.compile(self.step) if compiled else self.step

    def step(self, x: Tensor, states: list[Any]) -> tuple[Tensor, list[Any]]:
        after = []
        for weights, neuron, state in zip(self.weights, self.neurons, states, strict=True):
            result = neuron(weights(x), *state)
            x = result[0]
            after.append(result[-len(state) :])
        return self.readout(x), after

    def forward(self, x: Tensor) -> Tensor:
        fresh = [getattr(neuron, "reset_mem", lambda: None)() for neuron in self.neurons]
        # Norse makes its state in the first step, in a way that cannot be compiled.
        total, states = self.step(x[0], [state if isinstance(state, tuple) else (state,) for state in fresh])
        for step in x[1:]:
            output, states = self.later_step(step, states)
            total = total + output
        return total / len(x)


class _SpikingJelly(nn.Module):
    """In multi-step mode on a GPU, SpikingJelly picks its own fused kernels."""

    def __init__(self, shapes: list[tuple[int, int]], readout: nn.Module, multi_step: bool) -> None:
        from spikingjelly.activation_based import functional, neuron

        super().__init__()
        options = {"tau": 1 / (1 - _BETA), "decay_input": False, "v_threshold": _THRESHOLD, "detach_reset": True}
        layers = [
            (nn.Linear(*shape), neuron.LIFNode(**options, step_mode="m" if multi_step else "s")) for shape in shapes
        ]
        self.net = nn.Sequential(*(part for layer in layers for part in layer), readout)
        self.multi_step, self.reset_net = multi_step, functional.reset_net

    def forward(self, x: Tensor) -> Tensor:
        self.reset_net(self.net)
        return (self.net(x) if self.multi_step else torch.stack([self.net(step) for step in x])).mean(dim=0)
