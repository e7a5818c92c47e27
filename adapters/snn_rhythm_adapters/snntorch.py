"""snnTorch's neurons. Classes are registered by name, so that those missing from an older release cost nothing."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated, Phase, Role, State, bare_class_of
from snn_rhythm.conventions import AttributeAdapter, AttributeGate
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.registry import refuse, register_adapter


class _ResetListener:
    """Stands in snnTorch's list of neurons, to notice `snntorch.utils.reset`.

    That function assigns zeros to the buffers of every listed neuron. The neuron cannot tell this from a user's
    assignment, but nothing else ever writes to the listener.
    """

    _neuron: "weakref.ref[SnnTorchGate]"

    def __init__(self, neuron: "SnnTorchGate") -> None:
        vars(self)["_neuron"] = weakref.ref(neuron)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes snnTorch's isinstance checks for as long as the neuron lives and is gated."""
        neuron = self._neuron()
        return neuron.bare_class if isinstance(neuron, Gated) else _ResetListener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._neuron(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if neuron := self._neuron():
            neuron.adapter.reset(neuron)


class SnnTorchGate(AttributeGate):
    """Adds snnTorch's ways of resetting, and the choice over its delayed reset."""

    gate_phase: Phase | None = None

    def on_gate(self) -> None:
        super().on_gate()
        self._listen_for_resets()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listen_for_resets()

    def _listen_for_resets(self) -> None:
        listed: Any = self.instances
        listed[:] = [entry for entry in listed if entry.__class__ is not _ResetListener]
        listed.append(_ResetListener(self))

    def mem_reset(self, mem: Tensor) -> Tensor:
        reset = super().mem_reset(mem)  # type: ignore[misc]
        may_reset = None if self.gate_phase is None else self.gate_phase.may_reset
        if may_reset is None or not getattr(self, "reset_delay", True):
            return reset
        return torch.where(may_reset, reset, 0)


class SnnTorchAdapter(AttributeAdapter):
    """For snnTorch neurons whose state has the input's shape."""

    mixin = SnnTorchGate

    def __init__(self, *variables: str) -> None:
        roles = {name: Role.SPIKE if name == "spk" else Role.HELD for name in variables}
        super().__init__(roles, scratch=("reset", "spk"))

    def is_vetted(self, neuron: nn.Module) -> bool:
        return bare_class_of(neuron).__module__.startswith("snntorch.")

    def check(self, neuron: nn.Module) -> None:
        super().check(neuron)
        if neuron.inhibition:
            raise UnsupportedNeuronError(
                "with inhibition=True a neuron that is off could win and silence those that are on. "
                "Use inhibition=False, or leave this layer ungated."
            )

    def twin(self, neuron: nn.Module) -> nn.Module:
        twin: Any = super().twin(neuron)
        # snnTorch branches on this buffer, which on a GPU would make the host wait.
        twin._buffers["reset_mechanism_val"] = twin.reset_dict[twin.reset_mechanism]
        return twin


class _LstmAdapter(SnnTorchAdapter):
    def state_shape(self, neuron: Any, x: Tensor) -> tuple[int, ...]:
        return len(x), neuron.hidden_size

    def hold(self, neuron: nn.Module, on: Tensor, old: State, output: Tensor, new: State) -> tuple[Tensor, State]:
        output, state = super().hold(neuron, on, old, output, new)
        neuron.spk = output
        return output, state


class _ConvLstmAdapter(_LstmAdapter):
    def state_shape(self, neuron: Any, x: Tensor) -> tuple[int, ...]:
        if (neuron.max_pool or neuron.avg_pool) and hasattr(neuron, "rhythm"):
            # Pooling shrinks the spikes but not the state, so only a wave per channel fits both.
            neuron.rhythm.per_channel = True
            if any(length > 1 for length in neuron.rhythm.fit((neuron.out_channels, *x.shape[2:]))[-2:]):
                raise ValueError(
                    f"a pooling SConv2dLSTM needs a rhythm of size ({neuron.out_channels}, 1, 1), "
                    f"got size {neuron.rhythm.size}"
                )
        return len(x), neuron.out_channels, *x.shape[2:]


class _DeltaAdapter(SnnTorchAdapter):
    """DeltaLeaky passes both of its variables as one tuple."""

    def given_state(self, arguments: Mapping[str, Any]) -> State:
        return super().given_state(dict(zip(self.roles, arguments.get("mem") or (), strict=False)))

    def state_arguments(self, neuron: nn.Module, state: State) -> tuple[Any, ...]:
        return ((state["mem"], state["mem_prev"]),)

    def returned_names(self, neuron: nn.Module) -> list[str]:
        return ["mem", "mem_prev"]


_ADAPTERS = {
    "alpha.Alpha": SnnTorchAdapter("syn_exc", "syn_inh", "mem"),
    "deltaleaky.DeltaLeaky": _DeltaAdapter("mem", "mem_prev"),
    "lapicque.Lapicque": SnnTorchAdapter("mem"),
    "leaky.Leaky": SnnTorchAdapter("mem"),
    "rleaky.RLeaky": SnnTorchAdapter("spk", "mem"),
    "rsynaptic.RSynaptic": SnnTorchAdapter("spk", "syn", "mem"),
    "sconv2dlstm.SConv2dLSTM": _ConvLstmAdapter("syn", "mem"),
    "slstm.SLSTM": _LstmAdapter("syn", "mem"),
    "synaptic.Synaptic": SnnTorchAdapter("syn", "mem"),
}
_WHOLE_SEQUENCE = {
    "associative.AssociativeLeaky": "snn.Leaky",
    "leakyparallel.LeakyParallel": "nn.Linear followed by snn.Leaky",
    "linearleaky.LinearLeaky": "nn.Linear followed by snn.Leaky",
    "stateleaky.StateLeaky": "snn.Leaky",
}

for _name, _adapter in _ADAPTERS.items():
    register_adapter(f"snntorch._neurons.{_name}", _adapter)
for _name, _alternative in _WHOLE_SEQUENCE.items():
    refuse(
        f"snntorch._neurons.{_name}",
        f"it computes a whole sequence at once. Use {_alternative}, which snn_rhythm.Sequential runs fused.",
    )
# Direct subclasses bring their own variables: `register` extends this entry with them.
register_adapter("snntorch._neurons.neurons.SpikingNeuron", SnnTorchAdapter())
