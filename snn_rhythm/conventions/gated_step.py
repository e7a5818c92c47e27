"""Every call style and measure goes through the gated step that is written here.

A kernel that skips pauses does not: it applies the same roles in closed form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Gated, Role, State, Stepper
from snn_rhythm.conventions import copies
from snn_rhythm.conventions.voltage import find_output_variable
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.phase import Phase
from snn_rhythm.support import private


class Observation(NamedTuple):
    """One step of one layer, after the gate. Tensors are [B, *features], and `on` broadcasts against them."""

    t: int
    input: Tensor
    on: Tensor
    output: Tensor
    state: State
    roles: dict[str, Role]

    @property
    def spikes(self) -> bool:
        """Whether the output is a spike, and not a voltage."""
        return all(self.roles[name] is Role.SPIKE for name, value in self.state.items() if value is self.output)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Observation":
        """Returns a copy with `change` applied to the output and each variable, once where they are one tensor."""
        output = change(self.output)
        state = {name: output if value is self.output else change(value) for name, value in self.state.items()}
        return self._replace(output=output, state=state)


Observer = Callable[[Observation], Observation]
"""Returns the step that it is given, or another to take its place."""


BareStep = Callable[[Phase, Tensor | None], tuple[State, Tensor, State]]
"""Takes the gate and the step that the state knew. Returns the old state, and the bare output and new state."""


def clocked_step(
    neuron: Gated, x: Tensor, carriers: list[Tensor] | None, t: int | Tensor | None, like: State, bare: BareStep
) -> tuple[Tensor, State]:
    """Reads the clock, makes the `bare` step behind the gate, and returns the output and a state that knows its step.

    Args:
        carriers: The tensors that say where the sequence stands, or None at what is certainly its start.
        t: The caller's own step, which overrides theirs.
        like: Tensors with the shape and the device of the state.
    """
    step = known = clock.step_of(carriers or ())
    is_traced = private.is_transforming()
    if t is None and carriers is not None:
        if is_traced and private.is_exporting():
            clock.require_traceable(step)
        elif step is None and not is_traced:
            step = copies.step_of_copy(neuron, carriers)
    now = clock.now(step, t)
    phase = neuron.phase_at(now, like, is_traced)
    old, output, new = bare(phase, step)
    output, new = gated_step(neuron, x, old, now, phase, output, new)
    role = neuron.adapter.role
    spikes = [name for name in new if role(neuron, name) is Role.SPIKE]
    new = clocked(new, spikes, clock.after(now, is_traced), [x, output, *old.values()])
    if t is None and not is_traced:
        copies.remember(neuron, new.values(), old.values() if step is None else None, known is not None)
    return output, new


def recorded_step(
    neuron: nn.Module, stepper: Stepper, x: Tensor, old: State, carriers: list[Tensor], t: int | Tensor | None
) -> tuple[Tensor, State]:
    """Makes a step with `stepper`, for `Adapter.intercept`, and keeps the clock as `clocked_step` does."""
    step = clock.step_of(carriers)
    is_counted = t is None and isinstance(neuron, Gated) and private.is_ordinary(x)
    with private.ignoring_torch_functions():
        if is_counted and step is None and copies.step_of_copy(neuron, carriers) is not None:  # type: ignore[arg-type]
            raise UnsupportedNeuronError("it copies a neuron's state by a route that hides the step; use detach()")
    output, new = stepper.advance(x, old, (0 if step is None else step) if t is None else t)
    if is_counted:
        with private.ignoring_torch_functions():
            copies.remember(neuron, new.values(), old.values() if step is None else None, step is not None)  # type: ignore[arg-type]
    return output, new


def gated_step(
    neuron: Any, x: Tensor, old: State, t: Any, phase: Phase, output: Tensor, state: State
) -> tuple[Tensor, State]:
    """Finishes step `t` from the state `old`, given the bare `output` and `state`: the gate, then the observers."""
    if not phase.is_open or neuron.observers:
        if not neuron.adapter.is_vetted(neuron):
            find_output_variable(neuron, x, output, state)
        output, state = neuron.adapter.hold(neuron, phase.on, old, output, state)
    for observer in neuron.observers:
        roles = {name: neuron.adapter.role(neuron, name) for name in state}
        seen = observer(Observation(int(t), x, phase.on, output, state, roles))
        output, state = seen.output, seen.state
    return output, state


def clocked(state: State, spikes: list[str], step: Any, taken: list[Tensor]) -> State:
    """Returns `state` with `step` on each variable but its `spikes`. It copies those that are `taken` elsewhere."""
    result = dict(state)
    for name in [name for name in state if name not in spikes] or spikes:
        value = state[name]
        for other in taken:
            if value is other:
                value = value.clone()
        result[name] = clock.stamp(value, step)
    return result
