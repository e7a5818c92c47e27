"""A bundled family's network for the user's data and target."""

import math
from typing import Any

from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.own_data.differences import Differences
from snn_rhythm_recipes.own_data.encodings import has_frames
from snn_rhythm_recipes.own_data.targets import Target


class FamilyNetwork(models.Classifier):
    """[T, B, *shape] to [B, outputs] or, where each step has a target, to [T, B, outputs].

    Args:
        config: Gives the layers.
        shape: Of one step.
        outputs: The number of classes or values.
        target: What they are.
        lags: The arguments of `Differences`, if the signal goes through that first.
    """

    def __init__(
        self, config: Config, shape: tuple[int, ...], outputs: int, target: Target, lags: dict[str, Any] | None
    ) -> None:
        layers: list[nn.Module] = [nn.Flatten()] * (len(shape) > 1)
        inputs = math.prod(shape) * (1 + len(lags["lags"] if lags else ()))
        if has_frames(shape):
            layers, inputs = models.convolutions(config, shape)
        readout = models.readout(config, config.model.widths[-1], outputs)
        layers += [*models.hidden_layers(config, inputs), *readout]
        if target.per_step and len(readout) == 1:  # One step's spikes are too coarse an answer.
            layers.append(sr.neurons.Integrator(outputs, beta=0.8 if target.kind == "classes" else 0.3))
        super().__init__(layers, config)
        self.differences = Differences(**lags) if lags else nn.Identity()
        if target.per_step:
            self.unpool()

    def arguments(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        """For the call of `net`."""
        return (self.differences(x), *([] if lengths is None else [lengths]))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.net(*self.arguments(x, lengths))
