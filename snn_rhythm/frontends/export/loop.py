"""One step of a module that holds its own loop over time, from the graph that `compile` would fuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.compiler.ir.graph import needed_for
from snn_rhythm.compiler.ir.nodes import NeuronStep, Reduce, Slice, Stack
from snn_rhythm.compiler.ir.values import Carried, Env
from snn_rhythm.frontends.export.probing import probed
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.sequence import reduction


class LoopStep:
    """The state is whatever a step reads from the step before, and then each reduction's running value."""

    def __init__(self, net: nn.Module, x: Tensor, steps: int | None) -> None:
        self.net, self.loop = net, probed(net, x, steps)
        nodes = self.loop.nodes
        self._carried = [*dict.fromkeys(each for node in nodes for each in node.operands if isinstance(each, Carried))]
        self._reductions = [node for node in nodes if isinstance(node, Reduce) and node.kind != "last"]
        self.variables = len(self._carried) + len(self._reductions)

    def initial_state(self, x: Tensor) -> list[Tensor]:
        env = self._sources(x, 1)
        with leaving_no_trace(self.net, x.device, keep_rhythms=True):
            for node in needed_for([each.initial for each in self._carried], self.loop.nodes):
                node.run(env)
            env = self._run(x, 0, [env[each.initial] for each in self._carried])  # Only its shapes are wanted.
        state = [env[each.initial].to(env[each.sequence]).expand_as(env[each.sequence]) for each in self._carried]
        running = [(node.kind, env[node.results[0]]) for node in self._reductions]
        return state + [torch.full_like(like, reduction.start(kind, like.dtype)) for kind, like in running]

    def __call__(self, x: Tensor, t: Tensor, state: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        env = self._run(x, t, state)
        values = [*(each.sequence for each in self._carried), *(node.results[0] for node in self._reductions)]
        return self.loop.result([env[value] for value in self.loop.outputs]), [env[value] for value in values]

    def _sources(self, x: Tensor, count: int | Tensor) -> Env:
        loop = self.loop
        # By name, since exporters and `functional_call` put other tensors in the module's place.
        own = dict([*self.net.named_parameters(), *self.net.named_buffers()])
        env = {value: own[source] if isinstance(source, str) else source for value, source in loop.sources.items()}
        env |= {value: factor * x.shape[0] for value, factor in loop.per_sample.items()}
        return env | {loop.x: x if loop.axis is None else x.unsqueeze(loop.axis), loop.count: count}

    def _run(self, x: Tensor, t: int | Tensor, state: Sequence[Tensor]) -> dict[Any, Any]:
        env: dict[Any, Any] = self._sources(x, t + 1)
        env.update(zip([*self._carried, *self._reductions], state, strict=False))
        for node in self.loop.nodes:
            if isinstance(node, Slice):
                results = [node.replaced(start=0, length=1).apply(env.__getitem__)[0][0]]
            elif isinstance(node, Reduce) and node in env:
                results = [reduction.update(node.kind, env[node], env[node.sequence])]
            elif isinstance(node, Reduce | Stack):
                results = [env[node.sequence]]
            elif isinstance(node, NeuronStep):
                results = [*node.at(t + node.offset, env.__getitem__)]
            else:
                results = [*node.apply(env.__getitem__)]
            env.update(zip(node.results, results, strict=True))
        return env
