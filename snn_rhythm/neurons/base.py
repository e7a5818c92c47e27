"""snnTorch's calling style, around dynamics that are written as a pure function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Role, State, bare_class_of
from snn_rhythm.conventions import AttributeAdapter
from snn_rhythm.gating.registry import load_plugins, register_adapter
from snn_rhythm.phase import Phase
from snn_rhythm.surrogates import Rectangular

PerNeuron = float | Tensor
SpikeFunction = Callable[[Tensor], Tensor]

SPIKING_ROLES = {"spk": Role.SPIKE, "mem": Role.HELD, "owed": Role.HELD}
"""`owed` is the neuron's last spike in its own time: the delayed reset that a pause leaves pending."""


class Neuron(nn.Module, ABC):
    """A layer of `size` neurons. A call makes one step; the first state variable is the output.

    `state = neuron(x, *state)` takes and returns every variable, in the order of `roles`, each [B, size]; begin
    with `state = neuron.reset_mem()`. With `init_hidden=True`, `spk = neuron(x)` keeps the state on the module.

    Args:
        size: The number of neurons.
        roles: The state variables, in order.
        recurrent: Whether the layer's last spikes feed back to it through a linear map, `recurrent`.
        spike_grad: The spike function and its surrogate gradient; the default is equation 14's.
        init_hidden: Keep the state on the module and return only the output.
        output: With `init_hidden`, return the whole state anyway.
    """

    gate_phase: Phase | None = None

    def __init__(
        self,
        size: int,
        roles: Mapping[str, Role],
        *,
        recurrent: bool = False,
        spike_grad: SpikeFunction | None = None,
        init_hidden: bool = False,
        output: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"size must be a positive whole number, got {size!r}")
        load_plugins()  # They let the hosts' own resets reach this neuron.
        self.size = self.in_features = size
        self.roles = dict(roles)
        self.initial_values: dict[str, float] = {}
        self.recurrent = nn.Linear(size, size) if recurrent else None
        self.spike_grad = spike_grad or Rectangular()
        self.init_hidden, self.output = init_hidden, output
        for name in self.roles:
            self.register_buffer(name, torch.zeros(0), persistent=False)

    @abstractmethod
    def dynamics(self, x: Tensor, state: State) -> State:
        """The state after one step with input `x`, [B, in_features]."""

    def forward(self, input_: Tensor, *state: Tensor | None) -> Any:
        if input_.shape[-1] != self.in_features:
            raise ValueError(f"expected {self.in_features} input features, got a step of shape {tuple(input_.shape)}")
        if state and (self.init_hidden or len(state) != len(self.roles)):
            expected = "no state, as init_hidden=True" if self.init_hidden else f"the state {tuple(self.roles)}"
            raise TypeError(f"expected {expected}, got {len(state)} state arguments")
        shape = (*input_.shape[:-1], self.size)
        old = {}
        for name, given in zip(self.roles, state or [None] * len(self.roles), strict=True):
            value = getattr(self, name) if given is None else given
            old[name] = value if value.shape == shape else input_.new_full(shape, self.initial_values.get(name, 0.0))
        new = self.dynamics(input_, old)
        for name in self.roles:
            setattr(self, name, new[name])
        values = tuple(new[name] for name in self.roles)
        return values[0] if self.init_hidden and not self.output else values

    def reset_mem(self) -> tuple[Tensor, ...]:
        """Forget the state, and return a fresh one, which takes its shape from the next input."""
        for name in self.roles:
            setattr(self, name, getattr(self, name).new_zeros(0))
        return tuple(getattr(self, name) for name in self.roles)

    def detach_hidden(self) -> None:
        """Cut the stored state from the graph, for truncated BPTT. The clock runs on."""
        for name in self.roles:
            setattr(self, name, getattr(self, name).detach())

    def current(self, x: Tensor, state: State) -> Tensor:
        """The input plus the recurrent feedback, if there is any."""
        return x if self.recurrent is None else x + self.recurrent(state["spk"])

    def pending_reset(self, state: State) -> Tensor:
        """1 where this step must reset the membrane."""
        return state["owed"] if self.gate_phase is None else self.gate_phase.wake(state["owed"])

    def fire(self, mem: Tensor, threshold: PerNeuron) -> State:
        """The `SPIKING_ROLES` part of the new state."""
        spk = self.spike_grad(mem - threshold)
        # A separate tensor, because the gate tells the output from held variables by identity.
        return {"spk": spk, "mem": mem, "owed": spk.clone()}

    def per_neuron(
        self, name: str, value: PerNeuron, learn: bool, low: float = -torch.inf, high: float = torch.inf
    ) -> None:
        """Register `value`, which must lie strictly between `low` and `high`, as a [size] parameter or buffer."""
        values = self.checked(name, value, low, high)
        if learn:
            self.register_parameter(name, nn.Parameter(values))
        else:
            self.register_buffer(name, values)

    def checked(self, name: str, value: PerNeuron, low: float, high: float) -> Tensor:
        """`value` as a [size] tensor strictly between `low` and `high`."""
        values = torch.as_tensor(value, dtype=torch.get_default_dtype()).detach()
        if values.shape not in ((), (self.size,)):
            raise ValueError(f"{name} must be a number or have shape ({self.size},), got {tuple(values.shape)}")
        if not ((low < values) & (values < high)).all():
            raise ValueError(f"{name} must lie in ({low}, {high}), got {value!r}")
        return values.expand(self.size).clone()

    def _start_feedback_orthogonal(self) -> None:
        if self.recurrent is not None:
            nn.init.orthogonal_(self.recurrent.weight)
            nn.init.zeros_(self.recurrent.bias)

    def extra_repr(self) -> str:
        return f"size={self.size}"


class _NeuronAdapter(AttributeAdapter):
    def declared_roles(self, neuron: Any) -> Mapping[str, Role]:
        return neuron.roles | self.roles if self.roles else neuron.roles

    def feeds_back(self, neuron: Any, name: str) -> bool:
        return "owed" in neuron.roles or self.is_vetted(neuron)

    def is_vetted(self, neuron: nn.Module) -> bool:
        return bare_class_of(neuron).__module__.startswith("snn_rhythm.neurons.")

    def state_shape(self, neuron: Any, x: Tensor) -> tuple[int, ...]:
        return (*x.shape[:-1], neuron.size)

    def initial_state(self, neuron: Any, x: Tensor) -> State:
        shape, initial = self.state_shape(neuron, x), neuron.initial_values | self.initial
        return {name: x.new_full(shape, initial.get(name, 0.0)) for name in self.roles_of(neuron)}

    def argument_names(self, neuron: Any) -> tuple[str, ...]:
        return tuple(neuron.roles)

    def given_state(self, arguments: Mapping[str, Any]) -> State:
        return {name: value for name, value in arguments.items() if value is not None}


register_adapter(Neuron, _NeuronAdapter({}))
