"""One layer of a `Sequential`, as the engines see it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Adapter, State
from snn_rhythm.gating.registry import adapter_for, is_neuron
from snn_rhythm.sequence.layers import StateOf
from snn_rhythm.support import private

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Stage:
    name: str
    layer: Any
    """An `nn.Module`."""
    adapter: Adapter | None = None
    """None unless the layer is a neuron."""
    variables: tuple[str, ...] = ()
    """The state variables that are passed on, if not just the neuron's own output."""

    @classmethod
    def of(cls, name: str, layer: nn.Module) -> "Stage":
        if isinstance(layer, StateOf):
            return cls(name, layer.neuron, adapter_for(layer.neuron), layer.variables)
        return cls(name, layer, adapter_for(layer) if is_neuron(layer) else None)

    def accepted(self, x: Tensor) -> Tensor:
        """Event counts and flags become real numbers where they meet weights or neurons."""
        if x.is_floating_point() or x.is_complex():
            return x
        if self.adapter is not None:
            return x.to(torch.get_default_dtype())
        return x.to(self.layer.weight.dtype) if isinstance(self.layer, _WEIGHTED) else x

    def passed_on(self, state: State) -> list[str | None]:
        """The state variables that the next layer gets. None is the output, which "spk" names in any neuron."""
        for name in self.variables:
            if name not in state and name != "spk":
                raise ValueError(f"layer {self.name} has no state variable {name!r}, only {list(state)}")
        return [name if name in state else None for name in self.variables] or [None]

    def starting_state(self, x: Tensor, carried: State | None) -> State:
        """A neuron's state before a chunk whose steps are shaped like `x`."""
        assert self.adapter is not None
        if carried is not None and private.is_exporting():  # `torch.export` trips over constants that nothing uses.
            return carried
        fresh = self.adapter.initial_state(self.layer, x)
        self.passed_on(fresh)
        if carried is None:
            return fresh
        expected, found = ({name: tuple(value.shape) for name, value in state.items()} for state in (fresh, carried))
        if expected != found:
            raise ValueError(f"the state of layer {self.name} does not fit the input: expected {expected}, got {found}")
        return {name: carried[name] for name in fresh}


def has_hooks(module: nn.Module) -> bool:
    """Whether anything listens to calls of `module` or its submodules, so that no call may be skipped."""
    return any(private.has_own_hooks(part) or getattr(part, "observers", ()) for part in module.modules())
