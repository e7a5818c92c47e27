"""The rule by which `gate_model` suits a rhythm to a layer. `studies.learning` measures it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.selection.flow import Layer
from snn_rhythm.selection.survey import Survey
from snn_rhythm.selection.task import Task

PAPER: dict[str, Any] = {"period": (10, 50), "duty": 0.1}

_LONGEST_FIRST = 64
"""The longest period of a first layer. Later layers go to twice that."""
_SPAN_OF_A_LABEL = 100
"""Where each step has a label, answers must come promptly, so the rhythm is at most that of so many steps."""
_CHANNELS_ON = 4
"""With fewer on at a time, a wave per channel leaves steps at which the whole layer is deaf."""


class Choice(NamedTuple):
    settings: dict[str, Any] | None
    """For `Rhythm`. None leaves the layer open."""
    reason: str


def choose(layer: Layer, found: Survey, given: Mapping[str, Any]) -> Choice:
    """For a layer that is to have a rhythm. The user's `given` settings win."""
    if layer.shape is not None and len(layer.shape) <= 2 and layer.batch_axis == len(layer.shape) - 1:
        return Choice(None, "its samples lie along its last axis, where the rhythm would go")
    if layer.steps is None or given.keys() & {"period", "duty"}:
        settings, reason = _cut_to(layer.steps, PAPER), "your settings"
    else:
        chosen, reason = _suited(layer, layer.steps, found)
        if chosen is None:
            return Choice(None, reason)
        settings = chosen
    settings = {**settings, **given}
    if layer.features is not None and len(layer.features) > 2:
        settings.setdefault("per_channel", bool(layer.features[0] * _mean_duty(settings) >= _CHANNELS_ON))
    return Choice(settings, reason)


def ladder(layer: Layer) -> dict[str, dict[str, Any]]:
    """The settings that `compare` tries beside the rule's, from the gentlest to the paper's."""
    is_first = layer.hears_input
    rungs = {
        "gentle": time_scales(1, 2 if is_first else 4),
        "moderate": time_scales(1, 4 if is_first else 16),
        "sparse": time_scales(3, 32) if is_first else time_scales(6, 64),
        "paper": PAPER,
    }
    return {name: _cut_to(layer.steps, settings) for name, settings in rungs.items()}


def time_scales(shortest: float, longest: float) -> dict[str, Any]:
    """Settings for periods spread evenly in their logarithm, with one on-step in each, or in each ten steps."""
    return {"period": (max(1, round(shortest)), round(longest)), "duty": 0.1, "spacing": "log"}


def _cut_to(steps: int | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Every neuron gets two cycles at least."""
    longest = math.inf if steps is None else max(2, steps // 2)
    return {**settings, "period": tuple(min(bound, longest) for bound in settings["period"])}


def _suited(layer: Layer, steps: int, found: Survey) -> Choice:
    gives = f"the model {'seems to give' if found.is_task_guessed else 'gives'} {found.task.value}"
    span = min(steps, _SPAN_OF_A_LABEL) if found.task is Task.STEP_LABELS else steps
    longest = min((span - 10) / 4, _LONGEST_FIRST)
    if round(longest) < 2:
        return Choice(None, f"{steps} steps are too few for a rhythm")
    if found.task.is_regression:
        return Choice(None, gives)
    if layer.lacks_gain:
        return Choice(None, "what reads its spikes cannot be given a gain")
    # Some neurons of a first layer hear every step, since nothing says how quickly the input changes.
    shortest, longest = (1, longest) if layer.hears_input else (min(span / 250, 3), 2 * longest)
    return Choice(time_scales(shortest, longest), f"{steps} steps" if span == steps else f"{steps} steps, and {gives}")


def _mean_duty(settings: Mapping[str, Any]) -> float:
    return Rhythm(1000, **{key: value for key, value in settings.items() if key != "per_channel"}).mean_duty
