"""Finds out whether a neuron's output is a copy of one of its variables, as an integrator's voltage can be."""

import torch
from torch import Tensor

from snn_rhythm.adapter import Gated, Role, State
from snn_rhythm.support import private
from snn_rhythm.support.randomness import on_trial


def find_output_variable(neuron: Gated, x: Tensor, output: Tensor, new: State) -> None:
    """Notes the answer for `Adapter.output_variable`, once, given the input and the results of a bare step."""
    if "output" not in neuron.phases.notes and not private.is_transforming() and private.is_ordinary(output):
        with private.ignoring_torch_functions():  # It is no part of the call that a mode may be following.
            neuron.phases.notes["output"] = _copied_variable(neuron, x, output, new)


def _copied_variable(neuron: Gated, x: Tensor, output: Tensor, new: State) -> str | None:
    names = [name for name in new if neuron.adapter.role(neuron, name) is not Role.SPIKE]
    names = [] if any(value is output for value in new.values()) else _equal_to(output, new, names)
    # A silent layer's spikes equal any blank variable, and a held copy of the spikes is no voltage.
    for sign in (1, -1):
        if names:
            with on_trial(x.device):
                state = {name: sign * _uneven(value, seed) for seed, (name, value) in enumerate(new.items(), 1)}
                output, stepped = neuron.adapter.step(neuron, sign * _uneven(x, 0), state, None)
            is_voltage = output.is_floating_point() and output.all() and output.frac().any()
            names = _equal_to(output, stepped, names) if is_voltage else []
    return names[0] if names else None


def _equal_to(output: Tensor, state: State, names: list[str]) -> list[str]:
    return [name for name in names if torch.equal(state[name].to(output.dtype), output)]


def _uneven(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(like.shape, generator=generator, device="cpu") + 0.5).to(like)
