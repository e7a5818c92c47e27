"""Loading a gated state dict into a model that has not been gated."""

from collections.abc import Mapping
from typing import Any

from snn_rhythm.adapter import Gated
from snn_rhythm.frontends.compiling import uncompiled
from snn_rhythm.gating.gain import follow_state_dicts
from snn_rhythm.gating.gates import Module, check_gateable, device_of, gate, ungate
from snn_rhythm.gating.registry import is_neuron
from snn_rhythm.rhythms.rhythm import Rhythm


def load_state_dict(model: Module, state: Mapping[str, Any], *, strict: bool = True, assign: bool = False) -> Module:
    """Gate `model` as `state` was gated, load `state` into it, and return it. No example is needed.

    The rhythms and gains that `model` had are replaced, so a state dict of the bare model leaves it bare.

    Args:
        model: A module of the same structure as the one that was saved.
        state: A `state_dict()`. From a Lightning checkpoint it is `checkpoint["state_dict"]`.
        strict: As in `torch.nn.Module.load_state_dict`. Even without it, a rhythm that has no neuron is refused.
        assign: As in `torch.nn.Module.load_state_dict`.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a state dict, as torch.load returns it, got {type(state).__name__}")
    plain = uncompiled(model)
    neurons = {name: part for name, part in plain.named_modules(remove_duplicate=False) if is_neuron(part)}
    suffix = ".rhythm.period"
    gated = [f".{key}"[1 : -len(suffix)] for key in state if f".{key}".endswith(suffix)]
    if unknown := [name for name in gated if name not in neurons]:
        raise ValueError(f"the state dict has rhythms for {unknown}, but the model's neurons are {list(neurons)}")
    if not state.keys() & plain.state_dict().keys() and plain.state_dict():
        raise ValueError(f"the state dict has no key of the model's. Its first keys are {list(state)[:5]}")
    for name in gated:
        if not isinstance(neurons[name], Gated):
            check_gateable(neurons[name])
    ungate(plain)
    for neuron in dict.fromkeys(neurons[name] for name in gated):
        gate(neuron, Rhythm().to(device_of(plain)))
    follow_state_dicts(plain)
    plain.load_state_dict(state, strict=strict, assign=assign)
    return model
