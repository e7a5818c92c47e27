"""One step of a `Sequential`, by the reference engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.gating.registry import adapter_for, named_neurons
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.sequence import reduction, reference
from snn_rhythm.sequence.layers import Pool
from snn_rhythm.support import private


class ChainStep:
    """The state is each neuron layer's variables in turn, and then what a `Pool` has gathered."""

    def __init__(self, net: Any, x: Tensor) -> None:
        self.net, self.stages = net, net.stages_in_time()
        self.after_pool = [stage.layer for stage in net.stages()][len(self.stages) :]
        self.pooling: reduction.Pooling = (
            self.stages.pop().layer.kind if isinstance(self.stages[-1].layer, Pool) else "last"
        )
        state, self._layout = private.tree_flatten(self._fresh(x))
        self.variables = len(state)

    def initial_state(self, x: Tensor) -> list[Tensor]:
        return private.tree_leaves(self._fresh(x))

    def _fresh(self, x: Tensor) -> tuple[reference.States, Any]:
        states, y = {}, x[None]
        with leaving_no_trace(self.net, x.device, keep_rhythms=True):
            for stage in self.stages:
                given, (y, last) = y, reference.run_stage(stage, y, {}, 0, None)
                if stage.adapter is not None:
                    states[stage.name] = stage.starting_state(stage.accepted(given)[0], None)
                    continue
                for name, neuron in named_neurons(stage.layer, stage.name):
                    if last[name]:
                        states[name] = adapter_for(neuron).initial_state(neuron, next(iter(last[name].values())))
        if self.pooling == "last":
            return states, ()
        return states, private.tree_map(
            lambda each: torch.full_like(each[0], reduction.start(self.pooling, each.dtype)), y
        )

    def __call__(self, x: Tensor, t: Tensor, state: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        (old, gathered), y = private.tree_unflatten(list(state), self._layout), x[None]
        states: reference.States = {}
        for stage in self.stages:
            y, last = reference.run_stage(stage, y, old, t, None)
            states |= last
        y = private.tree_map(lambda each: each[0], y)
        if self.pooling != "last":
            y = gathered = private.tree_map(lambda *pair: reduction.update(self.pooling, *pair), gathered, y)
            y = private.tree_map(lambda so_far: reduction.finish(self.pooling, so_far, t + 1), y)
        for layer in self.after_pool:
            y = layer(y)
        return y, [*(states[layer][name] for layer in old for name in old[layer]), *private.tree_leaves(gathered)]
