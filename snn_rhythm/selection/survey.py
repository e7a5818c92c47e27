"""What a model's neuron layers are for, from an example call or else from their order."""

import dataclasses
import itertools
import math
import statistics
import sys
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated
from snn_rhythm.gating.gates import observe
from snn_rhythm.gating.registry import named_neurons
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.selection.batch_axis import batch_axes
from snn_rhythm.selection.flow import Flow, Layer, Reader, Weight
from snn_rhythm.selection.task import Output, Sizes, Task, task_of_result, task_of_target
from snn_rhythm.support import private


@dataclass
class Survey:
    layers: dict[str, Layer]
    """In the order of their first steps."""
    readers: dict[Weight, Reader] = field(default_factory=dict)
    """The weights that can take a gain."""
    task: Task = Task.WHOLE
    is_task_guessed: bool = True
    batch: int = 1

    def hidden_duty(self, model: nn.Module) -> float:
        """The mean duty over all hidden neurons of `model`, which is the surveyed model or a gated copy of it."""
        hidden = {model.get_submodule(name): layer for name, layer in self.layers.items() if not layer.is_output}
        duties = [neuron.rhythm.mean_duty if isinstance(neuron, Gated) else 1 for neuron in hidden]
        sizes = [math.prod(layer.shape or ()) for layer in hidden.values()]
        return statistics.fmean(duties, sizes) if hidden else 1.0


def survey_by_order(model: nn.Module) -> Survey:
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
    return Survey(layers)


def _weights(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in module.parameters(recurse=False))


def survey_by_example(
    model: nn.Module, example: Any, *, steps: int | None = None, target: Any = None, ungated: Container[str] = ()
) -> Survey:
    """From a call of `model` that leaves no trace. Only layers that are to stay `ungated` may have several shapes.

    A layer's `steps` is None if the call is a single step and `steps` is not given.
    """
    inputs = inputs_of(example)
    with _without_torch_compile():
        flow, results = _followed(model, inputs, ungated)
        layers = flow.layers
        if not layers:
            raise ValueError(f"no neuron of {type(model).__name__} ran on the example")
        axes = batch_axes(model, inputs, {name: layer.shape or () for name, layer in layers.items()})
    for name, axis in axes.items():
        layers[name].batch_axis = axis
    first = next(iter(layers.values()))
    batch = first.shape[first.batch_axis] if first.shape and first.batch_axis is not None else 1

    tensors = [leaf for leaf in private.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    x = max(tensors, key=torch.numel, default=torch.zeros(1)).to_dense().float()
    ran = max(layer.steps or 1 for layer in layers.values())
    is_blank = bool(x.min() == x.max())  # It stands for a shape, and says nothing of the data.
    is_still = ran > 1 and not is_blank and all(layer.has_still_input for layer in layers.values() if layer.hears_input)
    origins = [origin for result in results if (origin := flow.origin_of(result))]
    returned = {name for origin in origins for name in origin.direct}
    for name, layer in layers.items():
        is_last = name == list(layers)[-1]
        layer.is_output = name not in flow.read_by_weights or (is_last and name in returned and name in flow.fed_back)
        layer.is_integrator = layer.is_output and not any(name in origin.senders for origin in origins)
        if steps is not None or ran == 1:
            layer.steps = steps

    outputs, sizes = _outputs(flow, results), Sizes(steps or ran, batch, _values_per_step(x, batch, ran))
    if target is not None:
        task = task_of_target(target, [] if ran == 1 else outputs, sizes)
    else:
        task = Task.WHOLE if is_still else task_of_result(outputs, sizes, is_one_step=ran == 1)
    return Survey(layers, flow.readers(), task, target is None, batch)


def inputs_of(example: Any) -> tuple[Any, ...]:
    """The arguments of the call that an example stands for."""
    return example if isinstance(example, tuple) else (example,)


def _without_torch_compile() -> AbstractContextManager[Any]:
    """Asking for it imports PyTorch's compiler, which takes seconds, and without which nothing has been compiled."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _followed(model: nn.Module, inputs: tuple[Any, ...], ungated: Container[str]) -> tuple[Flow, list[Any]]:
    inputs = private.tree_map_only(Tensor, torch.clone, inputs)
    tensors = [leaf for leaf in private.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    flow, hooks = Flow(model, tensors, ungated), []
    with leaving_no_trace(model, *(tensor.device for tensor in tensors)), torch.no_grad():
        try:
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.append(module.register_forward_pre_hook(flow.enter, prepend=True))
                    hooks.append(module.register_forward_hook(flow.leave, always_call=True))
            observe(model, flow.see)
            with flow:
                result = model(*inputs)
        finally:
            for hook in hooks:
                hook.remove()
    return flow, private.tree_leaves(vars(result) if dataclasses.is_dataclass(result) else result)


def _outputs(flow: Flow, results: list[Any]) -> list[Output]:
    last = {name for name, layer in flow.layers.items() if layer.is_output}
    return [
        Output(tuple(result.shape), bool(origin.senders & last), origin.reach)
        for result in results
        if (origin := flow.origin_of(result)) and origin.layers and result.ndim
        if not origin.direct or origin.direct & last  # Else it is the record of a hidden layer.
    ]


def _values_per_step(x: Tensor, batch: int, steps: int) -> float:
    """An input that cannot be cut into so many steps is coded anew at each, as an image is by a rate."""
    values = x.numel() / batch
    is_sequence = values % steps == 0 or any(0 <= size - steps <= 2 for size in x.shape)
    return values / steps if is_sequence else values
