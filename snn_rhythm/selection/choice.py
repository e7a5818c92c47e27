"""The rule by which `gate_model` suits a rhythm to a layer. `studies.learning` measures it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from snn_rhythm.selection.survey import Layer

_FEWEST_STEPS, _LONG = 4, 150
_THIN = 16
"""Input values per step."""
_IMAGE, _BRIEF = 256, 50
"""At least so many values per step, for at most so many steps: one image, shown or coded again and again."""
_CHANNELS_ON = 4
"""With fewer on at a time, a wave per channel leaves steps at which the whole layer is deaf."""

_SPARSE: dict[str, Any] = {"period": (10, 50), "duty": 0.1}
_SHORT_PERIODS = (4, 12)


class Choice(NamedTuple):
    settings: dict[str, Any] | None
    """For `Rhythm`. None leaves the layer open."""
    reason: str


def choose(layer: Layer, given: Mapping[str, Any]) -> Choice:
    """For a layer that is to have a rhythm. The user's `given` settings win."""
    if layer.steps is None:
        return Choice({**_SPARSE, **given}, "your settings")
    chosen, reason = Choice(_SPARSE, "your settings")
    if "duty" not in given:
        chosen, reason = _suited(layer, layer.steps, may_stay_open="period" not in given)
    if chosen is None:
        return Choice(None, reason)
    # Every neuron gets two cycles at least.
    longest = max(2, layer.steps // 2)
    settings = {**chosen, "period": tuple(min(bound, longest) for bound in chosen["period"]), **given}
    if layer.features is not None and len(layer.features) > 2:
        settings.setdefault("per_channel", bool(layer.features[0] * np.mean(settings["duty"]) >= _CHANNELS_ON))
    return Choice(settings, reason)


def _suited(layer: Layer, steps: int, may_stay_open: bool) -> Choice:
    def gentle(low: float, high: float, reason: str) -> Choice:
        return Choice({"period": _SHORT_PERIODS, "duty": (low, high)}, reason)

    is_thin = layer.values_per_step is not None and layer.values_per_step <= _THIN and not layer.has_events
    if steps < _FEWEST_STEPS and may_stay_open:
        return Choice(None, f"{steps} steps are too few for a rhythm")
    if steps >= _LONG and (is_thin or layer.has_still_input):
        return Choice(_SPARSE, f"{steps} steps that each say little")
    if layer.has_still_input:
        return gentle(0.3, 1.0, f"a still input for {steps} steps")
    if not layer.hears_input:
        return gentle(0.3, 0.75, f"{steps} steps that each say much")
    if may_stay_open and not ((layer.values_per_step or 0) >= _IMAGE and steps <= _BRIEF):
        return Choice(None, "a first layer must hear every step of this input")
    return gentle(0.5, 1.0, "a first layer must hear most steps of this input")
