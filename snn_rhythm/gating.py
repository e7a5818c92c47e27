"""Putting rhythms on neurons and models, and taking them off."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

import numpy as np
from torch import nn

from snn_rhythm.adapter import Gated, bare_class_of, gated_class
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.registry import adapter_for, named_neurons
from snn_rhythm.rhythm import Rhythm

Module = TypeVar("Module", bound=nn.Module)

_GATE_ATTRIBUTES = ("rhythm", "adapter", "reset_on_wake")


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
    _check_gateable(neuron)
    adapter = adapter_for(neuron)
    tensor = next(neuron.parameters(), next(neuron.buffers(), None))
    gated: Any = neuron
    gated.__class__ = gated_class(gated.__class__, cast(type, adapter.mixin))
    gated.adapter, gated.reset_on_wake = adapter, reset_on_wake
    gated.rhythm = rhythm if tensor is None else rhythm.to(tensor.device)
    gated.on_gate()
    return neuron


def gate_model(
    model: Module,
    *,
    layers: str | Iterable[str] | Mapping[str, Mapping[str, Any] | Rhythm] = "*",
    seed: int = 0,
    reset_on_wake: bool = True,
    **settings: Any,
) -> Module:
    """Gate the neurons of `model` in place, and return it. If any layer is refused, none is changed.

    Args:
        model: Any module.
        layers: Names from `model.named_modules()`, with shell wildcards. A mapping gives each name a `Rhythm`, or
            settings of its own (`reset_on_wake` among them); of several matches the last one counts.
        seed: Each layer draws from a seed of its own, derived from this one and its place in the model.
        reset_on_wake: As in `gate`.
        **settings: `period`, `duty`, `phase`, `min_on` and `per_channel`, as in `Rhythm`.
    """
    if not isinstance(layers, Mapping):
        layers = {pattern: {} for pattern in ([layers] if isinstance(layers, str) else layers)}
    neurons = dict(named_neurons(model))
    if not neurons:
        raise ValueError(f"{type(model).__name__} contains no known neuron; see snn_rhythm.register")
    chosen: dict[str, Mapping[str, Any] | Rhythm] = {}
    for pattern, own in layers.items():
        matches = [name for name in neurons if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"no neuron matches {pattern!r}; the model's neurons are {list(neurons)}")
        chosen |= dict.fromkeys(matches, own)
    if not chosen:
        raise ValueError(f"layers is empty; the model's neurons are {list(neurons)}")
    Rhythm(seed=seed, **settings)  # Refuses bad settings even where every layer overrides them.

    planned = []
    for place, (name, neuron) in enumerate(neurons.items()):
        if name not in chosen:
            continue
        try:
            _check_gateable(neuron)
        except (UnsupportedNeuronError, ValueError) as error:
            raise type(error)(f"layer {name!r}: {error}") from None
        own = chosen[name]
        if isinstance(own, Rhythm):
            planned.append((neuron, own, reset_on_wake))
        else:
            options = {"seed": layer_seed(seed, place), **settings, **own}
            wake = options.pop("reset_on_wake", reset_on_wake)
            planned.append((neuron, Rhythm(**options), wake))
    for neuron, rhythm, wake in planned:
        gate(neuron, rhythm, reset_on_wake=wake)
    return model


def layer_seed(seed: int, place: int) -> int:
    """A seed for one layer, unrelated to those of other layers and of neighbouring seeds."""
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])


def ungate(model: Module) -> Module:
    """Remove every rhythm from `model`, or from one neuron, in place, and return it."""
    for neuron in [module for module in model.modules() if isinstance(module, Gated)]:
        neuron.on_ungate()
        for name in _GATE_ATTRIBUTES:
            delattr(neuron, name)
        neuron.__class__ = neuron.bare_class  # type: ignore[assignment]
    return model


def reset(model: nn.Module) -> None:
    """Clear the state and the clock of every neuron in `model`, at any depth, and of no other model."""
    for _, neuron in named_neurons(model):
        try:
            adapter = adapter_for(neuron)
        except UnsupportedNeuronError:
            continue  # Such layers take whole sequences, and keep nothing between calls.
        adapter.reset(neuron)


def summary(model: nn.Module) -> str:
    """A table of the model's neuron layers and their rhythms."""
    rows = [("layer", "neuron", "rhythm")]
    for name, neuron in named_neurons(model):
        rhythm = "not gated"
        if isinstance(neuron, Gated):
            rhythm = neuron.rhythm.extra_repr() + ("" if neuron.reset_on_wake else ", reset_on_wake=False")
        rows.append((name or "(model)", bare_class_of(neuron).__name__, rhythm))
    return table(rows)


def table(rows: Iterable[tuple[str, ...]]) -> str:
    """Rows of text as left-aligned columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _check_gateable(neuron: nn.Module) -> None:
    if isinstance(neuron, Gated):
        raise ValueError(f"this {neuron.bare_class.__name__} is already gated; snn_rhythm.ungate removes its rhythm")
    adapter_for(neuron).check(neuron)
    for name in (*_GATE_ATTRIBUTES, "clock"):
        if hasattr(neuron, name):
            raise UnsupportedNeuronError(f"{type(neuron).__name__} has an attribute {name!r}, which the gate needs")
