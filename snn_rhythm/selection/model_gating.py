"""Putting rhythms on a whole model."""

import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from snn_rhythm.adapter import Gated, bare_class_of
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.frontends.compiling import uncompiled
from snn_rhythm.gating.gain import follow_state_dicts, gains_of
from snn_rhythm.gating.gates import Module, check_gateable, device_of, gate, layer_seed
from snn_rhythm.gating.registry import adapter_for, named_neurons
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.selection.choice import Choice, choose
from snn_rhythm.selection.flow import Layer
from snn_rhythm.selection.gains import add_gains
from snn_rhythm.selection.survey import Survey, survey_by_example, survey_by_order
from snn_rhythm.support.text import table

Own = Mapping[str, Any] | Rhythm

_HOW_TO_CALL = """
    gate_model(net, x)                          # x is an example input
    gate_model(net, x[0], steps=25)             # where one call of net is one step
    gate_model(net, period=(10, 50), duty=0.1)  # the paper's rhythm, for long sequences"""

_HOW_TO_REGISTER = """
If its dynamics are written inside the loop, move one step of them into a module, and name the state:

    @snn_rhythm.register(state={"spk": "spike", "mem": "held"})
    class LIF(nn.Module):
        def forward(self, x, spk, mem):
            mem = 0.9 * mem * (1 - spk) + x
            return spike_function(mem - 1), mem

Give each layer an object of its own, self.lif = LIF(), and call it in the loop: spk, mem = self.lif(x, spk, mem)."""


class NoRhythmWarning(UserWarning):
    """`gate_model` found no layer that it could gate without risk."""


def gate_model(
    model: Module,
    example: Any = None,
    *,
    target: Any = None,
    gain: bool = True,
    steps: int | None = None,
    layers: str | Iterable[str] | Mapping[str, Own] = "*",
    exclude: str | Iterable[str] = (),
    seed: int = 0,
    reset_on_wake: bool = True,
    **settings: Any,
) -> Module:
    """Give the neurons of `model` rhythms that suit it, in place, and return it. If a layer is refused, none changes.

    Gate a model before you train it: weights that were learned without a rhythm do not suit one.

    Args:
        model: Any module.
        example: An input for `model`, or a tuple of several. The call that is made with it leaves no trace.
        target: What the loss compares the example's result with. It tells a value for each step, which a rhythm
            would spoil, from one for each sample. Without it that is guessed from the result.
        gain: Whether weights that read a gated layer count 1 / (its mean duty) times. It needs an example.
        steps: The length of a sequence, where there is no example or one call of `model` is one step.
        layers: Names from `model.named_modules()`, with shell wildcards. A mapping gives each name a `Rhythm`, or
            settings of its own (`reset_on_wake` among them); of several matches the last one counts. An output
            layer stays always on, unless a name here matches output layers alone.
        exclude: Names, with wildcards, of layers to leave as they are.
        seed: Each layer draws from a seed of its own, derived from this one and its place in the model.
        reset_on_wake: As in `gate`.
        **settings: `period`, `duty`, `phase`, `min_on`, `per_channel` and `spacing`, as in `Rhythm`. They win
            over the rule.
    """
    plain = uncompiled(model)
    neurons = known_neurons(plain)
    if not isinstance(gain, bool):
        raise TypeError(f"gain must be True or False, got {gain!r}")
    if target is not None and example is None:
        raise ValueError("target= is compared with the result of an example: call gate_model(net, x, target=y)")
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
    found = survey(plain, example, steps, target, has_settings, ungated=neurons.keys() - chosen.keys())
    outputs = {name for name, layer in found.layers.items() if layer.is_output}
    groups = [set(_matches(pattern, neurons)) for pattern in patterns if pattern != "*"]
    open_outputs = outputs.difference(*(group for group in groups if group <= outputs))

    rhythms, wakes, declined = {}, {}, {}
    for place, (name, neuron) in enumerate(neurons.items()):
        if name in chosen:
            own, layer = chosen[name], found.layers.get(name)
            options = {"seed": layer_seed(seed, place), **settings, **({} if isinstance(own, Rhythm) else own)}
            wakes[name] = options.pop("reset_on_wake", reset_on_wake)
            if adapter_for(neuron).needs_wave_per_channel(neuron):
                options["per_channel"] = True
            if isinstance(own, Rhythm) and name not in open_outputs:
                rhythms[name] = _fitted(own, layer)
                continue
            choice = _choice_for(layer, found, options, name in open_outputs)
            rhythms[name] = _rhythm_for(choice, layer, options)
            if choice.settings is None:
                declined[name] = choice.reason
    _warn_of_waste(rhythms, found.layers)
    if declined.keys() == rhythms.keys():
        _warn_of_no_rhythm(declined, found)
    for name, rhythm in rhythms.items():
        # With the model, where the neuron has no tensor to go by.
        gate(neurons[name], rhythm.to(device_of(plain)), reset_on_wake=wakes[name])
    if gain:
        add_gains(plain, found, rhythms)
    follow_state_dicts(plain)
    return model


def known_neurons(model: nn.Module) -> dict[str, nn.Module]:
    """The model's neuron layers, by name. If there are none, the error shows how to declare one."""
    neurons = dict(named_neurons(model))
    if not neurons:
        raise ValueError(f"{type(model).__name__} contains no known neuron.{_HOW_TO_REGISTER}")
    return neurons


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matches(pattern: str, neurons: Mapping[str, nn.Module]) -> list[str]:
    matches = [name for name in neurons if fnmatchcase(name, pattern)]
    if not matches:
        raise ValueError(f"no neuron matches {pattern!r}; the model's neurons are {list(neurons)}")
    return matches


def survey(
    model: nn.Module, example: Any, steps: int | None, target: Any, has_settings: bool, ungated: set[str]
) -> Survey:
    """Raises unless the length of a sequence is known, or the user's settings make it unnecessary."""
    if example is None:
        if steps is None and not has_settings:
            raise ValueError(f"which rhythm suits a model depends on its sequences. Call one of:{_HOW_TO_CALL}")
        found = survey_by_order(model)
        for layer in found.layers.values():
            layer.steps = steps
        return found
    found = survey_by_example(model, example, steps=steps, target=target, ungated=ungated)
    if not has_settings and any(layer.steps is None for layer in found.layers.values()):
        raise ValueError(f"the example ran for a single step, so the length is not known. Call one of:{_HOW_TO_CALL}")
    return found


def _choice_for(layer: Layer | None, found: Survey, options: dict[str, Any], is_open_output: bool) -> Choice:
    Rhythm(**options)  # Refuses bad settings before the rule reads them.
    if is_open_output:
        return Choice(None, "the output layer")
    return Choice(None, "it did not run on the example") if layer is None else choose(layer, found, options)


def _rhythm_for(choice: Choice, layer: Layer | None, options: dict[str, Any]) -> Rhythm:
    if choice.settings is None:
        rhythm = Rhythm(**options).open()
    elif layer is not None and layer.batch_axis and layer.features:
        size = [1 if axis == layer.batch_axis else length for axis, length in enumerate(layer.features, 1)]
        rhythm = Rhythm(size, **choice.settings)
    else:
        rhythm = Rhythm(**choice.settings)
    rhythm.reason = choice.reason
    return _fitted(rhythm, layer)


def _fitted(rhythm: Rhythm, layer: Layer | None) -> Rhythm:
    if layer is not None and layer.features is not None:
        rhythm.fit(layer.features)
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


def _warn_of_no_rhythm(reasons: Mapping[str, str], found: Survey) -> None:
    listed = "; ".join(f"{name!r}: {reason}" for name, reason in reasons.items())
    is_doubtful = found.is_task_guessed and found.task.is_regression
    advice = "If it is a classifier, pass its labels as target=. " if is_doubtful else ""
    warnings.warn(
        f"every layer was left always on ({listed}). {advice}snn_rhythm.compare tries rhythms on your data. "
        "To gate a layer anyway, name it in layers= and give a duty.",
        NoRhythmWarning,
        stacklevel=3,
    )


def summary(model: nn.Module) -> str:
    """A table of the model's neuron layers, their rhythms and why `gate_model` chose them, and one of its gains."""
    rows = [("layer", "neuron", "rhythm", "why")]
    for name, neuron in named_neurons(model):
        rhythm, reason = "not gated", ""
        if isinstance(neuron, Gated):
            rhythm = neuron.rhythm.extra_repr() + ("" if neuron.reset_on_wake else ", reset_on_wake=False")
            reason = neuron.rhythm.reason
        rows.append((name or "(model)", bare_class_of(neuron).__name__, rhythm, reason))
    gains = [(name, _factors(gain)) for name, gain in gains_of(model).items()]
    return table(rows) + (f"\n\n{table([('weight', 'gain'), *gains])}" if gains else "")


def _factors(gain: Tensor) -> str:
    """One number, or one for each part of a concatenated input."""
    return ", ".join(f"{factor:.3g}" for factor in gain.flatten().float().unique_consecutive().tolist())
