"""Neurons in snnTorch's style: `spk, mem = lif(x, mem)`, or `spk = lif(x)` with the state kept on the module."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Adapter, Gated, Phase, Role, State, bare_class_of
from snn_rhythm.conventions.undeclared import refusing_undeclared_state
from snn_rhythm.errors import UnsupportedNeuronError


class AttributeGate(Gated):
    """Keeps the clock on the module, beside the state."""

    adapter: "AttributeAdapter"
    clock: Tensor
    """The number of the next step. A tensor, so that `torch.compile` does not specialise on its value."""

    def on_gate(self) -> None:
        self.register_buffer("clock", self.rhythm.seed.new_zeros(()), persistent=False)
        self.argument_names = self.adapter.argument_names(self)

    def on_ungate(self) -> None:
        del self.clock, self.argument_names
        vars(self).pop("gate_phase", None)

    def reset_mem(self) -> Any:
        """Reset the state as the bare neuron does, and rewind the clock."""
        self.clock = torch.zeros_like(self.clock)
        bare_reset = getattr(self.bare_class, "reset_mem", self.adapter.reset)
        return bare_reset(self)

    def forward(self, input_: Tensor, *args: Any, t: int | Tensor | None = None, **kwargs: Any) -> Any:
        """One step, with the bare neuron's arguments and results. `t` overrides the clock."""
        adapter = self.adapter
        own = adapter.read(self)
        given = adapter.given_state(dict(zip(self.argument_names, args, strict=False)) | kwargs)
        shape = adapter.state_shape(self, input_)
        old = {name: value for name, value in (own | given).items() if value.shape == shape}
        if t is None:
            _refuse_recomputation()
            # State of another shape is dropped, as the host does, and time starts again with it.
            t = self._continued_clock(own, given) if old else torch.zeros_like(self.clock)
        if len(old) < len(adapter.roles_of(self)):
            old = adapter.initial_state(self, input_) | old

        phase = self.phase_at(t, old)
        result, output, new = adapter.run_bare(self, input_, old, phase, args, kwargs)
        gated_output, state = adapter.hold(self, phase.on, old, output, new)
        adapter.write(self, state)
        self.clock = torch.zeros_like(self.clock) + t + 1
        return self._substitute(result, [(output, gated_output), *((new[name], state[name]) for name in new)])

    def _continued_clock(self, own: State, given: State) -> Tensor:
        """The clock, or 0 if the caller has replaced a non-zero state with hand-made zeros."""
        if not own or all(value is own.get(name) for name, value in given.items()):
            return self.clock
        given_any, own_any = (torch.stack([value.any() for value in state.values()]).any() for state in (given, own))
        return self.clock * (given_any | ~own_any)

    def _substitute(self, result: Any, replacements: list[tuple[Tensor, Tensor]]) -> Any:
        if isinstance(result, tuple):
            return tuple(self._substitute(item, replacements) for item in result)
        for bare, gated in replacements:
            if result is bare:
                return gated
        raise UnsupportedNeuronError(
            f"{self.bare_class.__name__} returns something that is neither its output nor its declared state. "
            "Declare it with @snn_rhythm.register(state=...)."
        )


class AttributeAdapter(Adapter):
    """For neurons whose state variables are attributes, or arguments that `forward` returns after its output.

    Args:
        roles: The role of each state variable.
        initial: Starting values other than zero.
        scratch: Attributes that a step writes but the next step does not read.

    The gate's `Phase` is in the neuron's `gate_phase` attribute during a step, for dynamics that need it.
    """

    mixin = AttributeGate

    def __init__(
        self, roles: Mapping[str, Role | str], initial: Mapping[str, float] | None = None, scratch: Iterable[str] = ()
    ) -> None:
        self.roles = {name: Role(role) for name, role in roles.items()}
        self.initial = dict(initial or {})
        self.scratch = tuple(scratch)

    def extended(self, roles: Mapping[str, Role | str], initial: Mapping[str, float], scratch: Iterable[str]) -> Self:
        """A copy with more declarations, for a subclass of the neuron."""
        adapter = copy.copy(self)
        adapter.roles = self.roles | {name: Role(role) for name, role in roles.items()}
        adapter.initial = self.initial | dict(initial)
        adapter.scratch = (*self.scratch, *scratch)
        if not adapter.roles or not adapter.initial.keys() <= adapter.roles.keys():
            raise ValueError(f"state must name every state variable, got state={roles!r} and initial={initial!r}")
        return adapter

    def roles_of(self, neuron: nn.Module) -> Mapping[str, Role]:
        """Every state variable, with its role."""
        return self.roles

    def role(self, neuron: nn.Module, name: str) -> Role:
        return self.roles_of(neuron)[name]

    def is_vetted(self, neuron: nn.Module) -> bool:
        """Whether the class is known to keep no other state and to change none in place, so needs no watching."""
        return False

    def state_shape(self, neuron: nn.Module, x: Tensor) -> tuple[int, ...]:
        """The shape of each state variable, batch included."""
        return tuple(x.shape)

    def check(self, neuron: nn.Module) -> None:
        self._require_roles(neuron)

    def _require_roles(self, neuron: nn.Module) -> None:
        if not self.roles_of(neuron):
            raise UnsupportedNeuronError(
                f"the state of {type(neuron).__name__} is not known. Declare it with @snn_rhythm.register(state=...)."
            )

    def initial_state(self, neuron: nn.Module, x: Tensor) -> State:
        self._require_roles(neuron)
        shape = self.state_shape(neuron, x)
        return {name: x.new_full(shape, self.initial.get(name, 0.0)) for name in self.roles_of(neuron)}

    def argument_names(self, neuron: nn.Module) -> tuple[str, ...]:
        """The names of `forward`'s parameters after the input."""
        return _parameter_names(bare_class_of(neuron).forward)

    def given_state(self, arguments: Mapping[str, Any]) -> State:
        """The state among the arguments of a call."""
        return {name: value for name, value in arguments.items() if name in self.roles and value is not None}

    def state_arguments(self, neuron: nn.Module, state: State) -> tuple[Any, ...]:
        """The arguments after the input that pass `state` to `forward`."""
        if getattr(neuron, "init_hidden", False):
            return ()
        return tuple(state[name] for name in self.argument_names(neuron) if name in state)

    def returned_names(self, neuron: nn.Module) -> list[str]:
        """The state variables with which a tuple returned by `forward` ends."""
        names = neuron.argument_names if isinstance(neuron, AttributeGate) else self.argument_names(neuron)
        return [name for name in names if name in self.roles_of(neuron)]

    def read(self, neuron: nn.Module) -> State:
        """The state that the module holds now."""
        values = {name: getattr(neuron, name, None) for name in self.roles_of(neuron)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def write(self, neuron: nn.Module, state: State) -> None:
        """Put `state` on the module."""
        for name, value in state.items():
            setattr(neuron, name, value)

    def reset(self, neuron: nn.Module) -> None:
        self._require_roles(neuron)
        state = self.read(neuron)
        self.write(neuron, {name: value.new_full((), self.initial.get(name, 0.0)) for name, value in state.items()})
        if isinstance(neuron, AttributeGate):
            neuron.clock = torch.zeros_like(neuron.clock)

    def step(self, neuron: nn.Module, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        return self.run_bare(self.twin(neuron), x, state, phase, self.state_arguments(neuron, state), {})[1:]

    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int) -> tuple[Tensor, State]:
        hooked = neuron._forward_hooks or neuron._forward_pre_hooks
        module = neuron if hooked else self.twin(neuron)  # Hooks expect the module that they were put on.
        arguments = self.state_arguments(neuron, state)
        if not isinstance(module, Gated):
            return self.run_bare(module, x, state, None, arguments, {}, hooks=True)[1:]
        self.write(module, state)
        return self._split(module, module(x, *arguments, t=t))

    def twin(self, neuron: nn.Module) -> nn.Module:
        """A copy that shares the neuron's parameters, and can be stepped without changing it."""
        twin = object.__new__(type(neuron))
        vars(twin).update(vars(neuron), _buffers=dict(neuron._buffers))
        for name, value in vars(neuron).items():
            if isinstance(value, MethodType) and value.__self__ is neuron:
                vars(twin)[name] = MethodType(value.__func__, twin)
        return twin

    def run_bare(
        self,
        neuron: nn.Module,
        x: Tensor,
        state: State,
        phase: Phase | None,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        hooks: bool = False,
    ) -> tuple[Any, Tensor, State]:
        """Run the bare `forward` from `state`. Returns its result, and the output and the new state."""
        forward = neuron if hooks else functools.partial(bare_class_of(neuron).forward, neuron)
        if isinstance(neuron, Gated):
            neuron.gate_phase = phase  # type: ignore[assignment]
        if self.is_vetted(neuron):
            self.write(neuron, state)
            result = forward(x, *args, **kwargs)
        else:
            # Unknown code may update its state in place, and the gate still needs the old values.
            self.write(neuron, {name: value.clone() for name, value in state.items()})
            args, kwargs = torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            with refusing_undeclared_state(neuron, [*state, *self.scratch]):
                result = forward(x, *args, **kwargs)
        return result, *self._split(neuron, result)

    def _split(self, neuron: nn.Module, result: Any) -> tuple[Tensor, State]:
        state = self.read(neuron)
        if not isinstance(result, tuple):
            return result, state
        returned = [leaf for item in result for leaf in (item if isinstance(item, tuple) else [item])]
        return returned[0], state | dict(zip(self.returned_names(neuron)[::-1], returned[::-1], strict=False))


@functools.cache
def _parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[2:]


def _refuse_recomputation() -> None:
    if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "a gated neuron was called during the backward pass, as activation checkpointing does, "
            "and its clock has moved on since. Pass the state and the step explicitly: lif(x, mem, t=step)."
        )
