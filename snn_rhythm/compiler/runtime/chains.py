"""One call of a `Sequential`: by plans for as long as its stages can be captured, and by reference between those."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from snn_rhythm.adapter import bare_class_of
from snn_rhythm.compiler.capture.chain import ChainCapture, ChainInputs
from snn_rhythm.compiler.capture.recorder import Recorder
from snn_rhythm.compiler.capture.refusal import Fault, Refusal
from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.values import Env
from snn_rhythm.compiler.lowering.trace import Tracer, plain_autograd
from snn_rhythm.compiler.planning.cancelled import compared_leaves
from snn_rhythm.compiler.planning.comparison import disagreement
from snn_rhythm.compiler.planning.planner import plan_tasks
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.planning.verify import span_of
from snn_rhythm.compiler.runtime.driver import PENDING, Driver, recording
from snn_rhythm.compiler.runtime.explain import Explanation, unfused_neuron
from snn_rhythm.compiler.runtime.plan import Plan
from snn_rhythm.gating.registry import named_neurons
from snn_rhythm.sequence import reference
from snn_rhythm.sequence.layers import Pool
from snn_rhythm.sequence.reference import States
from snn_rhythm.sequence.stage import Stage, has_hooks
from snn_rhythm.support import private

_BRIEF = 8
"""A stream's chunk of fewer steps than this is brief: launching costs more than computing."""
_PLANNING_STEPS = 200
"""Planning takes about as long as so many steps of a plain loop."""


class Chunk(NamedTuple):
    """One call, but for its input."""

    carried: States
    start: int | Tensor
    lengths: Tensor | None
    keeps_state: bool


@dataclass(kw_only=True)
class ChainPlan(Plan):
    """A plan for some stages in a row, and for any length."""

    inputs: ChainInputs
    stages: list[Stage] = field(default_factory=list)
    variables: dict[str, list[str]] = field(default_factory=dict)
    """The names of the last states with which the outputs end."""
    following: Stage | None = None
    """The stage that could not be captured, if any."""
    obstacle: Refusal | None = None
    is_last: bool = True

    def result(self, env: Env, x: Tensor, chunk: Chunk) -> tuple[Any, States]:
        """Return the output of its stages, and each neuron layer's last state."""
        inputs, pool = self.inputs, self.stages[-1].layer
        env[inputs.x], env[inputs.start], env[inputs.steps] = x, chunk.start, len(x)
        if inputs.weights is not None and chunk.lengths is not None and isinstance(pool, Pool):
            env[inputs.weights] = pool.weights(chunk.lengths, len(x))
        outputs = self.compute(env)
        count = len(outputs) - sum(map(len, self.variables.values()))
        last = iter(outputs[count:])
        states = {layer: dict(zip(names, last)) for layer, names in self.variables.items()}  # noqa: B905
        return outputs[0] if count == 1 else tuple(outputs[:count]), states


def run_by_reference(stages: list[Stage], x: Any, chunk: Chunk) -> tuple[Any, States]:
    """Return the output of the plain loop, and each neuron layer's last state."""
    states: States = {}
    for stage in stages:
        x, last = reference.run_stage(stage, x, *chunk[:3])
        states |= last
    return x, states


def run_under(recorder: Recorder, stages: list[Stage], x: Any, chunk: Chunk) -> tuple[Any, States]:
    """Run the plain loop within a call that `compile` is recording, so that its steps are recorded too."""

    def recorded(stage: Stage) -> Stage:
        if stage.adapter is None or recorder.interceptor is None:
            return stage
        if has_hooks(stage.layer) or "forward" in recorder.watch.reach.table(vars(stage.layer)).before:
            raise Refusal(f"layer {stage.name} has hooks, which must see every step", "Remove them while you train.")
        adapter: Any = copy.copy(stage.adapter)
        adapter.call = recorder.interceptor.stepper_of(stage.layer).call
        return replace(stage, adapter=adapter)

    return run_by_reference([recorder.attempt(recorded, stage) or stage for stage in stages], x, chunk)


class ChainRequest:
    """A call of a `Sequential`, from its stage `first` on.

    Args:
        stages_of: Returns all the stages. Listing them would take as long as a stream's step.
        explanation: If given, it is told what runs each stage.
    """

    def __init__(
        self, net: nn.Module, stages_of: Callable[[], list[Stage]], chunk: Chunk, explanation: Explanation | None
    ) -> None:
        self._net, self._stages_of, self._chunk, self._explanation = net, stages_of, chunk, explanation
        self.keys: tuple[Any, ...] = ()
        self.arguments, self._has_recorded = chunk.carried, False

    def through(self, driver: Driver[ChainPlan], x: Any, is_strict: bool) -> tuple[Any, States]:
        """Return the output, and each neuron layer's last state."""
        chunk, states, self._first = self._chunk, States(), 0
        self._is_brief = chunk.keeps_state and len(x) < _BRIEF
        if self._is_brief and not (
            x.is_cpu or is_strict
        ):  # Sending the chunk's schedule to the card would take longer.
            return run_by_reference(self._stages_of(), x, chunk)
        while self._first >= 0:
            self._x = x
            if isinstance(x, Tensor) and private.is_ordinary(x):
                form = x.shape[1:], x.dtype, x.device, x.requires_grad
                self.keys = ((self._first, form, chunk.lengths is None, chunk.keeps_state, self._is_brief),)
                x, last = driver.call(self, is_strict)
            else:
                x, last = self.run_plainly(Refusal("its input is no plain tensor", line=""))
            states |= last
        return x, states

    def key_of(self, plan: ChainPlan) -> Any:
        return self.keys[0]

    def is_free(self, has_plans: bool) -> bool:
        return self._has_recorded or not has_plans  # Its plans serve every length, and it may need several.

    def worth(self, plan: ChainPlan) -> float:
        return len(self._x) / _PLANNING_STEPS

    def run_plainly(self, reason: Refusal) -> tuple[Any, States]:
        stages, self._first = self._stages_of()[self._first :], -1
        if self._explanation is not None:
            self._explanation.add_unfused(stages, str(reason))
        return run_by_reference(stages, self._x, self._chunk)

    def run(self, plan: ChainPlan, env: Env) -> tuple[Any, States]:
        if self._explanation is not None:
            self._explanation.add_stages(plan.stages, plan)
            self._explanation.add_unfused([plan.following] if plan.following else [], str(plan.obstacle))
        x, states = plan.result(env, self._x, self._chunk) if plan.stages else (self._x, {})
        if plan.following is not None:
            x, last = reference.run_stage(plan.following, x, *self._chunk[:3])
            states |= last
        self._first = -1 if plan.is_last else self._first + len(plan.stages) + 1
        return x, states

    def record(self, others: list[ChainPlan]) -> tuple[ChainPlan, Any]:
        stages, self._has_recorded = self._stages_of()[self._first :], True
        with recording(), plain_autograd(), private.ignoring_subclasses():
            capture = ChainCapture(self._net, self._x, self._chunk.carried, self._chunk.lengths is not None)
            plan = ChainPlan(inputs=capture.inputs)
            try:
                self._fill(plan, capture, stages)
                self._verify(plan, capture)
                plan.guard(capture.watch, capture.sources)
            except Exception as error:
                plan = ChainPlan(inputs=capture.inputs, refusal=Refusal.of(error).detached())
                plan.guard_loosely(capture.watch, capture.sources, self.arguments)
        return plan, PENDING

    def _fill(self, plan: ChainPlan, capture: ChainCapture, stages: list[Stage]) -> None:
        for stage in stages:
            try:
                capture.add(stage)
            except Exception as error:
                plan.following, plan.obstacle = stage, Refusal.of(error).detached()
                break
            plan.stages.append(stage)
        graph, plan.variables = capture.graph(self._chunk.keeps_state)
        plan.take(graph, *plan_tasks(graph, Tracer(capture.watch, capture.sources), self._is_brief))
        plan.unfused, plan.is_last = unfused_neuron(plan.verdicts), len(plan.stages) + 1 >= len(stages)
        if plan.following is not None and plan.obstacle is not None:
            plan.faults += [plan.obstacle] * plan.obstacle.is_own_fault
            neurons = [neuron for _, neuron in named_neurons(plan.following.layer)]
            # Whoever observes a neuron has asked for its steps, whatever the engine.
            if neurons and not any(getattr(neuron, "observers", ()) for neuron in neurons):
                name, kind = plan.following.name, bare_class_of(plan.following.layer).__name__
                plan.unfused = plan.unfused or Refusal(
                    f"layer {name} ({kind}): {plan.obstacle}", plan.obstacle.remedy, ""
                )

    def _verify(self, plan: ChainPlan, capture: ChainCapture) -> None:
        """Raise a `Fault` unless the plan gives what the reference engine does, on this input, cut or repeated."""
        segments = [task for task in plan.tasks if isinstance(task, Segment)]
        if not segments:
            return
        steps = torch.arange(min(map(span_of, segments)), device=self._x.device) % len(self._x)
        x, env = self._x.detach()[steps], dict(capture.sources.objects)
        lengths = self._chunk.lengths
        chunk = self._chunk._replace(lengths=None if lengths is None else lengths.clamp(max=len(x)))
        env[plan.inputs.x] = x.requires_grad_(self._x.requires_grad)
        leaves = compared_leaves(plan.graph, env)

        def flat(y: Any, states: States) -> list[Tensor]:
            return private.tree_leaves(
                [y, [[states[layer][name] for name in names] for layer, names in plan.variables.items()]]
            )

        with _WithoutDropout():
            expected = flat(*run_by_reference(plan.stages, x, chunk))
        with draws.repeating(without_dropout=True):
            problem = disagreement(
                lambda env: flat(*plan.result(env, env[plan.inputs.x], chunk)),
                env,
                expected,
                leaves * torch.is_grad_enabled(),
            )
        if problem:
            raise Fault(f"its plan was dropped, since {problem} from the reference engine's")


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))
