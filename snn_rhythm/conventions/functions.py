"""For hosts that keep the state themselves, around a pure step. Their gate replaces that step and no more."""

from torch import Tensor

from snn_rhythm import clock
from snn_rhythm.adapter import Gated, Role, State
from snn_rhythm.conventions.gated_step import clocked, gated_step
from snn_rhythm.support import private


def step_with_gate(neuron: Gated, x: Tensor, state: State) -> tuple[Tensor, State]:
    """The adapter's `step`, gated, at the step that `state` knows. The new state knows the next one."""
    adapter = neuron.adapter
    with private.ignoring_subclasses():
        step = clock.step_of(state.values())
        if private.is_exporting():
            clock.require_traceable(step)
        now = clock.now(step, None)
        phase = neuron.phase_at(now, state)
        output, new = gated_step(neuron, x, state, now, phase, *adapter.step(neuron, x, state, phase))
        spikes = [name for name in new if adapter.role(neuron, name) is Role.SPIKE]
        return output, clocked(new, spikes, clock.after(now), [x, output, *state.values()])


def at_step(state: State, t: int | Tensor) -> State:
    """A copy of `state` whose next step is `t`."""
    with private.ignoring_subclasses():
        return clocked(state, [], clock.after(clock.now(None, t - 1)), [*state.values()])


def without_step(state: State) -> State:
    """The same values as plain tensors."""
    return {name: clock.plain(value) for name, value in state.items()}
