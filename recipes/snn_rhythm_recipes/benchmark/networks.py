"""One network in each library. All map [T, B, in] to time-averaged logits [B, out]."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes.benchmark.cases import AS_A_LOOP, GATED, OURS, OWN_LOOP, PLAIN, TORCH_COMPILE, Case
from snn_rhythm_recipes.benchmark.loops import LOOPS, StillImage

BETA, THRESHOLD = 0.9, 0.3


def example(case: Case) -> Tensor:
    """A batch of random input."""
    if not case.model:
        return torch.rand(case.steps, case.batch, case.widths[0])
    kind, shape = LOOPS[case.model]
    x = torch.rand(*[case.steps] * (kind is not StillImage), case.batch, *shape)
    return (x < 0.1).float() if len(shape) > 1 else x


def build(case: Case, contender: str) -> Any:
    if case.model:
        return _hand_written(case, contender)
    readout = nn.Linear(case.widths[-2], case.widths[-1])
    shapes = list(enumerate(pairwise(case.widths[:-1])))
    neuron = case.neuron if contender in (*GATED, PLAIN) else "LIFNode" if "Jelly" in contender else "LIFBoxCell"
    layers = [_layer(neuron, index, *shape) for index, shape in shapes]
    for index, layer in enumerate(layers) if contender in GATED else ():
        sr.gate(layer[-1], case.rhythm(index), reset_on_wake=neuron != "ASRNN")
    chain = [*(part for layer in layers for part in layer), readout]
    if neuron == "LIFNode":
        net = _SpikingJelly(chain, multi_step=contender != "SpikingJelly")
        return sr.compile(net, "fused") if contender == OURS else net
    if contender in GATED and contender not in (AS_A_LOOP, OWN_LOOP):
        return sr.Sequential(*chain) if case.is_stream else sr.Sequential(*chain, sr.Pool("mean"), engine="fused")
    loop = _Loop(layers, readout, compiled=contender == "Norse compiled")
    return sr.compile(loop, "fused") if contender == AS_A_LOOP else loop


def _hand_written(case: Case, contender: str) -> Any:
    net = LOOPS[case.model][0](case.steps)
    if contender in GATED and case.has_rhythm:
        sr.gate_model(net, example(replace(case, batch=2)), **case.settings())
        for rhythm in (part for part in net.modules() if isinstance(part, sr.Rhythm)):
            case.at_its_duty(rhythm)
    return sr.compile(net, "fused") if contender == OURS else torch.compile(net) if contender == TORCH_COMPILE else net


def _layer(neuron: str, index: int, inputs: int, size: int) -> list[nn.Module]:
    """Its weights, unless the neurons own them, and its neurons."""
    if neuron == "LIFNode":
        from spikingjelly.activation_based.neuron import LIFNode

        return [nn.Linear(inputs, size), LIFNode(1 / (1 - BETA), False, THRESHOLD, detach_reset=True)]
    if neuron.endswith("Cell"):
        import norse.torch as norse

        cell = getattr(norse, neuron)
        return [cell(inputs, size)] if "Recurrent" in neuron else [nn.Linear(inputs, size), cell()]
    if neuron == "DHLIF":
        return [sr.neurons.DHLIF(inputs, size, branches=2)]
    makers: dict[str, Callable[[], nn.Module]] = {
        "Leaky": lambda: snn.Leaky(BETA, THRESHOLD),
        "RLeaky": lambda: snn.RLeaky(BETA, linear_features=size, threshold=THRESHOLD),
        "Synaptic": lambda: snn.Synaptic(0.5, BETA, THRESHOLD),
        "ASRNN": lambda: sr.neurons.ALIF(size, tau_mem=5.0, tau_adapt=700.0, recurrent=index < 2),
    }
    return [nn.Linear(inputs, size), makers[neuron]()]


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
        states = [getattr(neuron, "reset_mem", lambda: None)() for neuron in self.neurons]
        states, total = [state if isinstance(state, tuple) else (state,) for state in states], x.new_zeros(())
        for t, step in enumerate(x):
            # Norse makes its state in the first step, in a way that cannot be compiled.
            output, states = (self.later_step if t else self.step)(step, states)
            total = total + output
        return total / len(x)


class _SpikingJelly(nn.Module):
    """In multi-step mode on a GPU, SpikingJelly picks its own fused kernels."""

    def __init__(self, layers: list[nn.Module], multi_step: bool) -> None:
        from spikingjelly.activation_based import functional

        super().__init__()
        self.net, self.multi_step, self.reset_net = nn.Sequential(*layers), multi_step, functional.reset_net
        functional.set_step_mode(self.net, "m" if multi_step else "s")

    def forward(self, x: Tensor) -> Tensor:
        self.reset_net(self.net)
        return (self.net(x) if self.multi_step else torch.stack([self.net(step) for step in x])).mean(dim=0)
