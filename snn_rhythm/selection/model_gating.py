"""Putting rhythms on a whole model."""

import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from torch import nn

from snn_rhythm.adapter import Gated, bare_class_of
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.gates import Module, check_gateable, device_of, gate, layer_seed
from snn_rhythm.gating.registry import adapter_for, named_neurons
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.selection.choice import Choice, choose
from snn_rhythm.selection.survey import Layer, survey_by_example, survey_by_order
from snn_rhythm.support.text import table

Own = Mapping[str, Any] | Rhythm

_HOW_TO_CALL = """
    gate_model(net, x)                          # x is an example input
    gate_model(net, x[0], steps=25)             # where one call of net is one step
    gate_model(net, period=(10, 50), duty=0.1)  # the paper's rhythm, for long sequences"""


def gate_model(
    model: Module,
    example: Any = None,
    *,
    steps: int | None = None,
    layers: str | Iterable[str] | Mapping[str, Own] = "*",
    exclude: str | Iterable[str] = (),
    seed: int = 0,
    reset_on_wake: bool = True,
    **settings: Any,
) -> Module:
    """Give the neurons of `model` rhythms that suit it, in place, and return it. If a layer is refused, none changes.

    Args:
        model: Any module.
        example: An input for `model`, or a tuple of several. The call that is made with it leaves no trace.
        steps: The length of a sequence, where there is no example or one call of `model` is one step.
        layers: Names from `model.named_modules()`, with shell wildcards. A mapping gives each name a `Rhythm`, or
            settings of its own (`reset_on_wake` among them); of several matches the last one counts. An output
            layer stays always on, unless a name here matches output layers alone.
        exclude: Names, with wildcards, of layers to leave as they are.
        seed: Each layer draws from a seed of its own, derived from this one and its place in the model.
        reset_on_wake: As in `gate`.
        **settings: `period`, `duty`, `phase`, `min_on` and `per_channel`, as in `Rhythm`. They win over the rule.
    """
    neurons = dict(named_neurons(model))
    if not neurons:
        raise ValueError(f"{type(model).__name__} contains no known neuron; see snn_rhythm.register")
    if steps is not None and (not isinstance(steps, Integral) or steps < 1):
        raise ValueError(f"steps must be a whole number of at least 1, got {steps!r}")
    Rhythm(seed=seed, **settings)  # Refuses bad settings even where every layer overrides them.
    patterns = layers if isinstance(layers, Mapping) else {pattern: {} for pattern in _listed(layers)}
    excluded = {name for pattern in _listed(exclude) for name in _matches(pattern, neurons)}
    chosen = {name: own for key, own in patterns.items() for name in _matches(key, neurons) if name not in excluded}
    if not chosen:
        raise ValueError(f"layers and exclude leave nothing to gate; the model's neurons are {list(neurons)}")
    for name in chosen:
        try:
            check_gateable(neurons[name])
        except (UnsupportedNeuronError, ValueError) as error:
            raise type(error)(f"layer {name!r}: {error}") from None

    has_settings = bool(settings) or any(isinstance(own, Rhythm) or own for own in chosen.values())
    found = _survey(model, example, steps, has_settings, ungated=neurons.keys() - chosen.keys())
    outputs = {name for name, layer in found.items() if layer.is_output}
    groups = [set(_matches(pattern, neurons)) for pattern in patterns if pattern != "*"]
    open_outputs = outputs.difference(*(group for group in groups if group <= outputs))

    planned = {}
    for place, (name, neuron) in enumerate(neurons.items()):
        if name in chosen:
            own, layer = chosen[name], found.get(name)
            options = {"seed": layer_seed(seed, place), **settings, **({} if isinstance(own, Rhythm) else own)}
            wake = options.pop("reset_on_wake", reset_on_wake)
            if adapter_for(neuron).needs_wave_per_channel(neuron):
                options["per_channel"] = True
            planned[name] = _rhythm_for(layer, own, options, name in open_outputs), wake
    _warn_of_waste({name: rhythm for name, (rhythm, _) in planned.items()}, found)
    for name, (rhythm, wake) in planned.items():
        # With the model, where the neuron has no tensor to go by.
        gate(neurons[name], rhythm.to(device_of(model)), reset_on_wake=wake)
    return model


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matches(pattern: str, neurons: Mapping[str, nn.Module]) -> list[str]:
    matches = [name for name in neurons if fnmatchcase(name, pattern)]
    if not matches:
        raise ValueError(f"no neuron matches {pattern!r}; the model's neurons are {list(neurons)}")
    return matches


def _survey(
    model: nn.Module, example: Any, steps: int | None, has_settings: bool, ungated: set[str]
) -> dict[str, Layer]:
    if example is None:
        if steps is None and not has_settings:
            raise ValueError(f"which rhythm suits a model depends on its sequences. Call one of:{_HOW_TO_CALL}")
        found = survey_by_order(model)
    else:
        found = survey_by_example(model, example if isinstance(example, tuple) else (example,), ungated)
        if not found:
            raise ValueError(f"no neuron of {type(model).__name__} ran on the example")
    is_one_step = example is not None and all(layer.steps == 1 for layer in found.values())
    if is_one_step and steps is None and not has_settings:
        raise ValueError(f"the example ran for a single step, so the length is not known. Call one of:{_HOW_TO_CALL}")
    if steps is not None or is_one_step:
        for layer in found.values():
            layer.steps = steps
    return found


def _rhythm_for(layer: Layer | None, own: Own, options: dict[str, Any], is_open_output: bool) -> Rhythm:
    if is_open_output:
        choice = Choice(None, "the output layer")
    elif isinstance(own, Rhythm):
        if layer is not None and layer.features is not None:
            own.fit(layer.features)
        return own
    else:
        Rhythm(**options)
        choice = Choice(None, "it did not run on the example") if layer is None else choose(layer, options)
    rhythm = Rhythm(**options).open() if choice.settings is None else Rhythm(**choice.settings)
    if layer is not None and layer.features is not None:
        rhythm.fit(layer.features)
    rhythm.reason = choice.reason
    return rhythm


def _warn_of_waste(rhythms: Mapping[str, Rhythm], found: Mapping[str, Layer]) -> None:
    for name, rhythm in rhythms.items():
        layer = found.get(name)
        if layer is not None and layer.steps is not None:
            features = layer.features or (layer.width and (layer.width,))
            if count := rhythm.never_on(layer.steps, features or None):
                among = "" if features or rhythm.size else " in 1000"
                warnings.warn(
                    f"layer {name!r}: {count} neurons{among} are never on within {layer.steps} steps. "
                    "Shorten the period, or leave it to gate_model.",
                    stacklevel=3,
                )
    if all(rhythm.reason and rhythm.reason != "your settings" and rhythm.is_always_on for rhythm in rhythms.values()):
        reasons = "; ".join(f"{name!r}: {rhythm.reason}" for name, rhythm in rhythms.items())
        warnings.warn(
            f"every layer was left always on ({reasons}). To gate one anyway, name it in layers= and give a duty.",
            stacklevel=3,
        )


def summary(model: nn.Module) -> str:
    """A table of the model's neuron layers, their rhythms, and why `gate_model` chose them."""
    rows = [("layer", "neuron", "rhythm", "why")]
    for name, neuron in named_neurons(model):
        rhythm, reason = "not gated", ""
        if isinstance(neuron, Gated):
            rhythm = neuron.rhythm.extra_repr() + ("" if neuron.reset_on_wake else ", reset_on_wake=False")
            reason = neuron.rhythm.reason
        rows.append((name or "(model)", bare_class_of(neuron).__name__, rhythm, reason))
    return table(rows)
