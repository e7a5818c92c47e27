"""Copies of a model in which every neuron step can be watched or altered."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from snn_rhythm.adapter import Gated, Role, State
from snn_rhythm.gating import gate, reset
from snn_rhythm.registry import named_neurons
from snn_rhythm.rhythm import Rhythm
from snn_rhythm.sequential import Sequential


class Step(NamedTuple):
    """One step of one layer, after the gate. Tensors are [B, *features], and `on` broadcasts against them."""

    layer: str
    on: Tensor
    output: Tensor
    state: State
    roles: dict[str, Role]

    @property
    def spikes(self) -> bool:
        """Whether the output is a spike, and not a voltage."""
        return all(self.roles[name] is Role.SPIKE for name, value in self.state.items() if value is self.output)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Step":
        """With `change` applied to the output and each variable, once where they are the same tensor."""
        output = change(self.output)
        state = {name: output if value is self.output else change(value) for name, value in self.state.items()}
        return self._replace(output=output, state=state)


def working_copy(model: nn.Module) -> nn.Module:
    """A freshly reset copy in evaluation mode."""
    # State left by a training step is part of a graph, which deepcopy refuses.
    held = (value for module in model.modules() for value in (vars(module) | module._buffers).values())
    memo = {id(value): value.detach() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    twin = copy.deepcopy(model, memo).eval()
    reset(twin)
    return twin


def instrumented(model: nn.Module, on_step: Callable[[Step], Step]) -> nn.Module:
    """A working copy that passes every neuron step through `on_step`."""
    twin = working_copy(model)
    neurons: list[tuple[str, Any]] = list(named_neurons(twin))
    if not neurons:
        raise ValueError(f"{type(model).__name__} contains no known neuron")
    for name, neuron in neurons:
        if not isinstance(neuron, Gated):
            gate(neuron, Rhythm.always_on())
        # Every gated step ends in its adapter's `hold`, whatever the host library.
        neuron.adapter = copy.copy(neuron.adapter)
        neuron.adapter.hold = _watched_hold(name, neuron.adapter.hold, on_step)
    for module in twin.modules():
        if isinstance(module, Sequential):
            module.engine = "reference"
    return twin


def _watched_hold(layer: str, hold: Callable[..., tuple[Tensor, State]], on_step: Callable[[Step], Step]) -> Any:
    def watched(neuron: Gated, on: Tensor, *rest: Any) -> tuple[Tensor, State]:
        output, state = hold(neuron, on, *rest)
        step = on_step(Step(layer, on, output, state, {name: neuron.adapter.role(neuron, name) for name in state}))
        return step.output, step.state

    return watched
