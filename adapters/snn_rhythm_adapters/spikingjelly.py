"""SpikingJelly's nodes and stateful layers. It uses only the public protocol, as any other adapter can."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Adapter, Gated, Phase, Role, State, StatefulLayer, Stepper, bare_class_of
from snn_rhythm.conventions import (
    at_step,
    forget_last_state,
    refusing_undeclared_state,
    step_with_gate,
    step_with_stepper,
    without_step,
)
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import refuse, register_adapter, register_stateful
from snn_rhythm_adapters.nir import guard_nir_export
from snn_rhythm_adapters.spikingjelly_equations import EQUATIONS

_PACKAGE = "spikingjelly.activation_based"
_NEURONS = f"{_PACKAGE}.neuron"
_STEP = "single_step_functional_forward"
_METHODS = [f"{mode}{form}forward" for mode in ("", "single_step_", "multi_step_") for form in ("", "functional_")]

Advance = Callable[[Tensor, State], tuple[Tensor, State]]


class NodeGate(Gated):
    """It replaces each method by which SpikingJelly makes steps, since some of those go straight to a kernel."""

    adapter: "NodeAdapter"

    def single_step_forward(self, x: Tensor) -> Tensor:
        return self._run(x, "s")

    def multi_step_forward(self, x_seq: Tensor) -> Tensor:
        return self._run(x_seq, "m")

    def _run(self, x: Tensor, step_mode: str) -> Tensor:
        state = self._start(x, tuple(self.memories()), step_mode)  # type: ignore[operator]
        return self.adapter.run(self, x, step_mode, state, functools.partial(step_with_gate, self))

    def single_step_functional_forward(self, inputs: Any, states: Any) -> Any:
        spike, state = step_with_gate(self, inputs[0], dict(zip(_memories(self), states, strict=True)))
        return (spike,), tuple(state.values())

    def multi_step_functional_forward(self, inputs: Any, states: Any) -> Any:
        from spikingjelly.activation_based.base import MemoryModule

        return MemoryModule.multi_step_functional_forward(self, inputs, states)

    def materialize_states(self, inputs: Any, states: Any, step_mode: str) -> Any:
        return tuple(self._start(inputs[0], states, step_mode).values())

    def _start(self, x: Tensor, states: Any, step_mode: str) -> State:
        state = self.adapter.materialized(self, x, states, step_mode)
        # A whole sequence from a reset is the one call that an exporter may take to start at step 0.
        return at_step(state, 0) if step_mode == "m" and not isinstance(states[0], Tensor) else state

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        forget_last_state(self)

    def on_ungate(self) -> None:
        self.adapter.write(self, without_step(self.adapter.read(self)))


class NodeAdapter(Adapter):
    """Serves nodes whose step gives one output, and whose memories, all held, have the input's shape."""

    mixin = NodeGate
    caches = ("spikingjelly.activation_based.functional.net_config._RESET_MODULE_CACHE",)
    scratch = ()
    own_step = _STEP
    """A subclass may give its own dynamics in this method."""

    def check(self, neuron: Any) -> None:
        bare = bare_class_of(neuron)
        own = [name for name in _METHODS if not _is_hosts(getattr(bare, name)) and name != self.own_step]
        # A subclass that adds a memory but no step of its own changes it by some other way.
        is_known = not _is_hosts(getattr(bare, _STEP)) or self.own_step != _STEP or _has_hosts_memories(neuron)
        if own or not is_known:
            raise UnsupportedNeuronError(
                f"{bare.__name__} changes the dynamics of its base class outside of {self.own_step}, "
                "so it needs an adapter of its own"
            )

    def is_vetted(self, neuron: nn.Module) -> bool:
        cls: type = bare_class_of(neuron)
        return _has_hosts_step(cls)

    def role(self, neuron: nn.Module, name: str) -> Role:
        return Role.HELD

    def roles_of(self, neuron: nn.Module) -> dict[str, Role]:
        """Return the attributes that a call writes."""
        return dict.fromkeys([*_memories(neuron), *_RECORDS], Role.HELD)

    def initial_state(self, neuron: Any, x: Tensor) -> State:
        self.check(neuron)
        return self.materialized(neuron, x, tuple(map(neuron.get_reset_value, _memories(neuron))), "s")

    def materialized(self, neuron: Any, x: Tensor, states: Any, step_mode: str) -> State:
        """Return the memories `states` as tensors with the shape of a step of `x`."""
        values = bare_class_of(neuron).materialize_states(neuron, (x,), tuple(states), step_mode)  # type: ignore[attr-defined]
        state, shape = dict(zip(_memories(neuron), values, strict=True)), x.shape[step_mode == "m" :]
        for name, value in state.items():
            if not isinstance(value, Tensor | int | float):
                raise UnsupportedNeuronError(f"the memory {name!r} of {bare_class_of(neuron).__name__} is no tensor")
            if not isinstance(value, Tensor) or value.shape != shape:
                state[name] = x.new_zeros(shape) + value
        return state

    def step(self, neuron: Any, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        cls: type = bare_class_of(neuron)
        if (equations := _equations_of(cls)) is not None:
            return equations(neuron, x, state)
        if self.is_vetted(neuron):
            return self.bare_step(neuron, x, state)
        twin = _bare_twin(neuron)
        with refusing_undeclared_state(twin, ["_memories"]):
            return self.bare_step(twin, x, {name: value.clone() for name, value in state.items()})

    def bare_step(self, neuron: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Make the class's own step."""
        outputs, values = getattr(bare_class_of(neuron), _STEP)(neuron, (x,), tuple(state.values()))
        if len(outputs) != 1:
            raise UnsupportedNeuronError(f"a step of {bare_class_of(neuron).__name__} has more than one output")
        return outputs[0], dict(zip(state, values, strict=True))

    def run(self, neuron: Any, x: Tensor, step_mode: str, state: State, advance: Advance) -> Tensor:
        """Do all that the node's `forward` does in `step_mode` from `state`, but make each step with `advance`."""
        stores_all, stores_v = getattr(neuron, "store_state_seqs", False), getattr(neuron, "store_v_seq", False)
        spikes, states = [], []
        for step in [x] if step_mode == "s" else x.unbind(0):
            spike, state = advance(step, state)
            spikes.append(spike)
            states += [state] * (stores_all or stores_v)
        self.write(neuron, state)
        if step_mode == "s":
            if stores_v and _appends_v(type(neuron)):  # type: ignore[arg-type]
                _append_v(neuron, state["v"])
            return spikes[0]
        if stores_all:
            neuron.state_seqs = [torch.stack([each[name] for each in states]) for name in state]
        elif stores_v:
            neuron.v_seq = torch.stack([each["v"] for each in states])
        return torch.stack(spikes)

    def call(self, neuron: Any, x: Tensor, state: State, t: int | Tensor) -> tuple[Tensor, State]:
        kept = dict(neuron.named_memories()) | {name: vars(neuron)[name] for name in _RECORDS if name in vars(neuron)}
        self.write(neuron, at_step(state, t) if isinstance(neuron, Gated) else state)
        try:
            spike = neuron(x) if neuron.step_mode == "s" else neuron(x[None])[0]
            return spike, without_step(self.read(neuron))
        finally:
            self.write(neuron, kept)

    def read(self, neuron: Any) -> State:
        return {name: value for name, value in neuron.named_memories() if isinstance(value, Tensor)}

    def write(self, neuron: nn.Module, state: State) -> None:
        for name, value in state.items():
            setattr(neuron, name, value)

    def reset(self, neuron: Any) -> None:
        neuron.reset()

    def intercept(self, neuron: Any, stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
        self.check(neuron)
        if kwargs or len(args) != 1:
            raise UnsupportedNeuronError("a SpikingJelly node is given more than its input")
        state = self.materialized(neuron, args[0], neuron.memories(), neuron.step_mode)
        return self.run(neuron, args[0], neuron.step_mode, state, functools.partial(step_with_stepper, neuron, stepper))


class SimpleNodeAdapter(NodeAdapter):
    """Serves `SimpleBaseNode`, whose step charges, fires and resets the memories on the module."""

    own_step = "single_step_forward"

    def is_vetted(self, neuron: nn.Module) -> bool:
        return _is_hosts(bare_class_of(neuron))

    def bare_step(self, neuron: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
        twin = _bare_twin(neuron) if self.is_vetted(neuron) else neuron
        self.write(twin, state)
        return twin.single_step_forward(x), self.read(twin)


class _Layers(StatefulLayer):
    def reset(self, layer: Any) -> None:
        if hasattr(layer, "reset"):
            layer.reset()

    @contextmanager
    def stepping(self, layer: Any) -> Iterator[None]:  # type: ignore[override]
        if "s" not in layer.supported_step_mode():
            raise UnsupportedNeuronError(
                f"{type(layer).__name__} takes whole sequences, so it cannot be run step by step. "
                "Keep it in a torch.nn.Sequential, and use snn_rhythm.compile."
            )
        parts = [part for part in layer.modules() if getattr(part, "step_mode", "s") != "s"]
        for part in parts:
            part.step_mode = "s"
        try:
            yield
        finally:
            for part in parts:
                part.step_mode = "m"


_RECORDS = ("v_seq", "state_seqs")


def _memories(neuron: Any) -> list[str]:
    return [name for name, _ in neuron.named_memories()]


def _is_hosts(definition: Any) -> bool:
    return definition.__module__.startswith("spikingjelly.")


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}".removeprefix(f"{_NEURONS}.")


def _has_hosts_memories(neuron: Any) -> bool:
    variables = next(_NODES[name] for name in map(_name_of, type(neuron).__mro__) if name in _NODES)
    return _memories(neuron) == variables.split()


@functools.cache
def _has_hosts_step(cls: type) -> bool:
    return _is_hosts(getattr(cls, _STEP))


@functools.cache
def _equations_of(cls: type) -> Any:
    return EQUATIONS.get(_name_of(next(base for base in cls.__mro__ if _STEP in vars(base) and base is not NodeGate)))


@functools.cache
def _appends_v(cls: type) -> bool:
    """Returns whether single steps go into `v_seq`."""
    names = {*map(_name_of, cls.__mro__)}
    return "base_node.BaseNode" in names and "lif_variants.ComplementaryLIFNode" not in names


def _append_v(neuron: Any, v: Tensor) -> None:
    earlier, step = neuron.v_seq, without_step({"v": v})["v"].unsqueeze(0)
    fits = earlier is not None and (earlier.shape[1:], earlier.device, earlier.dtype) == (v.shape, v.device, v.dtype)
    neuron.v_seq = torch.cat([earlier, step]) if fits else step.clone()


def _bare_twin(neuron: Any) -> Any:
    """Returns an ungated copy that shares the node's parameters, and can be stepped without changing it."""
    twin = object.__new__(bare_class_of(neuron))
    vars(twin).update(vars(neuron), _memories=dict(neuron.named_memories()))
    return twin


_NODES = {
    "adapt.IzhikevichNode": "v w",
    "base_node.BaseNode": "v",
    "integrate_and_fire.ActivationAwareIFNode": "v",
    "lif_variants.ComplementaryLIFNode": "v m",
    "lif_variants.CUBALIFNode": "v c",
    "resonate.RAFNode": "v u",
    "spikezip.STBIFNode": "q acc_q cur_output",
}
"""Each stands for its subclasses too, and has these memories."""
_REFUSED = {
    "it weighs the inputs of several steps, and has no state to hold": ["psn.PSN", "psn.MaskedPSN", "psn.SlidingPSN"],
    "it computes a whole sequence at once": [
        *("dsr.DSRIFNode", "dsr.DSRLIFNode", "few_spike.FewSpikeNode", "lif_variants.GatedLIFNode"),
        *("inter_layer_connection.ILCBaseNode", "noisy.NoisyBaseNode"),
    ],
    "its step is compiled from a function that the gate cannot see": ["flexsn.FlexSN"],
    "it normalises its potentials, those of paused neurons included": ["mpbn.MPBNBaseNode"],
    "it returns a trace beside its spikes": ["online_learning.OTTTLIFNode"],
}

for _name in _NODES:
    register_adapter(f"{_NEURONS}.{_name}", NodeAdapter())
register_adapter(f"{_NEURONS}.base_node.SimpleBaseNode", SimpleNodeAdapter())
for _reason, _names in _REFUSED.items():
    for _name in _names:
        refuse(f"{_NEURONS}.{_name}", f"{_reason}. Use LIFNode or ParametricLIFNode, or exclude the layer.")
for _package in (_NEURONS, "spikingjelly.clock_driven.neuron"):
    refuse(
        f"{_package}.BaseNode",
        'it is from SpikingJelly 0.0.0.0.14 or earlier, and 2.0 is needed: pip install "spikingjelly>=2.0.0".',
    )
for _name in ("base.MemoryModule", "neuron.base_node.NonSpikingBaseNode", "neuron.noisy.NoisyNonSpikingBaseNode"):
    register_stateful(f"{_PACKAGE}.{_name}", _Layers())
guard_nir_export()
