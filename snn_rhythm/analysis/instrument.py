"""Copies of a model in which every neuron step can be watched or altered."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snn_rhythm.adapter import Gated
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.gating.gates import check_gateable, observe, reset
from snn_rhythm.gating.registry import named_neurons


class _Detaching(TorchFunctionMode):
    """What a training step leaves on a model is part of a graph, which `deepcopy` refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy, even in the middle of training."""
    with _Detaching():
        return copy.deepcopy(model)


def working_copy(model: nn.Module) -> nn.Module:
    """A freshly reset copy in evaluation mode."""
    twin = copy_of(model).eval()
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
