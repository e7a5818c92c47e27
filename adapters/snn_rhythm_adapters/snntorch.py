"""snnTorch's neurons. Those that the installed release lacks are passed over."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import snntorch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated, Role, State
from snn_rhythm.conventions import AttributeAdapter, AttributeGate
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import adapter_for, refuse, register_adapter
from snn_rhythm.neurons import Neuron
from snn_rhythm.phase import Phase
from snn_rhythm.support.features import Feature
from snn_rhythm.support.private import buffers_of
from snn_rhythm_adapters.nir import guard_nir_export


class SnnTorchGate(AttributeGate):
    """Adds the choice over snnTorch's delayed reset."""

    gate_phase: Phase | None = None

    def mem_reset(self, mem: Tensor) -> Tensor:
        # snnTorch detaches the result, and building a graph only to drop it takes as long as holding the state.
        reset = super().mem_reset(mem.detach() if self.adapter.is_vetted(self) else mem)  # type: ignore[misc]
        is_delayed = self.gate_phase is not None and getattr(self, "reset_delay", True)
        return self.gate_phase.wake(reset) if is_delayed else reset  # type: ignore[union-attr]


class SnnTorchAdapter(AttributeAdapter):
    """For snnTorch neurons whose state has the input's shape."""

    mixin = SnnTorchGate
    caches = ("SpikingNeuron.instances",)
    host_variables: tuple[str, ...] = ("spk",)

    def __init__(self, *variables: str) -> None:
        roles = {name: Role.SPIKE if name == "spk" else Role.HELD for name in variables}
        super().__init__(roles, scratch=("reset", "spk"))
        self.host_variables = variables

    def feeds_back(self, neuron: nn.Module, name: str) -> bool:
        return name in self.host_variables  # snnTorch finds its reset from the potential.

    def is_vetted(self, neuron: nn.Module) -> bool:
        cls: type = type(neuron)
        return _is_snntorchs_own(cls)

    def check(self, neuron: nn.Module) -> None:
        super().check(neuron)
        if neuron.inhibition:
            raise UnsupportedNeuronError(
                "with inhibition=True a neuron that is off could win and silence those that are on. "
                "Use inhibition=False, or leave this layer ungated."
            )

    @contextmanager
    def isolating(self, neurons: Iterable[nn.Module]) -> Iterator[None]:  # type: ignore[override]
        listed, own = snntorch.SpikingNeuron.instances, set(neurons)
        others = [entry for entry in listed if entry not in own]
        listed[:] = [entry for entry in listed if entry in own]
        try:
            yield
        finally:
            listed[:0] = others

    def twin(self, neuron: nn.Module) -> nn.Module:
        twin: Any = super().twin(neuron)
        # snnTorch branches on this buffer, which on a GPU would make the host wait.
        buffers_of(twin)["reset_mechanism_val"] = twin.reset_dict[twin.reset_mechanism]
        return twin


@functools.cache
def _is_snntorchs_own(cls: Any) -> bool:
    return getattr(cls, "bare_class", cls).__module__.startswith("snntorch.")


class _LstmAdapter(SnnTorchAdapter):
    def state_shape(self, neuron: Any, x: Tensor) -> tuple[int, ...]:
        return x.shape[0], neuron.hidden_size

    def hold(self, neuron: nn.Module, on: Tensor, old: State, output: Tensor, new: State) -> tuple[Tensor, State]:
        output, state = super().hold(neuron, on, old, output, new)
        neuron.spk = output
        return output, state


class _ConvLstmAdapter(_LstmAdapter):
    def needs_wave_per_channel(self, neuron: Any) -> bool:
        return bool(neuron.max_pool or neuron.avg_pool)

    def state_shape(self, neuron: Any, x: Tensor) -> tuple[int, ...]:
        if self.needs_wave_per_channel(neuron) and hasattr(neuron, "rhythm"):
            # Pooling shrinks the spikes but not the state, so only a wave per channel fits both.
            neuron.rhythm.per_channel = True
            if any(length > 1 for length in neuron.rhythm.fit((neuron.out_channels, *x.shape[2:]))[-2:]):
                raise ValueError(
                    f"a pooling SConv2dLSTM needs a rhythm of size ({neuron.out_channels}, 1, 1), "
                    f"got size {neuron.rhythm.size}"
                )
        return x.shape[0], neuron.out_channels, *x.shape[2:]


class _DeltaAdapter(SnnTorchAdapter):
    """DeltaLeaky passes both of its variables as one tuple."""

    def given_state(self, arguments: Mapping[str, Any]) -> State:
        pairs = zip(self.roles, arguments.get("mem") or (), strict=False)
        return {name: value for name, value in pairs if value is not None}

    def state_arguments(self, neuron: nn.Module, state: State) -> tuple[Any, ...]:
        return ((state["mem"], state["mem_prev"]),)

    def returned_names(self, neuron: nn.Module) -> list[str]:
        return ["mem", "mem_prev"]


_ADAPTERS = {
    "Alpha": SnnTorchAdapter("syn_exc", "syn_inh", "mem"),
    "DeltaLeaky": _DeltaAdapter("mem", "mem_prev"),
    "Lapicque": SnnTorchAdapter("mem"),
    "Leaky": SnnTorchAdapter("mem"),
    "RLeaky": SnnTorchAdapter("spk", "mem"),
    "RSynaptic": SnnTorchAdapter("spk", "syn", "mem"),
    "SConv2dLSTM": _ConvLstmAdapter("syn", "mem"),
    "SLSTM": _LstmAdapter("syn", "mem"),
    "Synaptic": SnnTorchAdapter("syn", "mem"),
}
_WHOLE_SEQUENCE = {
    "AssociativeLeaky": "snn.Leaky",
    "LeakyParallel": "nn.Linear followed by snn.Leaky",
    "LinearLeaky": "nn.Linear followed by snn.Leaky",
    "StateLeaky": "snn.Leaky",
}

for _name, _adapter in _ADAPTERS.items():
    if hasattr(snntorch, _name):
        register_adapter(getattr(snntorch, _name), _adapter)
for _name, _alternative in _WHOLE_SEQUENCE.items():
    if hasattr(snntorch, _name):
        refuse(
            getattr(snntorch, _name),
            f"it computes a whole sequence at once. Use {_alternative}, which snn_rhythm.Sequential runs fused.",
        )
# Direct subclasses bring their own variables: `register` extends this entry with them.
register_adapter(snntorch.SpikingNeuron, SnnTorchAdapter())


def _also_resetting_ours(find_classes: Callable[..., None]) -> Callable[..., None]:
    def find_and_reset(net: nn.Module, *args: Any, **kwargs: Any) -> None:
        for module in net.modules():
            if isinstance(module, Gated | Neuron):
                adapter_for(module).reset(module)
        return find_classes(net, *args, **kwargs)

    return find_and_reset


# `utils.reset` knows a fixed list of classes, and misses copies. This is the one call in it that is given the model,
# and replacing `reset` itself would not reach those who have already imported it by name.
Feature("snntorch.utils.reset may miss gated neurons and their clocks; call snn_rhythm.reset(net) instead").patch(
    "snntorch.utils._layer_check", _also_resetting_ours
)
guard_nir_export()
