"""Neurons in Norse's style: `output, state = cell(x, state)`, with a named tuple that the caller keeps."""

from abc import abstractmethod
from collections import namedtuple
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from snn_rhythm.adapter import Adapter, Gated, Phase, Role, State, bare_class_of
from snn_rhythm.conventions.undeclared import refusing_undeclared_state


class TupleGate(Gated):
    """Carries the clock in the state, as a last field `t`, so that `state=None` resets both."""

    adapter: "TupleAdapter"
    _last_step: tuple[StorageWeakRef, Tensor] | None = None

    def forward(self, input_tensor: Tensor, state: Any = None, t: int | Tensor | None = None) -> tuple[Tensor, Any]:
        """One step. `t` overrides the clock in `state`."""
        return self.gated_step(input_tensor, state, t)

    def gated_step(self, x: Tensor, state: Any, t: int | Tensor | None) -> tuple[Tensor, Any]:
        """[B, ...] and a state, clocked or bare or None, to [B, ...] and a clocked state."""
        if x.is_sparse:  # torch.where has no sparse form.
            output, state = self.gated_step(x.to_dense(), state, t)
            return output.to_sparse(), state
        if state is None:
            state, clock = self.adapter.initial_tuple(self, x), torch.zeros_like(self.rhythm.seed)
        elif hasattr(state, "bare_type"):
            # Through the type, since PyTorch 2.9's compiler would take `state.bare_type` for a method.
            state, clock = type(state).bare_type(*state[:-1]), state.t
        else:
            clock = self._clock_of_bare(state)
        if t is not None:
            clock = torch.zeros_like(clock) + t
        output, new_tuple = self.adapter.checked_step(self, x, state)
        new = flatten(new_tuple)
        on = self.phase_at(clock, {"output": output}).on
        output, held = self.adapter.hold(self, on, flatten(state), output, new)
        clock = clock + 1
        if not torch.compiler.is_compiling():
            self._last_step = _identity_of(held), clock
        return output, with_clock(unflatten(new_tuple, held), clock)

    def _clock_of_bare(self, state: Any) -> Tensor:
        """Truncated BPTT often rebuilds the bare tuple from detached fields; that must not lose the phase."""
        if self._last_step is not None and self._last_step[0] == _identity_of(flatten(state)):
            return self._last_step[1]
        return torch.zeros_like(self.rhythm.seed)

    def on_ungate(self) -> None:
        vars(self).pop("_last_step", None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_step": None}


class TupleAdapter(Adapter):
    """For neurons that take and return a named tuple, which may be nested. A field named `z` is the spike."""

    mixin = TupleGate

    @abstractmethod
    def initial_tuple(self, neuron: nn.Module, x: Tensor) -> Any:
        """The state that the bare neuron starts from when it is given None."""

    def bare_step(self, neuron: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """One step of the ungated neuron."""
        return bare_class_of(neuron).forward(neuron, x, state)

    def is_vetted(self, neuron: nn.Module) -> bool:
        """Whether the class is known to keep no state outside its tuple, so needs no watching."""
        return False

    def state_shape(self, neuron: nn.Module, x: Tensor) -> tuple[int, ...]:
        """The shape of each state variable, batch included."""
        return tuple(x.shape)

    def role(self, neuron: nn.Module, name: str) -> Role:
        return Role.SPIKE if name.split(".")[-1] == "z" else Role.HELD

    def initial_state(self, neuron: nn.Module, x: Tensor) -> State:
        shape = self.state_shape(neuron, x)
        fields = flatten(self.initial_tuple(neuron, x))
        # Adding broadcasts a 0-d CPU tensor onto any device without a copy that the host would wait for.
        return {name: x.new_zeros(shape) + value.detach() for name, value in fields.items()}

    def step(self, neuron: nn.Module, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        output, new = self.checked_step(neuron, x, unflatten(self.initial_tuple(neuron, x), state))
        return output, flatten(new)

    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int) -> tuple[Tensor, State]:
        fields = unflatten(self.initial_tuple(neuron, x), state)
        output, new = self.call_module(neuron, x, fields, {"t": t} if isinstance(neuron, Gated) else {})
        values = flatten(new)
        return output, {name: values[name] for name in state}

    def call_module(self, neuron: nn.Module, x: Tensor, state: Any, options: dict[str, int]) -> tuple[Tensor, Any]:
        """One step through the module's `__call__`."""
        return neuron(x, state, **options)

    def checked_step(self, neuron: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """`bare_step`, watched for state outside the tuple."""
        if self.is_vetted(neuron):
            return self.bare_step(neuron, x, state)
        with refusing_undeclared_state(neuron, ()):
            return self.bare_step(neuron, x, state)


def flatten(fields: Any, prefix: str = "") -> State:
    """A nested named tuple as a mapping from dotted names to tensors."""
    state: State = {}
    for name, value in zip(fields._fields, fields, strict=True):
        state.update(flatten(value, f"{prefix}{name}.") if isinstance(value, tuple) else {prefix + name: value})
    return state


def unflatten(template: Any, state: State, prefix: str = "") -> Any:
    """The inverse of `flatten`, with the types of `template`."""
    values = [
        unflatten(value, state, f"{prefix}{name}.") if isinstance(value, tuple) else state[prefix + name]
        for name, value in zip(template._fields, template, strict=True)
    ]
    return type(template)(*values)


def with_clock(state: Any, t: Tensor) -> Any:
    """`state` with one more field, `t`."""
    return _clocked_type(type(state))(*state, t)


_clocked_types: dict[type, Any] = {}


def _clocked_type(bare: Any) -> Any:
    if bare not in _clocked_types:
        clocked = cast(Any, namedtuple)(f"Gated{bare.__name__}", [*bare._fields, "t"])
        clocked.bare_type = bare
        clocked.__reduce__ = lambda self: (with_clock, (bare(*self[:-1]), self.t))
        _clocked_types[bare] = clocked
    return _clocked_types[bare]


def _identity_of(state: State) -> StorageWeakRef:
    """Survives `detach`, and keeps no tensor alive."""
    return StorageWeakRef(list(state.values())[-1].untyped_storage())
