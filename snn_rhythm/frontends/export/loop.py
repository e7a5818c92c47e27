"""One step of a module that holds its own loop over time, from the graph that `compile` would fuse."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from snn_rhythm.compiler.ir.graph import Before, Call, Env, needed_for
from snn_rhythm.compiler.ir.primitives import NeuronStep, cut, laid_out, stamped
from snn_rhythm.frontends.export.probing import probed
from snn_rhythm.frontends.export.running import before_any, with_another
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.sequence.reduction import over_time


class LoopStep:
    """The state is whatever a step reads from the step before, and then each reduction's running value."""

    def __init__(self, net: nn.Module, x: Tensor, steps: int | None) -> None:
        self.net, self.loop = net, probed(net, x, steps)
        calls = self.loop.calls
        self._carried = list(dict.fromkeys(each for call in calls for each in call.operands if type(each) is Before))
        self._reductions = [call for call in calls if call.func is over_time and call.args[1] != "last"]
        self.variables = len(self._carried) + len(self._reductions)

    def initial_state(self, x: Tensor) -> list[Tensor]:
        env = self._sources(x, 1)
        with leaving_no_trace(self.net, x.device, keep_rhythms=True):
            for call in needed_for([each.initial for each in self._carried], self.loop.calls):
                call.run(env)
            state = [env[each.initial] for each in self._carried]
            env = self._run(x, 0, state)  # Only the shapes of its results are wanted.
        state = [env[each.initial].to(env[each.sequence]).expand_as(env[each.sequence]) for each in self._carried]
        return state + [before_any(call.args[1], env[call.results[0]]) for call in self._reductions]

    def __call__(self, x: Tensor, t: Tensor, state: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        env = self._run(x, t, state)
        values = [*(each.sequence for each in self._carried), *(call.results[0] for call in self._reductions)]
        return env[self.loop.result], [env[value] for value in values]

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
        for call in self.loop.calls:
            if call.func is cut:
                env[call.results[0]] = cut(env[call.args[0]], call.args[1], 0, 1, call.args[4])[0]
            elif call.func in (over_time, laid_out, stamped):
                now = env[call.args[0]]
                env[call.results[0]] = with_another(call.args[1], env[call], now) if call in env else now
            else:
                _at_step(call, t).run(env)
        return env


def _at_step(call: Call, t: int | Tensor) -> Call:
    return replace(call, args=(call.args[0], t, *call.args[2:])) if isinstance(call.func, NeuronStep) else call
