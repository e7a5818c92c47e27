"""One layer of a `Sequential`, as the engines see it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Adapter, State
from snn_rhythm.layers import StateOf
from snn_rhythm.registry import adapter_for, is_neuron


@dataclass(frozen=True)
class Stage:
    name: str
    layer: Any
    """An `nn.Module`."""
    adapter: Adapter | None = None
    """None unless the layer is a neuron."""
    variable: str | None = None
    """The state variable that is passed on, if not the neuron's own output."""

    @classmethod
    def of(cls, name: str, layer: nn.Module) -> "Stage":
        if isinstance(layer, StateOf):
            return cls(name, layer.neuron, adapter_for(layer.neuron), layer.variable)
        return cls(name, layer, adapter_for(layer) if is_neuron(layer) else None)

    def starting_state(self, x: Tensor, carried: State | None) -> State:
        """A neuron's state before a chunk whose steps are shaped like `x`."""
        assert self.adapter is not None
        fresh = self.adapter.initial_state(self.layer, x)
        if self.variable is not None and self.variable not in fresh:
            raise ValueError(f"layer {self.name} has no state variable {self.variable!r}, only {list(fresh)}")
        if carried is None:
            return fresh
        expected, found = ({name: tuple(value.shape) for name, value in state.items()} for state in (fresh, carried))
        if expected != found:
            raise ValueError(f"the state of layer {self.name} does not fit the input: expected {expected}, got {found}")
        return {name: carried[name] for name in fresh}


def has_hooks(module: nn.Module) -> bool:
    """Whether anything listens to calls of `module` or its submodules, so that no call may be skipped."""
    return any(
        part._forward_hooks
        or part._forward_pre_hooks
        or part._backward_hooks
        or part._backward_pre_hooks
        or getattr(part, "observers", ())
        for part in module.modules()
    )


def is_autocast(device: torch.device) -> bool:
    """Whether mixed precision is in force on `device`."""
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
