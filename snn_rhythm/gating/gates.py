"""Putting a rhythm on a neuron, taking it off, and watching its steps."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn

from snn_rhythm.adapter import Gated, gated_class
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.gain import remove_gains
from snn_rhythm.gating.registry import adapter_for, reset_state, supported_neurons
from snn_rhythm.phase import PhaseTable
from snn_rhythm.rhythms.rhythm import Rhythm

Module = TypeVar("Module", bound=nn.Module)

_GATE_ATTRIBUTES = ("rhythm", "adapter", "reset_on_wake", "phases")


def gate(neuron: Module, rhythm: Rhythm, *, reset_on_wake: bool = True) -> Module:
    """Give `neuron` a rhythm, in place, and return it. It is called exactly as before.

    Args:
        neuron: An snnTorch or Norse neuron, one of `snn_rhythm.neurons`, or a registered class.
        rhythm: When each of its neurons is on.
        reset_on_wake: Whether a delayed reset that is owed when a pause begins is paid on waking. False drops it,
            as the paper's equation 5 does. Neurons that reset within the spiking step owe none.
    """
    if not isinstance(rhythm, Rhythm):
        raise TypeError(f"rhythm must be a snn_rhythm.Rhythm, got {rhythm!r}")
    check_gateable(neuron)
    adapter = adapter_for(neuron)
    gated: Any = neuron
    gated.__class__ = gated_class(gated.__class__, cast(type, adapter.mixin))
    gated.adapter, gated.reset_on_wake, gated.phases = adapter, reset_on_wake, PhaseTable()
    gated.rhythm = rhythm.to(device_of(neuron))
    gated.on_gate()
    return neuron


def device_of(module: nn.Module) -> torch.device | None:
    """That of its first parameter or buffer."""
    return next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)


def check_gateable(neuron: nn.Module) -> None:
    """Raise unless `gate` can take `neuron`."""
    if isinstance(neuron, Gated):
        raise ValueError(f"this {neuron.bare_class.__name__} is already gated; snn_rhythm.ungate removes its rhythm")
    adapter_for(neuron).check(neuron)
    for name in (*_GATE_ATTRIBUTES, "clock", "observers"):
        if hasattr(neuron, name):
            raise UnsupportedNeuronError(f"{type(neuron).__name__} has an attribute {name!r}, which the gate needs")


def layer_seed(seed: int, place: int) -> int:
    """A seed for one layer, unrelated to those of other layers and of neighbouring seeds."""
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])


def ungate(model: Module) -> Module:
    """Remove every rhythm and every gain from `model`, or from one neuron, in place, and return it."""
    remove_gains(model)
    for neuron in [module for module in model.modules() if isinstance(module, Gated)]:
        neuron.on_ungate()
        for name in _GATE_ATTRIBUTES:
            delattr(neuron, name)
        vars(neuron).pop("observers", None)
        neuron.__class__ = neuron.bare_class  # type: ignore[assignment]
    return model


def reset(model: nn.Module) -> None:
    """Clear the state and the clock of every neuron and stateful layer in `model`, and of no other model."""
    reset_state(model)


def observe(model: Module, observer: Callable[[str, Observation], Observation]) -> Module:
    """Pass every step of `model`'s neurons, with its layer's name, through `observer`, in place.

    Bare neurons get an open gate for the purpose, unless they cannot be gated. Observed layers run step by step.
    """
    for name, neuron in supported_neurons(model):
        if not isinstance(neuron, Gated):
            try:
                gate(neuron, Rhythm.always_on())
            except UnsupportedNeuronError:
                continue
        neuron.observers = (*neuron.observers, functools.partial(observer, name))  # type: ignore[assignment, misc]
    return model
