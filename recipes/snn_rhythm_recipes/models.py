"""The paper's model families, built from a config."""

from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.gating import layer_seed
from snn_rhythm_recipes.config import Config, Normal

RECURRENT = ("srnn", "lsnn", "asrnn", "dh-srnn", "alif", "dexat")
ADAPTIVE = ("lsnn", "asrnn", "alif", "dexat")
DENDRITIC = ("dh-sfnn", "dh-srnn")


class Classifier(nn.Module):
    """[T, B, ...] to logits [B, classes]. `net` gives the outputs step by step.

    Args:
        layers: Of `net`.
        config: Gives the engine and the pooling over time.
        skip: How many first steps the pooling leaves out.
        order: A permutation of the steps, applied to the input.
    """

    order: Tensor | None

    def __init__(self, layers: list[nn.Module], config: Config, skip: int = 0, order: Tensor | None = None) -> None:
        super().__init__()
        self.net = sr.Sequential(*layers, engine=config.engine)
        self.pooling, self.skip = config.model.pooling, skip
        self.register_buffer("order", order)

    def forward(self, x: Tensor) -> Tensor:
        y = self.net(x if self.order is None else x[self.order])
        if self.pooling == "last":
            return y[-1]
        y = y[self.skip :] if 0 < self.skip < len(y) else y
        return y.mean(dim=0) if self.pooling == "mean" else y.softmax(dim=-1).sum(dim=0)


def hidden_layers(config: Config, inputs: int, length: int | None = None) -> list[nn.Module]:
    """Weights, gated neurons and dropout for each of `config.model.widths`."""
    layers: list[nn.Module] = []
    for index, width in enumerate(config.model.widths):
        layers += hidden_layer(config, index, inputs, width, length)
        inputs = width
    return layers


def hidden_layer(config: Config, index: int, inputs: int, width: int, length: int | None = None) -> list[nn.Module]:
    """One of those layers. Dendritic neurons bring their own weights."""
    weights = [] if config.model.family in DENDRITIC else synapses(config, inputs, width)
    dropout = [nn.Dropout(config.model.dropout)] if config.model.dropout else []
    return [*weights, gated(config, index, neuron(config, index, inputs, width), width, length), *dropout]


def readout(config: Config, inputs: int, outputs: int) -> list[nn.Module]:
    """A linear map, followed in the dendritic families by a leaky integrator."""
    layers: list[nn.Module] = [nn.Linear(inputs, outputs)]
    if config.model.family in DENDRITIC:
        layers.append(sr.neurons.Integrator(outputs, beta=torch.empty(outputs).uniform_(0, 4).sigmoid()))
    return layers


def synapses(config: Config, inputs: int, outputs: int) -> list[nn.Module]:
    if config.model.batch_norm:
        return [nn.Linear(inputs, outputs, bias=False), sr.FoldTime(nn.BatchNorm1d(outputs, momentum=0.05))]
    linear = nn.Linear(inputs, outputs)
    if config.model.family in ADAPTIVE:
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
    return [linear]


def gated(config: Config, index: int, neuron: nn.Module, size: Any, length: int | None = None) -> nn.Module:
    """`neuron` with the rhythm of layer `index`. `length` is that of the authors' pulse masks."""
    settings = config.rhythm
    period = (settings.layer_periods or {}).get(index, settings.period)
    if config.control:
        rhythm = sr.Rhythm.always_on()
    elif settings.rule == "pulse":
        rhythm = sr.Rhythm.pulse(size, period=period, length=length)
    elif settings.rule == "ramp":
        rhythm = sr.Rhythm.ramp(
            size, period=period, duty=settings.duty, phase=settings.phase, rounding=settings.rounding
        )
    else:
        seed = layer_seed(config.seed, index)
        rhythm = sr.Rhythm(size, period=period, duty=settings.duty, phase=(0, settings.phase), seed=seed)
    return sr.gate(neuron, rhythm, reset_on_wake=settings.reset_on_wake)


def neuron(config: Config, index: int, inputs: int, size: int) -> nn.Module:
    """The bare neurons of layer `index`."""
    model, family = config.model, config.model.family
    leaky, spike_grad = model.leaky, model.surrogate.build()
    options: dict[str, Any] = {"spike_grad": spike_grad, "recurrent": family in RECURRENT and index in model.recurrent}
    if family in DENDRITIC:
        return sr.neurons.DHLIF(inputs, size, **model.dendritic.model_dump(), **options)
    if family in ADAPTIVE:
        adaptive = model.adaptive
        options |= {"threshold": adaptive.threshold, "tau_mem": _time_constants(adaptive.tau_mem, size)}
        tau_adapt = _time_constants(adaptive.layer_tau_adapt.get(index, adaptive.tau_adapt), size)
        if family == "dexat":
            return sr.neurons.DEXAT(size, tau_adapt=(30.0, tau_adapt), **options)
        gain = adaptive.gains[min(index, len(adaptive.gains) - 1)]
        learned = {"learn_tau_mem": family == "asrnn", "learn_tau_adapt": family != "alif"}
        return sr.neurons.ALIF(size, tau_adapt=tau_adapt, gain=gain, **learned, **options)
    if family == "adlif":
        return sr.neurons.AdLIF(size, threshold=leaky.threshold, **options)
    if family == "ffsnn" or (family == "srnn" and not options["recurrent"]):
        return snn.Leaky(leaky.beta, leaky.threshold, spike_grad, reset_mechanism=leaky.reset)
    # snn.RLeaky's reset to zero also discards the step's input, which the paper's SRNN keeps.
    options |= {"beta": leaky.beta, "threshold": leaky.threshold, "reset_mechanism": leaky.reset}
    return sr.neurons.PLIF(size, learn_beta=family == "plif", **options)


def _time_constants(normal: Normal, size: int) -> Tensor:
    return (normal[0] + normal[1] * torch.randn(size)).clamp(min=0.5)
