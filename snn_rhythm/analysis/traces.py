"""What each layer does, and what gradient reaches it, step by step."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.analysis.instrument import instrumented
from snn_rhythm.conventions.gated_step import Observation


class Trace(NamedTuple):
    """One layer over a sequence."""

    on: Tensor
    """bool [T, *features]."""
    spikes: Tensor
    """The output, [T, B, *features]."""
    membrane: Tensor
    """[T, B, *features]."""


def record(model: nn.Module, x: Tensor) -> dict[str, Trace]:
    """The gate, spikes and membrane potential of each neuron layer during `model(x)`."""
    with torch.no_grad():
        layers = _steps(model, x, lambda step: step)[1]
    return {
        name: Trace(
            torch.stack([step.on.expand(step.output.shape[1:]) for step in steps]),
            torch.stack([step.output for step in steps]),
            torch.stack([_membrane(step) for step in steps]),
        )
        for name, steps in layers.items()
    }


@torch.enable_grad()
def gradient_flow(model: nn.Module, x: Tensor, loss: Callable[[Any], Tensor]) -> dict[str, Tensor]:
    """For each layer, the mean of |dL/dU[t]| over samples and neurons: [T]. This is equations 15 and 16, by autograd.

    Args:
        model: The network.
        x: Its input.
        loss: From the model's result to a number. One that reads only the last step shows how far back gradients reach.
    """
    result, layers = _steps(model, x, lambda step: step.mapped(lambda value: value.requires_grad_()))
    membranes = [_membrane(step) for steps in layers.values() for step in steps]
    grads = iter(torch.autograd.grad(loss(result), membranes, allow_unused=True, materialize_grads=True))
    return {name: torch.stack([next(grads).abs().mean() for _ in steps]) for name, steps in layers.items()}


def _steps(
    model: nn.Module, x: Tensor, prepare: Callable[[Observation], Observation]
) -> tuple[Any, dict[str, list[Observation]]]:
    layers = defaultdict(list)

    def keep(name: str, step: Observation) -> Observation:
        layers[name].append(prepare(step))
        return layers[name][-1]

    return instrumented(model, keep)(x), layers


def _membrane(step: Observation) -> Tensor:
    """The variable named as in snnTorch or Norse, or else the first that is not the output."""
    named = [value for name, value in step.state.items() if name.split(".")[-1] in ("mem", "v")]
    return (named or [value for value in step.state.values() if value is not step.output])[0]
