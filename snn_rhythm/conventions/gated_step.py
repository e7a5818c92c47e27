"""The gated step. Every call style, engine and measure goes through it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from snn_rhythm import clock
from snn_rhythm.adapter import Role, State
from snn_rhythm.phase import Phase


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
        """With `change` applied to the output and each variable, once where they are the same tensor."""
        output = change(self.output)
        state = {name: output if value is self.output else change(value) for name, value in self.state.items()}
        return self._replace(output=output, state=state)


Observer = Callable[[Observation], Observation]
"""Returns the step that it is given, or another to take its place."""


def gated_step(
    neuron: Any, x: Tensor, old: State, t: Any, phase: Phase, output: Tensor, state: State
) -> tuple[Tensor, State]:
    """Finish step `t` from the state `old`, given the bare `output` and `state`: the gate, then the observers."""
    if not phase.is_open or neuron.observers:
        output, state = neuron.adapter.hold(neuron, phase.on, old, output, state)
    for observer in neuron.observers:
        roles = {name: neuron.adapter.role(neuron, name) for name in state}
        seen = observer(Observation(int(t), x, phase.on, output, state, roles))
        output, state = seen.output, seen.state
    return output, state


def clocked(state: State, spikes: list[str], step: Any, taken: list[Tensor]) -> State:
    """`state` with `step` on each variable but its `spikes`. Those among `taken` have other uses, and are copied."""
    result = dict(state)
    for name in [name for name in state if name not in spikes] or spikes:
        value = state[name]
        result[name] = clock.stamp(value.clone() if any(value is other for other in taken) else value, step)
    return result
