"""Neurons in Norse's style: `output, state = cell(x, state)`, with a named tuple that the caller keeps."""

from abc import abstractmethod
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Adapter, Gated, Role, State, Stepper, bare_class_of
from snn_rhythm.conventions.gated_step import clocked_step, recorded_step
from snn_rhythm.conventions.late_reset import late_uses
from snn_rhythm.conventions.undeclared import call_in_python, is_for_python_alone, refusing_undeclared_state
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.phase import Phase
from snn_rhythm.support import private


class TupleGate(Gated):
    """The gate of a neuron whose caller keeps the state, and with it the clock."""

    adapter: "TupleAdapter"

    def forward(self, input_tensor: Tensor, state: Any = None, t: int | Tensor | None = None) -> tuple[Tensor, Any]:
        """Makes one step. `t` overrides the clock in `state`."""
        return self.advance(input_tensor, state, t)

    def advance(self, x: Tensor, state: Any, t: int | Tensor | None) -> tuple[Tensor, Any]:
        """Takes [B, ...] and a state, or None, and returns [B, ...] and the next state."""
        if is_for_python_alone(self):
            return call_in_python(self.advance, x, state, t)
        if x.is_sparse:  # torch.where has no sparse form.
            output, state = self.advance(x.to_dense(), state, t)
            return output.to_sparse(), state
        adapter = self.adapter
        with private.ignoring_subclasses():
            is_fresh, state = state is None, adapter.initial_tuple(self, x) if state is None else state
            if type(state) is tuple and private.is_exporting():  # `torch.jit.trace` strips the names from its inputs.
                clock.require_traceable(None)
            old = flatten(state)
            output, new_tuple = adapter.checked_step(self, x, state, may_pause=True)
            result, carriers = (old, output, flatten(new_tuple)), None if is_fresh else list(old.values())
            output, new = clocked_step(self, x, carriers, t, {"output": output}, lambda *_: result)
        return output, unflatten(new_tuple, new, cls=_clocked_type(type(new_tuple)))


class TupleAdapter(Adapter):
    """For neurons that take and return a named tuple, which may be nested. A field named `z` is the spike."""

    mixin = TupleGate

    @abstractmethod
    def initial_tuple(self, neuron: nn.Module, x: Tensor) -> Any:
        """Return the state that the bare neuron starts from when it is given None."""

    def bare_step(self, neuron: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Make one step of the ungated neuron."""
        return bare_class_of(neuron).forward(neuron, x, state)

    def state_shape(self, neuron: nn.Module, x: Tensor) -> tuple[int, ...]:
        """Return the shape of each state variable, batch included."""
        return tuple(x.shape)

    def role(self, neuron: nn.Module, name: str) -> Role:
        return Role.SPIKE if name == "z" or name.endswith(".z") else Role.HELD

    def initial_state(self, neuron: nn.Module, x: Tensor) -> State:
        shape = self.state_shape(neuron, x)
        fresh = self.initial_tuple(neuron, x)
        fields = flatten(fresh)
        _FORMS[neuron] = unflatten(fresh, dict.fromkeys(fields))  # type: ignore[arg-type]
        # Adding broadcasts a 0-d CPU tensor onto any device without a copy that the host would wait for.
        return {name: x.new_zeros(shape) + value.detach() for name, value in fields.items()}

    def step(self, neuron: nn.Module, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        output, new = self.checked_step(neuron, x, self._as_tuple(neuron, x, state), may_pause=phase is not None)
        return output, flatten(new)

    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int | Tensor) -> tuple[Tensor, State]:
        fields = self._as_tuple(neuron, x, state)
        output, new = self.call_module(neuron, x, fields, {"t": t} if isinstance(neuron, Gated) else {})
        values = flatten(new)
        return output, {name: clock.plain(values[name]) for name in state}

    def _as_tuple(self, neuron: nn.Module, x: Tensor, state: State) -> Any:
        return unflatten(_FORMS[neuron] if neuron in _FORMS else self.initial_tuple(neuron, x), state)

    def intercept(self, neuron: nn.Module, stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
        return self.intercept_step(neuron, stepper, *args, **kwargs)

    def intercept_step(
        self, neuron: nn.Module, stepper: Stepper, input_tensor: Tensor, state: Any = None, t: Any = None
    ) -> tuple[Tensor, Any]:
        """Do as `intercept` does for one step, [B, ...]."""
        carriers = [] if state is None else list(flatten(state).values())
        if state is None:
            state, old = self.initial_tuple(neuron, input_tensor), self.initial_state(neuron, input_tensor)
        else:
            shape = self.state_shape(neuron, input_tensor)
            old = {
                name: field if field.shape == shape else field.expand(shape) for name, field in flatten(state).items()
            }
        output, new = recorded_step(neuron, stepper, input_tensor, old, carriers, t)
        return output, with_clock(unflatten(state, new)) if isinstance(neuron, Gated) else unflatten(state, new)

    def call_module(self, neuron: nn.Module, x: Tensor, state: Any, options: dict[str, Any]) -> tuple[Tensor, Any]:
        """Make one step through the module's `__call__`."""
        return neuron(x, state, **options)

    def _refuse_late_reset(self, neuron: Gated, x: Tensor, state: Any) -> None:
        """Raise if the step resets the neuron by its last spike. The tuple has no room for one that a pause holds."""

        def trial(values: State) -> Any:
            output, new = self.bare_step(neuron, x.clone(), unflatten(state, values))
            return output, flatten(new)

        old = flatten(state)
        spikes = [name for name in old if self.role(neuron, name) is Role.SPIKE and not self.feeds_back(neuron, name)]
        if spikes and late_uses(neuron, old, spikes, trial).own and not neuron.rhythm.is_always_on:
            raise UnsupportedNeuronError(
                f"{neuron.bare_class.__name__} is reset by its last spike, {spikes[0]}, which is zero after a pause. "
                "Reset it from a field of another name that holds a clone of the spike, or gate it with "
                "reset_on_wake=False to drop that reset."
            )

    def checked_step(self, neuron: nn.Module, x: Tensor, state: Any, may_pause: bool = False) -> tuple[Tensor, Any]:
        """Make `bare_step`, and watch it for state outside the tuple."""
        if self.is_vetted(neuron):
            return self.bare_step(neuron, x, state)
        if may_pause and isinstance(neuron, Gated) and neuron.reset_on_wake:
            self._refuse_late_reset(neuron, x, state)
        with refusing_undeclared_state(neuron, ()):
            return self.bare_step(neuron, x, state)


_FORMS: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()
"""Each neuron's tuple, empty. Making a fresh state only for its type would leave dead constants in an export."""


def flatten(fields: Any, prefix: str = "") -> State:
    """Returns a nested named tuple as a mapping from dotted names to tensors."""
    state: State = {}
    for name, value in zip(fields._fields, fields, strict=True):
        if isinstance(value, tuple):
            state.update(flatten(value, f"{prefix}{name}."))
        else:
            state[prefix + name] = value
    return state


def unflatten(template: Any, state: State, prefix: str = "", cls: Any = None) -> Any:
    """Undoes `flatten`, with the types of `template`, or with `cls` for the outermost."""
    if not prefix and template._fields == tuple(state):
        return (type(template) if cls is None else cls)(*state.values())
    values = [
        unflatten(value, state, f"{prefix}{name}.") if isinstance(value, tuple) else state[prefix + name]
        for name, value in zip(template._fields, template, strict=True)
    ]
    return (type(template) if cls is None else cls)(*values)


def with_clock(state: Any, t: Tensor | None = None) -> Any:
    """Returns `state` with a property `t`, its next step. That is `t` if given, else the one that its fields know."""
    if t is not None:
        state = unflatten(state, {name: clock.stamp(value.clone(), t) for name, value in flatten(state).items()})
    return _clocked_type(type(state))(*state)


def _clocked_type(cls: Any) -> Any:
    if cls not in _clocked_types:
        members = {
            "bare_type": cls,
            "t": property(lambda self: clock.now(clock.step_of(flatten(self).values()), None)),
            "__reduce__": lambda self: (with_clock, (cls(*self),)),
        }
        _clocked_types[cls] = cls if hasattr(cls, "bare_type") else type(cls.__name__, (cls,), members)
    return _clocked_types[cls]


_clocked_types: dict[type, Any] = {}
