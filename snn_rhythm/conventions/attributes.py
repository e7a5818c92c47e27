"""Neurons in snnTorch's style: `spk, mem = lif(x, mem)`, or `spk = lif(x)` with the state kept on the module."""

import copy
import functools
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Adapter, Gated, Role, State, Stepper, bare_class_of
from snn_rhythm.conventions import copies, late_reset
from snn_rhythm.conventions.arguments import packed, rebuilt, signatures, takes_packed_state, unpacked, with_state
from snn_rhythm.conventions.functions import without_step
from snn_rhythm.conventions.gated_step import clocked_step, recorded_step
from snn_rhythm.conventions.undeclared import call_in_python, is_for_python_alone, refusing_undeclared_state
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.phase import Phase
from snn_rhythm.support import private
from snn_rhythm.support.randomness import on_trial


class AttributeGate(Gated):
    """The gate of a neuron that keeps its last state on the module."""

    adapter: "AttributeAdapter"

    @property
    def clock(self) -> Tensor:
        """The next step of the state that the module holds."""
        step = clock.step_of(self.adapter.read_declared(self).values())
        return clock.FIRST_STEP.clone() if step is None else step

    def __setattr__(self, name: str, value: Any) -> None:
        # A step assigns its state several times, and PyTorch's checks on that cost as much as the gate.
        if type(value) in (Tensor, clock.Clocked) and name in (buffers := private.buffers_of(self)):
            buffers[name] = value
        elif type(value) is Tensor and name in vars(self):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def on_gate(self) -> None:
        self.argument_names = self.adapter.argument_names(self)

    def on_ungate(self) -> None:
        self._rewind()
        del self.argument_names
        for name in ("gate_phase", *self.adapter.owed_names(self).values()):
            vars(self).pop(name, None)

    def reset_mem(self) -> Any:
        """Reset the state as the bare neuron does, and rewind the clock."""
        self._rewind()
        fresh = getattr(self.bare_class, "reset_mem", self.adapter.reset)(self)
        self.adapter.mark_reset(self)
        return fresh

    def _offered(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        given = self.adapter.given_state(dict(zip(self.argument_names, args, strict=False), **kwargs))
        return list((given or self.adapter.read_declared(self)).values())

    def _rewind(self) -> None:
        self.adapter.write(self, without_step(self.adapter.read(self)))
        copies.forget_last_state(self)

    def forward(self, input_: Tensor, *args: Any, t: int | Tensor | None = None, **kwargs: Any) -> Any:
        """Makes one step, with the bare neuron's arguments and results. `t` overrides the clock."""
        if is_for_python_alone(self):
            return call_in_python(AttributeGate.forward, self, input_, *args, t=t, **kwargs)
        adapter, form = self.adapter, None

        def bare(phase: Phase, step: Any) -> Any:
            nonlocal form
            old = start | late_reset.owed_at(self, owed, start, step, t) if owed else start
            result, output, new = adapter.run_with_owed(self, input_, old, phase, args, kwargs)
            form = adapter.form_of(self, result, output, new)
            return old, output, new

        with private.ignoring_subclasses():
            (start, carriers), owed = adapter.starting_point(self, input_, args, kwargs), adapter.owed_names(self)
            if t is None:
                _refuse_recomputation()
                if private.is_exporting() and clock.step_of(carriers) is None:
                    carriers = self._offered(args, kwargs)  # A state that was reset has a step, but not yet a shape.
            output, state = clocked_step(self, input_, carriers, t, start, bare)
            if owed:
                late_reset.send_along(owed, state)
            adapter.write(self, state)
            return filled(form, output, state)


def filled(form: Any, output: Tensor, state: State) -> Any:
    """Returns what `forward` returns, from its `AttributeAdapter.form_of`."""
    if isinstance(form, tuple | list):
        return rebuilt(form, [filled(item, output, state) for item in form])
    return output if form is None else state[form]


class AttributeAdapter(Adapter):
    """For neurons whose state variables are attributes, or arguments that `forward` returns after its output.

    Args:
        roles: The role of each state variable.
        initial: Starting values other than zero.
        scratch: Attributes that a step writes but the next step does not read.

    The arguments may also come as one tuple, in the order of `roles`, which `forward` returns after its output.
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
        """Return a copy with more declarations, for a subclass of the neuron."""
        adapter = copy.copy(self)
        adapter.roles = self.roles | {name: Role(role) for name, role in roles.items()}
        adapter.initial = self.initial | dict(initial)
        adapter.scratch = (*self.scratch, *scratch)
        if not adapter.roles or not adapter.initial.keys() <= adapter.roles.keys():
            raise ValueError(f"state must name every state variable, got state={roles!r} and initial={initial!r}")
        return adapter

    def declared_roles(self, neuron: nn.Module) -> Mapping[str, Role]:
        """Return the state variables that the bare neuron has, with their roles."""
        return self.roles

    def roles_of(self, neuron: nn.Module) -> Mapping[str, Role]:
        """Return every state variable with its role, those that the gate adds included."""
        roles, owed = self.declared_roles(neuron), self.owed_names(neuron)
        return {**roles, **dict.fromkeys(owed.values(), Role.HELD)} if owed else roles

    def owed_names(self, neuron: nn.Module) -> dict[str, str]:
        """Name, for each spike that may reset its neuron a step late, the variable that holds it over a pause."""
        if self.is_vetted(neuron) or not (isinstance(neuron, Gated) and neuron.reset_on_wake):
            return {}
        spikes = [name for name, role in self.declared_roles(neuron).items() if role is Role.SPIKE]
        return {name: f"{name}_owed" for name in spikes if not self.feeds_back(neuron, name)}

    def role(self, neuron: nn.Module, name: str) -> Role:
        return self.declared_roles(neuron).get(name) or self.roles_of(neuron)[name]

    def state_shape(self, neuron: nn.Module, x: Tensor) -> tuple[int, ...]:
        """Return the shape of each state variable, batch included."""
        return tuple(x.shape)

    def check(self, neuron: nn.Module) -> None:
        self._require_roles(neuron)
        self._require_known_arguments(neuron)

    def _require_known_arguments(self, neuron: nn.Module) -> None:
        """A subclass that renames its state would have it passed around the gate."""
        if self.is_vetted(neuron):
            return
        own, *inherited = signatures(neuron)
        lost = [name for names in inherited for name in names if name in self.roles_of(neuron) and name not in own]
        if lost and own and not getattr(neuron, "init_hidden", False):
            raise UnsupportedNeuronError(
                f"{bare_class_of(neuron).__name__}.forward takes {own}, among which the gate cannot find its state. "
                f"Name the argument {lost[0]!r}, as its base class does."
            )

    def _require_roles(self, neuron: nn.Module) -> None:
        if not self.roles_of(neuron):
            raise UnsupportedNeuronError(
                f"the state of {type(neuron).__name__} is not known. Declare it with @snn_rhythm.register(state=...)."
            )

    def initial_state(self, neuron: nn.Module, x: Tensor) -> State:
        self._require_roles(neuron)
        self._require_known_arguments(neuron)
        shape = self.state_shape(neuron, x)
        return {name: x.new_full(shape, self.initial.get(name, 0.0)) for name in self.roles_of(neuron)}

    def argument_names(self, neuron: nn.Module) -> tuple[str, ...]:
        """Return the names of `forward`'s parameters after the input."""
        return signatures(neuron)[0]

    def given_state(self, arguments: Mapping[str, Any]) -> State:
        """Return the state among the arguments of a call."""
        given = {name: value for name, value in arguments.items() if name in self.roles and value is not None}
        return given or unpacked(arguments, self.roles)

    def starting_point(
        self, neuron: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[State, list[Tensor]]:
        """Return the state from which `neuron(x, *args, **kwargs)` starts, and those tensors that tell its step."""
        given = self.given_state(dict(zip(self._argument_names(neuron), args, strict=False), **kwargs))
        roles, own = self.declared_roles(neuron), {}
        if len(given) < len(roles):
            own = self.read_declared(neuron)
            if not self.is_vetted(neuron):
                omitted = [name for name in self.returned_names(neuron) if name in own and name not in given]
                if omitted and not self._remembers(neuron, x, tuple(omitted), args, kwargs):
                    own = {name: value for name, value in own.items() if name not in omitted}
                    given = given or dict.fromkeys(omitted, clock.FIRST_STEP)
        # State of another shape is dropped, as the host does, and time starts again with it.
        shape = self.state_shape(neuron, x)
        old = {name: value for name, value in (own | given).items() if value.shape == shape}
        # What the caller passes says where the sequence stands, whatever the module still holds.
        passed = [name for name in given if roles[name] is not Role.SPIKE]
        carriers = [old[name] for name in passed or old if name in old]
        return old if len(old) == len(roles) else self.initial_state(neuron, x) | old, carriers

    def _remembers(self, neuron: nn.Module, x: Tensor, omitted: tuple[str, ...], args: Any, kwargs: Any) -> bool:
        """Say whether state that a call omits is taken from the module. A subclass may take zeros instead."""
        known = _REMEMBERS.setdefault(neuron, {})
        if omitted not in known:
            state = self.initial_state(neuron, x)
            state |= {name: torch.full_like(state[name], torch.nan) for name in omitted}
            with on_trial(x.device):
                new = self.run_bare(self.twin(neuron), x.clone(), state, None, args, kwargs)[2]
            known[omitted] = any(bool(value.isnan().any()) for value in new.values())
        return known[omitted]

    def form_of(self, neuron: nn.Module, result: Any, output: Tensor, new: State, nested: bool = False) -> Any:
        """Return `result` with the name of each state variable in its place, and None for the output."""
        if isinstance(result, tuple | list):
            return rebuilt(result, [self.form_of(neuron, item, output, new, nested=True) for item in result])
        for name, value in new.items():
            if result is value and (nested or result is not output):
                return name
        if result is not output:
            raise UnsupportedNeuronError(
                f"{bare_class_of(neuron).__name__} returns something that is neither its output nor its declared "
                "state. Declare it with @snn_rhythm.register(state=...)."
            )
        return None

    def _argument_names(self, neuron: nn.Module) -> tuple[str, ...]:
        return neuron.argument_names if isinstance(neuron, AttributeGate) else self.argument_names(neuron)

    def state_arguments(self, neuron: nn.Module, state: State) -> tuple[Any, ...]:
        """Return the arguments after the input that pass `state` to `forward`."""
        if getattr(neuron, "init_hidden", False):
            return ()
        if takes_packed_state(neuron, self.declared_roles(neuron)):
            return (packed({name: state[name] for name in self.declared_roles(neuron)}),)
        return tuple(state[name] for name in self.argument_names(neuron) if name in state)

    def returned_names(self, neuron: nn.Module) -> list[str]:
        """Return the state variables with which a tuple returned by `forward` ends."""
        roles, arguments = self.declared_roles(neuron), self._argument_names(neuron)
        names = [name for name in arguments if name in roles]
        return names or (list(roles) if takes_packed_state(neuron, roles) else [])

    def read_declared(self, neuron: nn.Module) -> State:
        """Return the state that the module holds now, without the variables that the gate adds."""
        return self._read(neuron, self.declared_roles(neuron))

    def read(self, neuron: nn.Module) -> State:
        """Return the state that the module holds now."""
        return self._read(neuron, self.roles_of(neuron))

    def _read(self, neuron: nn.Module, names: Iterable[str]) -> State:
        buffers, state = private.buffers_of(neuron), {}
        for name in names:
            value = buffers[name] if name in buffers else getattr(neuron, name, None)
            if isinstance(value, Tensor):
                state[name] = value
        return state

    def write(self, neuron: nn.Module, state: State) -> None:
        """Put `state` on the module."""
        buffers = private.buffers_of(neuron)
        for name, value in state.items():
            if name in buffers:
                buffers[name] = value
            else:
                setattr(neuron, name, value)

    def reset(self, neuron: nn.Module) -> None:
        self._require_roles(neuron)
        state = self.read(neuron)
        self.write(neuron, {name: value.new_full((), self.initial.get(name, 0.0)) for name, value in state.items()})
        self.mark_reset(neuron)

    def mark_reset(self, neuron: nn.Module) -> None:
        """Let an exporter know that the module's state, which has just been reset, is at step 0 in every run."""
        if isinstance(neuron, Gated) and private.is_exporting():
            for value in self.read(neuron).values():
                clock.stamp(value, clock.after(None))

    def step(self, neuron: nn.Module, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        return self.run_with_owed(self.twin(neuron), x, state, phase, self.state_arguments(neuron, state), {})[1:]

    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int | Tensor) -> tuple[Tensor, State]:
        hooked = private.has_own_hooks(neuron) or private.has_global_hooks() or "forward" in vars(neuron)
        module = neuron if hooked else self.twin(neuron)  # Hooks expect the module that they were put on.
        arguments = self.state_arguments(neuron, state)
        if not isinstance(module, Gated):
            return self.run_bare(module, x, state, None, arguments, {}, hooks=hooked)[1:]
        self.write(module, state)
        output, new = self._split(module, (module if hooked else module.forward)(x, *arguments, t=t))
        if module is neuron:  # It goes on holding these very tensors.
            return clock.plain(output), without_step(new)
        return clock.unstamp(output), {name: clock.unstamp(value) for name, value in new.items()}

    def intercept(self, neuron: nn.Module, stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
        t = kwargs.pop("t", None) if isinstance(neuron, Gated) else None
        x, rest = args[0], args[1:]

        def form(x: Tensor, rest: Any, kwargs: Any, own: State) -> tuple[Any, list[str]]:
            twin = self.twin(neuron)
            self.write(twin, own)
            self.starting_point(neuron, x, rest, kwargs)  # It learns how omitted state is treated, from real values.
            old = self.starting_point(twin, x, rest, kwargs)[0]
            result, output, new = self.run_bare(twin, x, old, None, rest, kwargs)
            kept = [name for name, value in self.read(twin).items() if value is new.get(name)]
            return self.form_of(neuron, result, output, new), kept

        arguments = dict(zip(self._argument_names(neuron), rest, strict=False), **kwargs)
        offered = [leaf for leaf in private.tree_leaves((rest, kwargs)) if leaf is not None]
        if len(offered) > len(given := self.given_state(arguments)):
            raise UnsupportedNeuronError(f"{bare_class_of(neuron).__name__} is called with more than its state")
        result_form, kept = stepper.rehearse(form, x, rest, kwargs, self.read(neuron))
        old, carriers = self.starting_point(neuron, x, rest, kwargs)
        owed = self.owed_names(neuron)
        if owed and isinstance(neuron, Gated):
            old |= late_reset.owed_in_recording(neuron, owed, old, clock.step_of(carriers), t, stepper, bool(given))
        output, state = recorded_step(neuron, stepper, x, old, carriers, t)
        if owed:
            late_reset.send_along(owed, state)
        self.write(neuron, state if isinstance(neuron, Gated) else {name: state[name] for name in kept})
        return filled(result_form, output, state)

    def twin(self, neuron: nn.Module) -> nn.Module:
        """Return a copy that shares the neuron's parameters, and can be stepped without changing it."""
        twin = object.__new__(type(neuron))
        vars(twin).update(vars(neuron), _buffers=dict(private.buffers_of(neuron)))
        for name, value in vars(neuron).items():
            if isinstance(value, MethodType) and value.__self__ is neuron:
                vars(twin)[name] = MethodType(value.__func__, twin)
        return twin

    def run_with_owed(
        self,
        neuron: Any,
        x: Tensor,
        state: State,
        phase: Phase | None,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> tuple[Any, Tensor, State]:
        """Do as `run_bare` does, but let a neuron that has just woken be reset by its last spike."""
        owed = self.owed_names(neuron)
        if not owed:
            return self.run_bare(neuron, x, state, phase, args, kwargs)

        def run(module: nn.Module, x: Tensor, values: State) -> Any:
            given = with_state(self._argument_names(neuron), args, kwargs, values, self.declared_roles(neuron))
            return self.run_bare(module, x, values, phase, *given)

        if phase is None or phase.is_open:
            result, output, new = self.run_bare(neuron, x, state, phase, args, kwargs)
        else:
            result, output, new = late_reset.paying(
                neuron,
                owed,
                state,
                phase,
                trial=lambda values: run(self.twin(neuron), x.clone(), values)[1:],
                run=lambda values: run(neuron, x, values),
            )
        # A separate tensor, because the gate tells the output from held variables by identity.
        return result, output, new | {held: new[spike].clone() for spike, held in owed.items()}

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
            vars(neuron)["gate_phase"] = phase
        if self.is_vetted(neuron):
            self.write(neuron, state)
            result = forward(x, *args, **kwargs)
            return result, *self._split(neuron, result)
        # Unknown code may update its state in place, and the gate still needs the old values.
        before = {name: value.clone() for name, value in state.items()}
        self.write(neuron, before)
        args, kwargs = private.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        with refusing_undeclared_state(neuron, [*state, *self.scratch]):
            result = forward(x, *args, **kwargs)
        output, new = self._split(neuron, result)
        passed = self.given_state(dict(zip(self._argument_names(neuron), args, strict=False), **kwargs))
        for name, kept in self.read(neuron).items():
            # A subclass may return its state altered, but only to a caller who passes it back.
            is_elsewhere = kept is not new[name] and kept is not before[name]
            if is_elsewhere and (name not in passed or any(kept is leaf for leaf in private.tree_leaves(result))):
                raise UnsupportedNeuronError(
                    f"{bare_class_of(neuron).__name__}.forward does not return {name} where its base class does. "
                    f"Return the output first and then the state, {tuple(self.returned_names(neuron))}, "
                    "and pass the state back. Declare any further state with @snn_rhythm.register(state=...)."
                )
        return result, output, new

    def _split(self, neuron: nn.Module, result: Any) -> tuple[Tensor, State]:
        state = self.read(neuron)
        if not isinstance(result, tuple | list):
            return result, state
        if self.is_vetted(neuron) and result[-1] is state[next(reversed(state))]:  # It keeps what it returns.
            return result[0], state
        roles = self.declared_roles(neuron)
        if not roles.keys() & self._argument_names(neuron):  # Its state is one tuple, or is only on the module.
            return result[0], state | unpacked({"state": result[-1]}, roles)
        returned = [leaf for item in result for leaf in (item if isinstance(item, tuple) else [item])]
        return returned[0], state | dict(zip(self.returned_names(neuron)[::-1], returned[::-1], strict=False))


_REMEMBERS: "WeakKeyDictionary[nn.Module, dict[tuple[str, ...], bool]]" = WeakKeyDictionary()


def _refuse_recomputation() -> None:
    if private.in_backward_pass():
        raise RuntimeError(
            "a gated neuron was called during the backward pass, as activation checkpointing does, "
            "and its clock has moved on since. Pass the state and the step explicitly: lif(x, mem, t=step)."
        )
