"""Runs the stages of a `Sequential`: by plans for as long as they can be captured, and by reference between those."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from snn_rhythm.adapter import bare_class_of
from snn_rhythm.compiler.capture.chain import ChainCapture, ChainInputs
from snn_rhythm.compiler.capture.watch import Refusal, Watch
from snn_rhythm.compiler.lowering.trace import Tracer
from snn_rhythm.compiler.planning.planner import plan_stages
from snn_rhythm.compiler.runtime.explain import Explanation, LayerPlan, row_for, unfused_neuron
from snn_rhythm.compiler.runtime.plan import CHANGES_TOO_OFTEN, Plan, Plans
from snn_rhythm.errors import NotFusableError
from snn_rhythm.gating.registry import named_neurons
from snn_rhythm.sequence import reference
from snn_rhythm.sequence.layers import Pool
from snn_rhythm.sequence.reference import States
from snn_rhythm.sequence.stage import Stage
from snn_rhythm.support import private

_BRIEF = 8
"""Steps of a stream's chunk."""


class Chunk(NamedTuple):
    """One call, but for its input."""

    carried: States
    start: int | Tensor
    lengths: Tensor | None
    keeps_state: bool


@dataclass(frozen=True)
class _Extent:
    """What a plan covers."""

    inputs: ChainInputs
    stages: list[Stage]
    following: Stage | None
    """The stage that could not be captured, if any."""
    obstacle: str
    is_last: bool
    pool: Pool | None
    problem: str
    """Why `engine="fused"` is to raise."""


def run_by_reference(stages: list[Stage], x: Any, chunk: Chunk) -> tuple[Any, States]:
    """The output, and each neuron layer's last state."""
    states: States = {}
    for stage in stages:
        x, last = reference.run_stage(stage, x, *chunk[:3])
        states |= last
    return x, states


def run_by_plans(
    net: nn.Module,
    plans: Plans,
    stages_of: Callable[[], list[Stage]],
    x: Any,
    chunk: Chunk,
    is_strict: bool,
    explanation: Explanation | None = None,
) -> tuple[Any, States]:
    """The same, fused where possible. If `is_strict`, a neuron that cannot be fused raises."""
    is_brief = chunk.keeps_state and x.shape[0] < _BRIEF
    if is_brief and not (x.is_cpu or is_strict):  # Sending the chunk's schedule to the card would take longer.
        return run_by_reference(stages_of(), x, chunk)
    first = 0
    states: States = {}
    while True:
        found = None
        if isinstance(x, Tensor) and private.is_ordinary(x):
            steps = x.shape[0]
            form = x.shape[1:], x.dtype, x.device, x.requires_grad
            shapes = first, form, chunk.lengths is None, chunk.keeps_state, is_brief
            make = functools.partial(_plan, net, stages_of, first, x, chunk, is_brief)
            with private.ignoring_subclasses():
                found = plans.find(shapes, chunk.carried, make, steps)
        if found is None:
            rest = stages_of()[first:]
            if explanation is not None:
                is_plain = isinstance(x, Tensor) and private.is_ordinary(x)
                reason = CHANGES_TOO_OFTEN if is_plain else "its input is no plain tensor"
                explanation += [_row(stage, reason) for stage in rest]
            x, last = run_by_reference(rest, x, chunk)
            return x, states | last
        plan, env = found
        extent: _Extent = plan.extra
        if is_strict and extent.problem:
            raise NotFusableError(extent.problem)
        if explanation is not None:
            _explain(plan, explanation)
        if extent.stages:
            inputs = extent.inputs
            env[inputs.x], env[inputs.start], env[inputs.steps] = x, chunk.start, steps
            if extent.pool is not None and chunk.lengths is not None:
                env[inputs.weights] = extent.pool.weights(chunk.lengths, steps)  # type: ignore[index]
            x, last = plan.run(env)
            states |= last
        if extent.following is not None:
            x, last = reference.run_stage(extent.following, x, *chunk[:3])
            states |= last
        if extent.is_last:
            return x, states
        first += len(extent.stages) + 1


def _plan(
    net: nn.Module, stages_of: Callable[[], list[Stage]], first: int, x: Tensor, chunk: Chunk, is_brief: bool
) -> Plan:
    watch, stages = Watch(), stages_of()[first:]
    watch.glance(net)
    watch.take_arguments(chunk.carried)
    capture = ChainCapture(watch, x, chunk.carried, chunk.lengths is not None, chunk.keeps_state)
    taken, following, obstacle = [], None, ""
    for stage in stages:
        try:
            capture.add(stage)
        except Refusal as refusal:
            following, obstacle = stage, str(refusal)
            break
        taken.append(stage)
    graph = capture.graph()
    steps, verdicts = plan_stages(graph, Tracer(watch, capture.sources), is_brief)
    plan = Plan.guarded_by(watch, capture.sources, stages=steps, result=graph.result, verdicts=verdicts)
    problem = unfused_neuron(plan)
    neurons = [] if following is None else [neuron for _, neuron in named_neurons(following.layer)]
    # Whoever observes a neuron has asked for its steps, whatever the engine.
    if following and neurons and not problem and not any(getattr(neuron, "observers", ()) for neuron in neurons):
        problem = "layer {} ({}): {}".format(*_row(following, obstacle)[:2], obstacle)
    pool = next((stage.layer for stage in taken if isinstance(stage.layer, Pool)), None)
    is_last = len(taken) + 1 >= len(stages)
    return replace(plan, extra=_Extent(capture.inputs, taken, following, obstacle, is_last, pool, problem))


def _explain(plan: Plan, explanation: Explanation) -> None:
    extent: _Extent = plan.extra
    for stage in extent.stages:
        own = [verdict for verdict in plan.verdicts if verdict.call.place.name == stage.name]
        explanation.append(row_for(stage.name, bare_class_of(stage.layer).__name__, own))
    explanation += [] if extent.following is None else [_row(extent.following, extent.obstacle)]
    explanation.add_kernels(plan)


def _row(stage: Stage, reason: str) -> LayerPlan:
    return LayerPlan(stage.name, bare_class_of(stage.layer).__name__, "reference", reason)


def explain_reference(stages: list[Stage], reason: str) -> Explanation:
    return Explanation(_row(stage, reason) for stage in stages)
