"""What the library must know about a neuron class, and the one rule that gates them all."""

import enum
import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.rhythm import Rhythm

State = dict[str, Tensor]


class Role(enum.Enum):
    """What a state variable does while its neuron is off."""

    HELD = "held"
    """Keeps its value, bit for bit."""
    FREE = "free"
    """Goes on following the neuron's equations."""
    SPIKE = "spike"
    """Is the emitted spike, and so becomes zero."""


class Phase(NamedTuple):
    """The gate at one step, as bool tensors that broadcast against the state."""

    on: Tensor
    may_reset: Tensor | None
    """Under `reset_on_wake=False`, false where a neuron has just woken and skips its delayed reset. Else None."""


class Adapter(ABC):
    """Presents a neuron class as a function from an input and a state to an output and a state.

    Inputs are one step, [B, ...]. A state maps names to tensors of one shape, [B, *features]. Most adapters
    extend one of the two calling conventions in `snn_rhythm.conventions`.
    """

    mixin: type["Gated"]
    """Placed ahead of the neuron's class when it is gated; its `forward` has the bare neuron's signature."""

    @abstractmethod
    def role(self, neuron: nn.Module, name: str) -> Role:
        """The role of one state variable."""

    @abstractmethod
    def initial_state(self, neuron: nn.Module, x: Tensor) -> State:
        """The state before the first step of inputs shaped like `x`."""

    @abstractmethod
    def step(self, neuron: nn.Module, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        """One step of the bare dynamics, with nothing held. Changes neither `neuron` nor `state`."""

    @abstractmethod
    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int) -> tuple[Tensor, State]:
        """Step `t` through the module's own `__call__`, with its hooks and, if it has one, its gate."""

    def check(self, neuron: nn.Module) -> None:  # noqa: B027
        """Raise `UnsupportedNeuronError` if this instance cannot be gated."""

    def reset(self, neuron: nn.Module) -> None:  # noqa: B027
        """Clear what the module remembers between calls, the clock included."""

    def hold(self, neuron: nn.Module, on: Tensor, old: State, output: Tensor, new: State) -> tuple[Tensor, State]:
        """Gate the result of a bare step. An output that is itself a state variable follows that variable."""
        # Selecting, where multiplying by the mask would turn a discarded infinity into NaN.
        gated_output, state = torch.where(on, output, 0), {}
        for name, value in new.items():
            role = self.role(neuron, name)
            if role is Role.SPIKE:
                state[name] = gated_output if value is output else torch.where(on, value, 0)
            else:
                state[name] = torch.where(on, value, old[name]) if role is Role.HELD else value
        for name, value in new.items():
            if value is output:
                return state[name], state
        return gated_output, state


class Gated(nn.Module):
    """A neuron with a rhythm. `gate` mixes a subclass of this into the neuron's own class."""

    adapter: Adapter
    bare_class: type[nn.Module]
    rhythm: Rhythm
    reset_on_wake: bool

    def on_gate(self) -> None:
        """Runs once the neuron has been gated."""

    def on_ungate(self) -> None:
        """Undoes `on_gate`."""

    def phase_at(self, t: int | Tensor, state: State) -> Phase:
        """The gate at step `t`, for a layer shaped like `state`."""
        _refuse_nir_export()
        shape = self.rhythm.fit(features_of(state))
        may_reset = None if self.reset_on_wake else (self.rhythm.at(t - 1) | (t == 0)).view(shape)
        return Phase(self.rhythm.at(t).view(shape), may_reset)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The generated class has no importable name, so it is rebuilt from the two that do.
        return _blank_gated, (self.bare_class, self.adapter.mixin), self.__getstate__()


@functools.cache
def gated_class(bare: type, mixin: type) -> type[Gated]:
    """The class that instances of `bare` take on when they are gated."""
    return type(f"Gated{bare.__name__}", (mixin, bare), {"bare_class": bare, "__module__": "snn_rhythm"})


def _blank_gated(bare: type, mixin: type) -> Gated:
    return object.__new__(gated_class(bare, mixin))


def bare_class_of(module: nn.Module) -> type[nn.Module]:
    """The module's class as it was before gating."""
    return module.bare_class if isinstance(module, Gated) else type(module)


def features_of(state: State) -> tuple[int, ...]:
    """The layer's shape without the batch. One-dimensional state has no batch axis."""
    shape = tuple(next(iter(state.values())).shape)
    return shape[1:] if len(shape) > 1 else shape


def _refuse_nir_export() -> None:
    # nirtorch finds a model's graph by running it with Module.__call__ replaced. Exporters then go by isinstance,
    # and would write a gated neuron out as a plain one.
    if not torch.compiler.is_compiling() and nn.Module.__call__.__module__.startswith("nirtorch"):
        raise UnsupportedNeuronError(
            "NIR has no node for a rhythm, so the exported model would behave differently. "
            "To export the neurons without their rhythms, call snn_rhythm.ungate(model) first."
        )
