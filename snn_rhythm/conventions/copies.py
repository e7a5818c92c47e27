"""Lets the clock go on after a copy that no tensor can notice, such as `torch.tensor(mem)` or a trip through NumPy.

A gate remembers the last state that it returned. A tensor that knows no step, but holds the same values, is that state.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from snn_rhythm import clock
from snn_rhythm.adapter import Gated
from snn_rhythm.support import private

_MANY_RESTARTS = 16
_ADVICE = "Pass the step, as in lif(x, state, t=step), or cut the graph with state.detach()."


class _Last:
    """It holds the state that a gate last returned."""

    values: list[Tensor]
    step: Tensor
    start: Sequence[Tensor] = ()
    """The sequence began from this state."""
    was_handed_on: bool
    """It is true if the state before came back with its step, so that the caller is not copying at every step."""
    restarts = 0
    """So many calls in a row have been a first step."""


def remember(
    neuron: Gated, state: Iterable[Tensor], start: Iterable[Tensor] | None = None, was_handed_on: bool = True
) -> None:
    """Notes the state that `neuron` has just returned. A first step also gives the state at its `start`."""
    notes, values = neuron.phases.notes, []
    last = notes.get("last") or _Last()
    for value in state:
        if hasattr(value, "next_step"):
            values.append(value.data)
            last.step = value.next_step
    if start is None:
        last.restarts = 0
    else:
        last.start, last.restarts = [value.data for value in start], last.restarts + 1
    if values:
        last.values, last.was_handed_on, notes["last"] = values, was_handed_on, last


def forget_last_state(neuron: Gated) -> None:
    """Notes that `neuron` has been reset."""
    neuron.phases.notes.pop("last", None)


def recognise(neuron: Gated, tensors: Iterable[Tensor]) -> Tensor | None:
    """Gives the step of the last state to each of `tensors` that is surely a copy of it. Returns it if one is."""
    last = neuron.phases.notes.get("last")
    if last is None or hasattr(last.step, "was_overwritten"):
        return None
    copies = [tensor for tensor in tensors if _is_among(tensor, last.values) and not _could_be_new(tensor, last)]
    for tensor in copies:
        clock.stamp(tensor, last.step)
    return last.step if copies else None


def step_of_copy(neuron: Gated, state: list[Tensor]) -> Tensor | None:
    """Returns the step of a `state` that knows none, or None if it starts a sequence. It raises if that is unclear."""
    last = neuron.phases.notes.get("last")
    if last is None or not state:
        return None
    if (step := recognise(neuron, state)) is not None:
        return step
    if last.was_handed_on or hasattr(last.step, "was_overwritten") or neuron.rhythm.is_always_on:
        return None
    others = [tensor for tensor in state if not _shares_memory(tensor, last.start)]
    if all(_is_among(value, others) for value in last.values):
        raise RuntimeError(
            f"a gated {neuron.bare_class.__name__} cannot tell whether this state is a copy of its last one or the "
            f"start of a new sequence, since both have the same values. {_ADVICE}"
        )
    if last.restarts == _MANY_RESTARTS and any(_is_readable(tensor) and tensor.any() for tensor in state):
        warnings.warn(
            f"the rhythm of a gated {neuron.bare_class.__name__} has stayed at step 0 for {_MANY_RESTARTS} calls, "
            f"since it is not given the state that it returned. {_ADVICE}",
            stacklevel=2,
        )
    return None


def _is_among(tensor: Tensor, values: list[Tensor]) -> bool:
    alike = [value for value in values if value.shape == tensor.shape and _is_readable(value)]
    if not alike or hasattr(tensor, "next_step") or not (tensor.is_floating_point() and _is_readable(tensor)):
        return False
    return any(torch.equal(value.to(tensor), tensor) for value in alike)


def _could_be_new(tensor: Tensor, last: _Last) -> bool:
    if _shares_memory(tensor, last.values):
        return False
    starts = [value for value in last.start if value.shape in ((), tensor.shape) and _is_readable(value)]
    return not tensor.any() or any((value.to(tensor) == tensor).all() for value in starts)


def _shares_memory(tensor: Tensor, values: Sequence[Tensor]) -> bool:
    return _is_readable(tensor) and tensor.data_ptr() in [each.data_ptr() for each in values if _is_readable(each)]


def _is_readable(tensor: Tensor) -> bool:
    return private.is_ordinary(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
