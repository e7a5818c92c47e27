"""What a model's neuron layers are for, from an example call or else from their order."""

import dataclasses
import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from snn_rhythm import clock
from snn_rhythm.adapter import features_of
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.gating.gates import observe
from snn_rhythm.gating.registry import named_neurons, supported_neurons
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.support import private

_INPUT = None
_WEIGHTED = ("linear", "conv", "matmul", "mm", "einsum", "lstm", "gru", "rnn", "attention", "tensordot")


@dataclass
class Layer:
    """One neuron layer. What an example would have shown is None without one."""

    is_output: bool = False
    hears_input: bool = False
    """No other neurons come before it."""
    features: tuple[int, ...] | None = None
    steps: int | None = None
    values_per_step: float | None = None
    """Of the model's input, for one sample."""
    has_still_input: bool = False
    """It, or a layer before it, is given the same at every step."""
    has_events: bool = False
    """The model's input holds only whole numbers, as spikes and counts do."""
    width: int | None = None
    """Of the `Linear` just before it, where there is no example."""


def survey_by_order(model: nn.Module) -> dict[str, Layer]:
    """The last neuron layer is the output, unless the model has weights to spare after it."""
    neurons = dict(named_neurons(model))
    inside = {part for neuron in neurons.values() for part in neuron.modules()}
    parts = [part for part in model.modules() if part in neurons.values() or (part not in inside and _weights(part))]
    weighted = [part for part in parts if part not in inside]
    # Where all neurons are declared before all weights, only their numbers tell whether there is a readout.
    declared_apart = len(neurons) > 1 and parts[len(neurons) :] == weighted
    has_readout = parts[-1] not in inside and not (declared_apart and len(weighted) <= len(neurons))
    layers = {name: Layer() for name in neurons}
    first, last = (layers[list(neurons)[end]] for end in (0, -1))
    first.hears_input, last.is_output = True, not has_readout
    for before, part in itertools.pairwise(parts):
        if isinstance(before, nn.Linear) and part in inside:
            layers[next(name for name in neurons if neurons[name] is part)].width = before.out_features
    if isinstance(parts[0], nn.Linear):
        for layer in layers.values():
            layer.values_per_step = parts[0].in_features
    return layers


def _weights(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in module.parameters(recurse=False))


def survey_by_example(model: nn.Module, inputs: tuple[Any, ...], ungated: Container[str] = ()) -> dict[str, Layer]:
    """The layers that run in `model(*inputs)`, in the order of their first steps. The call leaves no trace.

    Only those that are to stay `ungated` may run with several shapes.
    """
    inputs = private.tree_map_only(Tensor, torch.clone, inputs)
    tensors = [leaf for leaf in private.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    flow = _Flow(dict(supported_neurons(model)), tensors, ungated)
    with leaving_no_trace(model, *(tensor.device for tensor in tensors)), torch.no_grad():
        observe(model, flow.see)
        with flow:
            result = model(*inputs)
    results = private.tree_leaves(vars(result) if dataclasses.is_dataclass(result) else result)
    returned = flow.sources_of(results)
    values = [tensor.to_dense() for tensor in tensors]
    largest = max(values, key=torch.numel, default=torch.zeros(1)).float()
    is_blank = bool(largest.min() == largest.max())  # It stands for a shape, and says nothing of the data.
    is_still = not is_blank and all(layer.has_still_input for layer in flow.layers.values() if layer.hears_input)
    for name, layer in flow.layers.items():
        layer.has_events = not is_blank and torch.equal(largest, largest.round())
        is_last = name == flow.last
        layer.is_output = name not in flow.read_by_weights or (is_last and name in returned and name in flow.fed_back)
        layer.values_per_step = _values_per_step(largest, flow.batch, layer.steps or 1)
        layer.has_still_input = is_still and (layer.steps or 1) > 1
    return flow.layers


def _values_per_step(x: Tensor, batch: int, steps: int) -> float:
    """An input that cannot be cut into so many steps is coded anew at each, as an image is by a rate."""
    values = x.numel() / batch
    is_sequence = values % steps == 0 or any(0 <= size - steps <= 2 for size in x.shape)
    return values / steps if is_sequence else values


class _Flow(TorchFunctionMode):
    """Follows, for each tensor, the layers from which it has come with no weights in between."""

    def __init__(self, neurons: dict[str, nn.Module], inputs: list[Tensor], excused: Container[str]) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}
        self.read_by_weights: set[str | None] = set()
        self.fed_back: set[str | None] = set()
        self.batch, self.last = 1, ""
        self._owners = {id(weight): name for name, neuron in neurons.items() for weight in neuron.parameters()}
        self._sources = WeakIdKeyDictionary()
        self._first_inputs: dict[str, Tensor] = {}
        self._excused = excused
        self._calls: dict[str, int] = {}
        for tensor in inputs:
            self._sources[tensor] = frozenset([(_INPUT, True)])

    def sources_of(self, values: list[Any]) -> set[str | None]:
        return {name for name, is_direct in self._paths(values) if is_direct}

    def _paths(self, values: list[Any]) -> frozenset[tuple[str | None, bool]]:
        return frozenset().union(*(self._sources.get(value, ()) for value in values if isinstance(value, Tensor)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), clock.name_of(func)
        values = private.tree_leaves((args, kwargs))
        paths = self._paths(values)
        if paths and any(word in name.strip("_") for word in _WEIGHTED):
            own = {self._owners[id(value)] for value in values if id(value) in self._owners}
            self.read_by_weights |= self.sources_of(values) - own
            paths = frozenset((source, False) for source, _ in paths)
        if paths and not name.endswith("_like") and not name.startswith("new_"):
            for value in private.tree_leaves(args[0] if name == "__setitem__" else result):
                if isinstance(value, Tensor):
                    self._sources[value] = paths
        return result

    def see(self, name: str, step: Observation) -> Observation:
        largest = max([step.output, *step.state.values()], key=torch.numel)  # Norse's fields can be 0-d.
        features, paths = features_of({name: largest}), self._paths([step.input])
        senders = {source for source, _ in paths} - {_INPUT}
        if name not in self.layers:
            self.layers[name] = Layer(hears_input=not senders, features=features, steps=0, has_still_input=True)
            self._first_inputs[name], self.last = step.input.clone(), name
            self.batch = len(step.output) if step.output.ndim > 1 else 1
        layer, order = self.layers[name], list(self.layers)
        if layer.features != features and name not in self._excused:
            raise ValueError(
                f"layer {name!r} is used with the shapes {layer.features} and {features}, but a rhythm has one wave "
                "per neuron. Give each use a neuron object of its own, or exclude this one."
            )
        self.fed_back |= senders & set(order[order.index(name) + 1 :])
        self._calls[name] = self._calls.get(name, 0) + 1
        layer.steps = max(layer.steps or 0, min(step.t + 1, self._calls[name]))
        layer.has_still_input = layer.has_still_input and torch.equal(step.input, self._first_inputs[name])
        # Spikes that reach an output layer through no weights are as good as the output themselves.
        direct = frozenset(path for path in paths if path[1] and path[0] is not _INPUT)
        for value in (step.output, *step.state.values()):
            self._sources[value] = direct | {(name, True)}
        return step
