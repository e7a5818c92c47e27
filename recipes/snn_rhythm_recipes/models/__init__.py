"""Networks, built from a config's family and rhythm."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.gating.gain import amplify
from snn_rhythm.gating.gates import layer_seed
from snn_rhythm_recipes.config import Config, LayerRule
from snn_rhythm_recipes.models.families import Ffsnn

_CHANNELS = (8, 16)


class Classifier(nn.Module):
    """[T, B, ...] to logits [B, classes].

    Args:
        layers: Of `net`, which ends in the pooling over time.
        config: Gives the engine and the pooling.
        skip: How many first steps the pooling leaves out, if all samples are longer. `sr.Pool` takes every step, so
            the pooling is then no part of `net`, but follows it as `late_pool`.
        order: A permutation of the steps, applied to the input.
    """

    order: Tensor | None

    def __init__(self, layers: list[nn.Module], config: Config, skip: int = 0, order: Tensor | None = None) -> None:
        super().__init__()
        pool, self.skip, self._layers = pooling(config.model.pooling), skip, len(layers)
        self.net = sr.Sequential(*layers, *([] if skip else pool), engine=config.engine)
        self.late_pool = pool if skip else None
        self.register_buffer("order", order)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`lengths`, [B], are the steps of each sample before its padding."""
        y = self.net(x if self.order is None else x[self.order], lengths)
        if self.late_pool is None:
            return y
        skip = self.skip * bool(self.skip < (len(y) if lengths is None else lengths.min()))
        return self.late_pool(y[skip:], None if lengths is None else lengths - skip)

    def unpool(self) -> None:
        """From now on it gives the outputs of each step, [T, B, classes]."""
        del self.net[self._layers :]
        self.late_pool = None


def pooling(kind: str) -> sr.Sequential:
    """The layers that take [T, B, classes] to [B, classes], for a `model.pooling`."""
    layers = [sr.FoldTime(nn.Softmax(dim=-1)), sr.Pool("sum")] if kind == "softmax-sum" else [sr.Pool(kind)]  # type: ignore[arg-type]
    return sr.Sequential(*layers, engine="reference")


def hidden_layers(config: Config, inputs: int, length: int | None = None) -> list[nn.Module]:
    """Weights, gated neurons and dropout for each of `config.model.widths`."""
    layers: list[nn.Module] = []
    for index, width in enumerate(config.model.widths):
        layers += hidden_layer(config, index, inputs, width, length)
        inputs = width
    return layers


def hidden_layer(config: Config, index: int, inputs: int, width: int, length: int | None = None) -> list[nn.Module]:
    """One of those layers."""
    model = config.model
    weights = [] if model.owns_weights else model.synapses(inputs, width)
    if index and weights:
        amplified(weights[0], config, "hidden_gain")
    dropout = [nn.Dropout(model.dropout)] if model.dropout else []
    return [*weights, gated(config, index, model.neuron(index, inputs, width), width, length), *dropout]


def readout(config: Config, inputs: int, outputs: int) -> list[nn.Module]:
    """A linear map, followed in the dendritic families by a leaky integrator."""
    first, *rest = config.model.readout(inputs, outputs)
    return [amplified(first, config, "readout_gain"), *rest]


def amplified(layer: nn.Module, config: Config, which: Literal["hidden_gain", "readout_gain"]) -> nn.Module:
    """`layer`, with that gain on its weight. The `auto` rule finds its own gains later."""
    if (gain := getattr(config.rhythm, which, 1)) != 1:
        amplify(layer, "weight", torch.tensor(gain))
    return layer


def convolutions(config: Config, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    """For frames of `shape` (C, H, W): two layers of leaky neurons, each halving the sides, and their flat size.

    Their rhythms, a wave per channel, are numbered after those of `config.model.widths`.
    """
    model, layers, (channels, height, width) = config.model, [], shape
    own = {"leaky": model.leaky} if isinstance(model, Ffsnn) else {}
    leaky = Ffsnn(family="ffsnn", widths=model.widths, surrogate=model.surrogate, **own)  # type: ignore[arg-type]
    for index, outputs in enumerate(_CHANNELS, len(model.widths)):
        neuron = gated(config, index, leaky.neuron(index, channels, outputs), (outputs, 1, 1))
        convolution: Any = nn.Conv2d(channels, outputs, 4, stride=2, padding=1)
        # From PyTorch's own start, a bias that adds up at every step drowns sparse events.
        nn.init.kaiming_uniform_(convolution.weight)
        nn.init.zeros_(convolution.bias)
        layers += [convolution, neuron]
        channels, height, width = outputs, height // 2, width // 2
    return [*layers, nn.Flatten()], channels * height * width


def gated(config: Config, index: int, neuron: nn.Module, size: Any, length: int | None = None) -> nn.Module:
    """`neuron` with the rhythm of layer `index`. The `auto` rule leaves it bare, to gate the whole network later."""
    rule = config.rhythm
    if not isinstance(rule, LayerRule):
        return neuron
    rhythm = (
        sr.Rhythm.always_on() if config.control else rule.build(index, size, layer_seed(config.seed, index), length)
    )
    return sr.gate(neuron, rhythm, reset_on_wake=rule.reset_on_wake)
