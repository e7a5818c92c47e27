"""The reference engine: each layer in turn, one step at a time, through its ordinary call. It defines the results."""

from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated, State
from snn_rhythm.conventions import AttributeAdapter, at_step, without_step
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import adapter_for, named_neurons
from snn_rhythm.gating.traceless import keeping_randomness, leaving_no_trace
from snn_rhythm.sequence.layers import FoldTime, Pool, within
from snn_rhythm.sequence.stage import Stage
from snn_rhythm.support import private

States = dict[str, State]


def run_stage(stage: Stage, x: Any, carried: States, start: int | Tensor, lengths: Tensor | None) -> tuple[Any, States]:
    """One layer on [T, B, ...] from step `start`. Returns its output and the last state of each neuron layer in it."""
    layer = stage.layer
    if isinstance(layer, Pool):
        return private.tree_map(lambda sequence: layer(sequence, lengths), x), {}
    if not isinstance(x, Tensor):
        raise TypeError(f"layer {stage.name} is given {len(x)} tensors. Only a Pool can follow such a StateOf.")
    x = stage.accepted(x)
    if stage.adapter is None:
        return _run_block(stage, x, carried, start, lengths)
    # snnTorch's spikes are float32 whatever the model's precision, which the next weights would reject.
    dtype = None if private.autocast_state() else x.dtype
    state, outputs = stage.starting_state(x[0], carried.get(stage.name)), []
    names = stage.passed_on(state)
    for index, step in enumerate(x.unbind(0)):
        output, state = stage.adapter.call(layer, step, state, start + index)
        state = {name: value.to(dtype) for name, value in state.items()}
        outputs.append([output.to(dtype) if name is None else state[name] for name in names])
    sequences = tuple(torch.stack(steps) for steps in zip(*outputs, strict=True))
    return sequences[0] if len(names) == 1 else sequences, {stage.name: state}


def _run_block(
    stage: Stage, x: Tensor, carried: States, start: int | Tensor, lengths: Tensor | None
) -> tuple[Tensor, States]:
    """Any other layer. Neurons inside it, as in a residual block, must keep their state on the module."""
    layer = stage.layer
    inner = {name: (neuron, _inner_adapter(stage, neuron)) for name, neuron in named_neurons(layer, stage.name)}
    if isinstance(layer, FoldTime):
        return layer(x, None if lengths is None else within(lengths, len(x))), {}
    if lengths is not None and any(hasattr(part, "track_running_stats") and part.training for part in layer.modules()):
        raise ValueError(f"{_label(stage)} would take its statistics from padding too. Put it in snn_rhythm.FoldTime.")
    for name, (neuron, adapter) in inner.items():
        adapter.reset(neuron)
        if own := carried.get(name):
            adapter.write(neuron, at_step(own, start) if isinstance(neuron, Gated) else own)
    outputs = _steps_of_block(stage, x)
    states = {name: without_step(adapter.read(neuron)) for name, (neuron, adapter) in inner.items()}
    for neuron, adapter in inner.values():
        adapter.reset(neuron)
    return torch.stack(outputs), states


def _steps_of_block(stage: Stage, x: Tensor) -> list[Tensor]:
    layer, steps = stage.layer, x.unbind(0)
    before = _attributes(layer)
    try:
        first = layer(steps[0])
    except (RuntimeError, TypeError, IndexError, ValueError, AttributeError) as error:
        if isinstance(error, UnsupportedNeuronError):
            raise
        problem = f"{_label(stage)} cannot be called on one step, of shape {tuple(steps[0].shape)}: {error}"
        raise (ValueError if isinstance(layer, nn.Linear) else TypeError)(problem) from error
    if not isinstance(first, Tensor):
        raise TypeError(
            f"{_label(stage)} returns a {type(first).__name__}, not a tensor. "
            "If it is a neuron, declare its state with @snn_rhythm.register."
        )
    changed = [key for key, (mark, _) in _attributes(layer).items() if mark != before.get(key, (None,))[0]]
    if changed and not private.is_transforming() and _has_memory(layer, steps[0], changed):
        for part, name in changed:
            setattr(part, name, before[part, name][1]) if (part, name) in before else delattr(part, name)
        raise UnsupportedNeuronError(
            f"{_label(stage)} keeps {[name for _, name in changed]} from one step to the next, and nothing would reset "
            "it between sequences. Declare its state with @snn_rhythm.register(state=...)."
        )
    return [first, *map(layer, steps[1:])]


def _attributes(layer: nn.Module) -> dict[tuple[nn.Module, str], tuple[Any, Any]]:
    """Of the parts that are neither known neurons nor PyTorch's own: a mark that changes with each, and its value."""
    neurons = {part for _, neuron in named_neurons(layer) for part in neuron.modules()}
    unknown = [
        part for part in layer.modules() if part not in neurons and not type(part).__module__.startswith("torch.")
    ]
    return {
        (part, name): (private.mark_of(value), value)
        for part in unknown
        for name, value in (vars(part) | private.buffers_of(part)).items()
        if name not in private.MODULE_INTERNALS
    }


def _has_memory(layer: nn.Module, step: Tensor, changed: list[tuple[nn.Module, str]]) -> bool:
    """Whether the same input twice more gives different results. Records and running statistics do not count."""
    neurons = [neuron for _, neuron in named_neurons(layer)]
    seen = []
    with leaving_no_trace(layer, step.device), torch.no_grad():
        for _ in range(2):
            for neuron in neurons:
                adapter_for(neuron).reset(neuron)
            with keeping_randomness(step.device):
                output = layer.forward(step.clone())
            values = [getattr(part, name) for part, name in changed]
            per_sample = [
                value for value in values if isinstance(value, Tensor) and value.ndim > 1 and len(value) == len(step)
            ]
            is_statistic = all(name in private.buffers_of(part) for part, name in changed) and not per_sample
            seen.append([] if is_statistic else [value.clone() for value in (output, *per_sample)])
    return not all(a.shape == b.shape and a.isclose(b, 0, 0, equal_nan=True).all() for a, b in zip(*seen, strict=False))


def _label(stage: Stage) -> str:
    return f"layer {stage.name} ({type(stage.layer).__name__})"


def _inner_adapter(stage: Stage, neuron: nn.Module) -> AttributeAdapter:
    adapter = adapter_for(neuron)
    if isinstance(stage.layer, FoldTime) or not isinstance(adapter, AttributeAdapter):
        raise TypeError(
            f"{_label(stage)} hides a {type(neuron).__name__} whose state cannot be carried from step to step. "
            "Put the neuron directly in the Sequential."
        )
    return adapter
