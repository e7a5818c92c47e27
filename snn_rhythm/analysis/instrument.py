"""Copies of a model in which every neuron step can be watched or altered."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

from snn_rhythm.adapter import Gated
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.gating.gates import check_gateable, observe, reset
from snn_rhythm.gating.registry import named_neurons
from snn_rhythm.support.private import buffers_of


def working_copy(model: nn.Module) -> nn.Module:
    """A freshly reset copy in evaluation mode."""
    # State left by a training step is part of a graph, which deepcopy refuses.
    held = (value for module in model.modules() for value in (vars(module) | buffers_of(module)).values())
    memo = {id(value): value.detach() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    twin = copy.deepcopy(model, memo).eval()
    reset(twin)
    return twin


def instrumented(model: nn.Module, observer: Callable[[str, Observation], Observation]) -> nn.Module:
    """A working copy that passes every neuron step through `observer`."""
    twin = observe(working_copy(model), observer)
    neurons = [neuron for _, neuron in named_neurons(twin)]
    if not neurons:
        raise ValueError(f"{type(model).__name__} contains no known neuron")
    for neuron in neurons:
        if not isinstance(neuron, Gated):
            check_gateable(neuron)  # Raises: a measure that left this layer out would be wrong.
    return twin
