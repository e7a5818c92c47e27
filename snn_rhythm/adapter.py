"""What the library must know about a neuron class, and the one rule that gates them all."""

import enum
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.phase import Phase, PhaseTable, phase_of
from snn_rhythm.rhythms import exact
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support import private

State = dict[str, Tensor]

_LARGE = 4096


class Role(enum.Enum):
    """What a state variable does while its neuron is off."""

    HELD = "held"
    """Keeps its value, bit for bit."""
    FREE = "free"
    """Goes on following the neuron's equations."""
    SPIKE = "spike"
    """Is the emitted spike, and so becomes zero."""


class Stepper(Protocol):
    """`compile` lends this to an adapter while it records a call."""

    def advance(self, x: Tensor, state: State, t: int | Tensor | None = None) -> tuple[Tensor, State]:
        """Make and record one step, from variables that all have the full shape. `t` overrides the state's step."""

    def rehearse(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` without recording it."""


class Adapter(ABC):
    """Presents a neuron class as a function from an input and a state to an output and a state.

    Inputs are one step, [B, ...]. A state maps names to tensors of one shape, [B, *features]. Most adapters
    extend one of the calling conventions in `snn_rhythm.conventions`.
    """

    mixin: type["Gated"]
    """Placed ahead of the neuron's class when it is gated; its `forward` has the bare neuron's signature."""
    caches: tuple[str, ...] = ()
    """The host's `module.variable` or `Class.attribute` that no step reads. A change to one needs no new plan."""

    @abstractmethod
    def role(self, neuron: nn.Module, name: str) -> Role:
        """Return the role of one state variable."""

    @abstractmethod
    def initial_state(self, neuron: nn.Module, x: Tensor) -> State:
        """Return the state before the first step of inputs shaped like `x`."""

    @abstractmethod
    def step(self, neuron: nn.Module, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        """Make one step of the bare dynamics, with nothing held. Change neither `neuron` nor `state`."""

    @abstractmethod
    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int | Tensor) -> tuple[Tensor, State]:
        """Step `t` through the module's own `__call__`, with its hooks and, if it has one, its gate."""

    def check(self, neuron: nn.Module) -> None:  # noqa: B027
        """Raise `UnsupportedNeuronError` if this instance cannot be gated."""

    def reset(self, neuron: nn.Module) -> None:  # noqa: B027
        """Clear what the module remembers between calls, the clock included."""

    def intercept(self, neuron: nn.Module, stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `neuron.forward(*args, **kwargs)`, making each step with `stepper`. It lets `compile` fuse."""
        raise UnsupportedNeuronError(f"the adapter of {bare_class_of(neuron).__name__} has no `intercept`")

    def read(self, neuron: nn.Module) -> State:
        """Return the state that the module holds now. A `Sequential` needs it for a neuron inside another layer."""
        raise UnsupportedNeuronError(f"a {bare_class_of(neuron).__name__} does not keep its state")

    def write(self, neuron: nn.Module, state: State) -> None:
        """Put `state` on the module."""
        raise UnsupportedNeuronError(f"a {bare_class_of(neuron).__name__} does not keep its state")

    def is_vetted(self, neuron: nn.Module) -> bool:
        """Say whether the class is known to keep no undeclared state and to change none in place."""
        return False

    def output_variable(self, neuron: nn.Module) -> str | None:
        """Name the variable of which the output is a copy, if any. The gate finds it for a class that is not vetted."""
        return neuron.phases.notes.get("output") if isinstance(neuron, Gated) else None

    def feeds_back(self, neuron: nn.Module, name: str) -> bool:
        """Say whether a spike variable is known to serve only recurrence, and so never to owe a reset after a pause."""
        return self.is_vetted(neuron)

    def needs_wave_per_channel(self, neuron: nn.Module) -> bool:
        """Say whether the output and the state differ in shape beyond their channels."""
        return False

    def isolating(self, neurons: Iterable[nn.Module]) -> AbstractContextManager[None]:
        """Return a context in which the host's process-wide resets reach no neuron but these."""
        return nullcontext()

    def hold(self, neuron: nn.Module, on: Tensor, old: State, output: Tensor, new: State) -> tuple[Tensor, State]:
        """Gate the result of a bare step. An output that is a state variable, or a copy of one, follows it."""
        # Arithmetic is several times as quick as a selection, but would turn a discarded infinity into NaN.
        is_plain = self.is_vetted(neuron) and not getattr(neuron, "observers", ())
        share = _share(on, output.dtype) if is_plain else None
        may_mix = hasattr(on, "share") and is_plain and output.numel() >= _LARGE and private.has_no_modes()
        state, gated_output = {}, None
        for name, value in new.items():
            state[name] = _gated(self.role(neuron, name), on, share, may_mix, value, old[name])
            if value is output and gated_output is None:
                gated_output = state[name]
        if gated_output is not None:
            return gated_output, state
        source = self.output_variable(neuron)
        if source is None:
            return _gated(Role.SPIKE, on, share, False, output, output), state
        if new[source].requires_grad == output.requires_grad:
            return state[source], state
        return _gated(self.role(neuron, source), on, share, False, output, old[source]), state


class StatefulLayer:
    """Describes a host's layers that keep state between calls, such as filters, delays and dropout with one mask."""

    def reset(self, layer: nn.Module) -> None:
        """Clear what the layer remembers, as its host does between sequences."""

    def stepping(self, layer: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which a call of the layer is one step, or raise `UnsupportedNeuronError`."""
        return nullcontext()


def _share(on: Any, dtype: torch.dtype) -> Tensor:
    return on.share if hasattr(on, "share") and on.share.dtype is dtype else on.to(dtype)


def _gated(role: Role, on: Tensor, share: Any, may_mix: bool, new: Tensor, old: Tensor) -> Tensor:
    if role is Role.HELD:
        if may_mix and new.dtype is old.dtype is share.dtype:
            mixed = torch.lerp(old, new, share)
            if math.isfinite(mixed.data.sum().item()):  # Then it is exact, at weights of 0 and 1.
                return mixed
        return torch.where(on, new, old)
    if role is Role.FREE:
        return new
    return torch.where(on, new, 0) if share is None else new * share


class Gated(nn.Module):
    """A neuron with a rhythm. `gate` mixes a subclass of this into the neuron's own class."""

    adapter: Adapter
    bare_class: type[nn.Module]
    rhythm: Rhythm
    reset_on_wake: bool
    phases: PhaseTable
    observers: tuple[Callable[..., Any], ...] = ()

    def on_gate(self) -> None:
        """Runs once the neuron has been gated."""

    def on_ungate(self) -> None:
        """Undoes `on_gate`."""

    def phase_at(self, t: int | Tensor, state: State, may_be_traced: bool = True) -> Phase:
        """Return the gate at step `t`, for the shape and the device of `state`."""
        rhythm, first = private.children_of(self)["rhythm"], next(iter(state.values()))
        features = features_of(state)
        if may_be_traced and private.is_transforming():
            private.admit_thin_subclasses()
            return phase_of(rhythm, t, rhythm.fit(features), self.reset_on_wake, first.device)
        return self.phases.at(rhythm, int(t), features, self.reset_on_wake, first.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "reset_on_wake"] = exact.for_state_dict(torch.tensor(self.reset_on_wake, device="cpu"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (key := prefix + "reset_on_wake") in state_dict:
            self.reset_on_wake = bool(exact.from_state_dict(key, state_dict.pop(key)))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"phases": PhaseTable()})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The generated class has no importable name, so it is rebuilt from the two that do.
        return _blank_gated, (self.bare_class, self.adapter.mixin), self.__getstate__()


@functools.cache
def gated_class(bare: type, mixin: type) -> type[Gated]:
    """Return the class that instances of `bare` take on when they are gated."""
    return type(f"Gated{bare.__name__}", (mixin, bare), {"bare_class": bare, "__module__": "snn_rhythm"})


def _blank_gated(bare: type, mixin: type) -> Gated:
    return object.__new__(gated_class(bare, mixin))


def bare_class_of(module: nn.Module) -> type[nn.Module]:
    """Return the module's class as it was before gating."""
    return module.bare_class if isinstance(module, Gated) else type(module)


def features_of(state: State) -> tuple[int, ...]:
    """Return the layer's shape without the batch. One-dimensional state has no batch axis."""
    shape = tuple(next(iter(state.values())).shape)
    return shape[1:] or shape
