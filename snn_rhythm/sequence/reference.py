"""The reference engine: each layer in turn, one step at a time, through its ordinary call. It defines the results."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated, State
from snn_rhythm.conventions import at_step, without_step
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import adapter_for, named_neurons, reset_state, stateful_layers
from snn_rhythm.sequence.layers import FoldTime, Pool, within
from snn_rhythm.sequence.memory import MemoryCheck
from snn_rhythm.sequence.stage import Stage
from snn_rhythm.support import private
from snn_rhythm.support.snapshot import Snapshot

States = dict[str, State]


def run_stage(stage: Stage, x: Any, carried: States, start: int | Tensor, lengths: Tensor | None) -> tuple[Any, States]:
    """Runs one layer on [T, B, ...] from step `start`. Returns its output and the last state of its neurons."""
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
    """Runs any other layer. Neurons inside it, as in a residual block, must keep their state on the module."""
    layer, neurons = stage.layer, dict(named_neurons(stage.layer, stage.name))
    stateful = list(stateful_layers(layer, stage.name))
    if isinstance(layer, FoldTime):
        if hidden := [*neurons.values(), *(part for _, part, _ in stateful)]:
            raise _hidden(stage, hidden[0])
        return layer(x, None if lengths is None else within(lengths, len(x))), {}
    if lengths is not None and any(hasattr(part, "track_running_stats") and part.training for part in layer.modules()):
        raise ValueError(f"{_label(stage)} would take its statistics from padding too. Put it in snn_rhythm.FoldTime.")
    with ExitStack() as stack:
        for _, part, description in stateful:
            stack.enter_context(description.stepping(part))
        if neurons or stateful:
            reset_state(layer)
            stack.callback(reset_state, layer)
        _read(stage, neurons)
        for name, neuron in neurons.items():
            if own := carried.get(name):
                adapter_for(neuron).write(neuron, at_step(own, start) if isinstance(neuron, Gated) else own)
        others = [(name, part) for name, part, _ in stateful if name not in neurons]
        is_continued = bool(others) and (isinstance(start, Tensor) or start > 0)
        afresh = Snapshot(others if is_continued else [])
        outputs = _steps_of_block(stage, x)
        if kept := afresh.changed():
            raise UnsupportedNeuronError(
                f"{_label(stage)} keeps {kept} from one step to the next, which a stream's state cannot carry. "
                "Run whole sequences."
            )
        return torch.stack(outputs), _read(stage, neurons)


def _read(stage: Stage, neurons: dict[str, nn.Module]) -> States:
    states = {}
    for name, neuron in neurons.items():
        adapter = adapter_for(neuron)
        try:
            states[name] = without_step(adapter.read(neuron))
        except UnsupportedNeuronError:
            raise _hidden(stage, neuron) from None
    return states


def _steps_of_block(stage: Stage, x: Tensor) -> list[Tensor]:
    layer, steps = stage.layer, x.unbind(0)
    memory = MemoryCheck(layer)
    try:
        first = layer(steps[0])
    except (RuntimeError, TypeError, IndexError, ValueError, AttributeError) as error:
        if isinstance(error, UnsupportedNeuronError):
            raise
        problem = f"{_label(stage)} cannot be called on one step, of shape {tuple(steps[0].shape)}: {error}"
        raise (ValueError if isinstance(layer, nn.Linear) else TypeError)(problem) from error
    if not isinstance(first, Tensor):
        raise UnsupportedNeuronError(
            f"{_label(stage)} returns a {type(first).__name__}, not a tensor. "
            "If it is a neuron, declare its state with @snn_rhythm.register."
        )
    outputs = [first, *map(layer, steps[1:])]
    if kept := memory.found(x):
        raise UnsupportedNeuronError(
            f"{_label(stage)} keeps {kept} from one step to the next, and nothing would reset it between sequences. "
            "Declare its state with @snn_rhythm.register(state=...)."
        )
    return outputs


def _label(stage: Stage) -> str:
    return f"layer {stage.name} ({type(stage.layer).__name__})"


def _hidden(stage: Stage, part: nn.Module) -> UnsupportedNeuronError:
    return UnsupportedNeuronError(
        f"{_label(stage)} hides a {type(part).__name__} whose state cannot be carried from step to step. "
        "Put it directly in the Sequential."
    )
