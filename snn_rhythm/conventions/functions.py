"""For hosts that keep the state themselves, around a pure step. Their gate replaces that step and no more."""

from typing import Any

from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Gated, State, Stepper
from snn_rhythm.conventions.gated_step import clocked, clocked_step, recorded_step
from snn_rhythm.conventions.undeclared import call_in_python, is_for_python_alone
from snn_rhythm.phase import Phase
from snn_rhythm.support import private


def step_with_gate(neuron: Gated, x: Tensor, state: State) -> tuple[Tensor, State]:
    """Makes the adapter's `step` behind the gate, at the step that `state` knows. The new state knows the next."""
    if is_for_python_alone(neuron):
        return call_in_python(step_with_gate, neuron, x, state)

    def bare(phase: Phase, _: Any) -> Any:
        return state, *neuron.adapter.step(neuron, x, state, phase)

    with private.ignoring_subclasses():
        return clocked_step(neuron, x, list(state.values()), None, state, bare)


def step_with_stepper(neuron: nn.Module, stepper: Stepper, x: Tensor, state: State) -> tuple[Tensor, State]:
    """Does the same with `stepper`, for `Adapter.intercept`. The neuron may be gated or bare."""
    return recorded_step(neuron, stepper, x, state, list(state.values()), None)


def at_step(state: State, t: int | Tensor) -> State:
    """Returns a copy of `state` whose next step is `t`."""
    with private.ignoring_subclasses():
        return clocked(state, [], clock.after(clock.now(None, t - 1)), [*state.values()])


def without_step(state: State) -> State:
    """Returns the same values as plain tensors."""
    return {name: clock.plain(value) for name, value in state.items()}
