"""The reference engine: each layer in turn, one step at a time, through its ordinary call. It defines the results."""

import torch
from torch import Tensor, nn

from snn_rhythm import clock, private
from snn_rhythm.adapter import Gated, State
from snn_rhythm.conventions import AttributeAdapter
from snn_rhythm.engines.stage import Stage, is_autocast
from snn_rhythm.layers import FoldTime
from snn_rhythm.registry import adapter_for, named_neurons
from snn_rhythm.step import clocked


def run(stages: list[Stage], x: Tensor, carried: dict[str, State], start: int) -> tuple[Tensor, dict[str, State]]:
    """Run [T, B, ...] from step `start`. Returns the output and each neuron layer's last state."""
    states: dict[str, State] = {}
    for stage in stages:
        x, last = run_stage(stage, x, carried, start)
        states |= last
    return x, states


def run_stage(stage: Stage, x: Tensor, carried: dict[str, State], start: int) -> tuple[Tensor, dict[str, State]]:
    """The same for one layer."""
    if stage.adapter is None:
        return _run_block(stage, x, carried, start)
    # snnTorch's spikes are float32 whatever the model's precision, which the next weights would reject.
    dtype = None if is_autocast(x.device) else x.dtype
    state, outputs = stage.starting_state(x[0], carried.get(stage.name)), []
    for t, step in enumerate(x, start):
        output, state = stage.adapter.call(stage.layer, step, state, t)
        state = {name: value.to(dtype) for name, value in state.items()}
        outputs.append(output.to(dtype) if stage.variable is None else state[stage.variable])
    return torch.stack(outputs), {stage.name: state}


def _run_block(stage: Stage, x: Tensor, carried: dict[str, State], start: int) -> tuple[Tensor, dict[str, State]]:
    """Any other layer. Neurons inside it, as in a residual block, must keep their state on the module."""
    inner = {name: (neuron, _inner_adapter(stage, neuron)) for name, neuron in named_neurons(stage.layer, stage.name)}
    if isinstance(stage.layer, FoldTime):
        return stage.layer(x), {}
    for name, (neuron, adapter) in inner.items():
        adapter.reset(neuron)
        own = carried.get(name, {})
        adapter.write(
            neuron, clocked(own, [], clock.now(None, start), [*own.values()]) if isinstance(neuron, Gated) else own
        )
    outputs = [stage.layer(step) for step in x]
    if not isinstance(outputs[0], Tensor):
        raise TypeError(
            f"layer {stage.name} ({type(stage.layer).__name__}) returns a {type(outputs[0]).__name__}, not a tensor. "
            "If it is a neuron, declare its state with @snn_rhythm.register."
        )
    states = {name: adapter.read(neuron) for name, (neuron, adapter) in inner.items()}
    states = private.tree_map(clock.plain, states)
    for neuron, adapter in inner.values():
        adapter.reset(neuron)
    return torch.stack(outputs), states


def _inner_adapter(stage: Stage, neuron: nn.Module) -> AttributeAdapter:
    adapter = adapter_for(neuron)
    if isinstance(stage.layer, FoldTime) or not isinstance(adapter, AttributeAdapter):
        raise TypeError(
            f"layer {stage.name} ({type(stage.layer).__name__}) hides a {type(neuron).__name__} whose state cannot be "
            "carried from step to step. Put the neuron directly in the Sequential."
        )
    return adapter
