"""SpikingJelly's IF, LIF and parametric LIF nodes. It uses only the public protocol, as any other adapter can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Adapter, Gated, Phase, Role, State, Stepper, bare_class_of
from snn_rhythm.conventions import at_step, step_with_gate, without_step
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import refuse, register_adapter
from snn_rhythm_adapters.nir import guard_nir_export

_NEURONS = "spikingjelly.activation_based.neuron"
_METHODS = [f"{mode}{form}forward" for mode in ("", "single_step_", "multi_step_") for form in ("", "functional_")]


class NodeGate(Gated):
    """SpikingJelly builds both of its modes, `store_v_seq` and its resets on the first two methods."""

    def single_step_functional_forward(self, inputs: Any, states: Any) -> Any:
        spike, state = step_with_gate(self, inputs[0], {"v": states[0]})
        return (spike,), (state["v"],)

    def multi_step_functional_forward(self, inputs: Any, states: Any) -> Any:
        from spikingjelly.activation_based.base import MemoryModule

        return MemoryModule.multi_step_functional_forward(self, inputs, states)

    def materialize_states(self, inputs: Any, states: Any, step_mode: str) -> Any:
        (v,) = super().materialize_states(inputs, states, step_mode)  # type: ignore[misc]
        # A whole sequence from a reset is the one call that an exporter may take to start at step 0.
        is_whole = step_mode == "m" and not isinstance(states[0], Tensor)
        return (at_step({"v": v}, 0)["v"] if is_whole else v,)

    def on_ungate(self) -> None:
        if isinstance(self.v, Tensor):
            self.v: Any = without_step({"v": self.v})["v"]


class NodeAdapter(Adapter):
    """For a node whose one variable, `v`, takes `charge(node, x, v)`, fires and is reset.

    SpikingJelly's own step is one opaque operator, so the equations are restated for the kernels' sake.
    """

    mixin = NodeGate
    libraries = ("spikingjelly",)

    def __init__(self, charge: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
        self.charge = charge

    def check(self, neuron: Any) -> None:
        bare = bare_class_of(neuron)
        own = [name for name in _METHODS if not getattr(bare, name).__module__.startswith("spikingjelly.")]
        owner = next(base for base in bare.__mro__ if "single_step_functional_forward" in vars(base))
        is_known = f"{owner.__module__}.{owner.__name__}".removeprefix(f"{_NEURONS}.") in _CHARGES
        if own or not is_known or [name for name, _ in neuron.named_memories()] != ["v"]:
            raise UnsupportedNeuronError(
                f"{bare.__name__} changes the dynamics of its base class, so it needs an adapter of its own"
            )

    def is_vetted(self, neuron: nn.Module) -> bool:
        return True

    def role(self, neuron: nn.Module, name: str) -> Role:
        return Role.HELD

    def initial_state(self, neuron: Any, x: Tensor) -> State:
        self.check(neuron)
        return {"v": torch.zeros_like(x) + neuron.get_reset_value("v")}

    def step(self, neuron: Any, x: Tensor, state: State, phase: Phase | None) -> tuple[Tensor, State]:
        v = self.charge(neuron, x, state["v"])
        spike = neuron.surrogate_function(v - neuron.v_threshold)
        fired = spike.detach() if neuron.detach_reset else spike
        if neuron.v_reset is None:
            return spike, {"v": neuron.apply_soft_reset(v, fired, neuron.v_threshold)}
        return spike, {"v": neuron.apply_hard_reset(v, fired, neuron.v_reset)}

    def call(self, neuron: Any, x: Tensor, state: State, t: int | Tensor) -> tuple[Tensor, State]:
        kept = neuron.v, neuron.v_seq
        neuron.v = (at_step(state, t) if isinstance(neuron, Gated) else state)["v"]
        try:
            spike = neuron(x) if neuron.step_mode == "s" else neuron(x[None])[0]
            return spike, without_step({"v": neuron.v})
        finally:
            neuron.v, neuron.v_seq = kept

    def reset(self, neuron: Any) -> None:
        neuron.reset()

    def intercept(self, neuron: Any, stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
        self.check(neuron)
        if neuron.store_v_seq or kwargs or len(args) != 1:
            raise UnsupportedNeuronError("a SpikingJelly node has store_v_seq=True, or is given more than its input")
        (v,) = bare_class_of(neuron).materialize_states(neuron, args, (neuron.v,), neuron.step_mode)  # type: ignore[attr-defined]
        state, spikes = {"v": v}, []
        for x in args if neuron.step_mode == "s" else args[0].unbind(0):
            spike, state = stepper.advance(x, state)
            spikes.append(spike)
        neuron.v = state["v"]
        return spikes[0] if neuron.step_mode == "s" else torch.stack(spikes)


def _leak(node: Any, x: Tensor, v: Tensor, scaled: Callable[[Tensor], Tensor]) -> Tensor:
    excess = v - node.v_reset if node.v_reset else v
    return v + scaled(x - excess) if node.decay_input else v - scaled(excess) + x


def _if_charge(node: Any, x: Tensor, v: Tensor) -> Tensor:
    return v + x


def _lif_charge(node: Any, x: Tensor, v: Tensor) -> Tensor:
    return _leak(node, x, v, lambda change: change / node.tau)


def _plif_charge(node: Any, x: Tensor, v: Tensor) -> Tensor:
    return _leak(node, x, v, lambda change: change * node.w.sigmoid())


_CHARGES = {"integrate_and_fire.IFNode": _if_charge, "lif.LIFNode": _lif_charge, "plif.ParametricLIFNode": _plif_charge}

for _name, _charge in _CHARGES.items():
    register_adapter(f"{_NEURONS}.{_name}", NodeAdapter(_charge))
for _name in ("BaseNode", "SimpleBaseNode"):
    refuse(f"{_NEURONS}.base_node.{_name}", "of SpikingJelly's nodes, use IFNode, LIFNode or ParametricLIFNode.")
guard_nir_export()
