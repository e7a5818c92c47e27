"""One call of a module or function that holds its own loop over time: how it is planned, verified and run."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.ending import Ending
from snn_rhythm.compiler.capture.loop import Arguments, CallTrace, LoopCapture
from snn_rhythm.compiler.capture.refusal import Fault, Refusal, users_line
from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.graph import Graph, feeds_back, needed_for, ordered_groups, producers_of
from snn_rhythm.compiler.ir.nodes import Call, Check, CheckFailed, Node, is_call
from snn_rhythm.compiler.ir.ops import UNBIND, Kind
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.lowering.trace import Tracer, plain_autograd
from snn_rhythm.compiler.passes import loops_of
from snn_rhythm.compiler.passes.lengths import Lengths, Outline, for_any_length
from snn_rhythm.compiler.passes.roll import NoLoop
from snn_rhythm.compiler.planning.cancelled import compared_leaves
from snn_rhythm.compiler.planning.comparison import disagreement
from snn_rhythm.compiler.planning.exposure import ExposedSteps, exposed_steps, separate_steps, with_separate_steps
from snn_rhythm.compiler.planning.planner import plan_tasks
from snn_rhythm.compiler.runtime.driver import PENDING, recording
from snn_rhythm.compiler.runtime.explain import unfused_neuron
from snn_rhythm.compiler.runtime.plan import Plan
from snn_rhythm.support import private

_PLANNING_STEPS, _RECORDING_FACTOR = 300, 2
"""A recording adds about as much time as so many plain steps, and so many plain calls."""


ANY_LENGTH = "any length"


@dataclass(kw_only=True)
class LoopPlan(Plan):
    """A plan for one length or, once two have been recorded and found alike, for many."""

    leading: list[Node] = field(default_factory=list)
    """The edits in place that come before all else."""
    edited_first: list[Value] = field(default_factory=list)
    """The sources that those edit. They are put back if the plan turns out not to hold."""
    overwritten: list[Value] = field(default_factory=list)
    """The sources that the ending edits. The graph reads copies, which a kernel may keep for its backward pass."""
    coin: Refusal | None = None
    """It becomes the plan's refusal once a check that depends on chance has failed: drawing again would be biased."""
    ending: Ending = field(default_factory=Ending)
    steps: int = 0
    outlines: list[Outline] = field(default_factory=list)
    """Its own recording's and, if it is for many lengths, the other's."""
    lengths: Lengths | None = None

    def bind(self, arguments: Any) -> Env | None:
        if self.lengths is None:
            return super().bind(arguments)
        with private.ignoring_subclasses():
            length = self.lengths.of(_shapes(arguments))
        env = None if length is None else super().bind(arguments)
        return env and env | {self.lengths.value: length}

    def recorded(self, env: Env) -> Env:
        """Return the sources of the recorded call, with its length if that is one of them."""
        return env | ({self.lengths.value: self.lengths.recorded} if self.lengths else {})

    def unchecked(self, env: Env) -> list[Any]:
        """Return the outputs of the recorded call, whose checks are known to hold."""
        tasks = [task for task in self.tasks if not isinstance(task, Check | ExposedSteps)]
        return Plan(tasks=tasks, outputs=self.outputs).compute(env)


class LoopRequest:
    """A call of `function`, which is `model` or its `forward`."""

    def __init__(self, model: Any, function: Callable[..., Any], arguments: Arguments) -> None:
        self._model, self._function, self.arguments = model, function, arguments
        with private.ignoring_subclasses():
            self.keys = _shapes(arguments), ANY_LENGTH

    def key_of(self, plan: LoopPlan) -> Any:
        return self.keys[plan.lengths is not None]

    def run_plainly(self, reason: Refusal | None = None) -> Any:
        return self._function(*self.arguments[0], **self.arguments[1])

    def is_free(self, has_plans: bool) -> bool:
        return False

    def worth(self, plan: LoopPlan) -> float:
        steps = max(plan.steps, 1)
        return steps / (_PLANNING_STEPS + _RECORDING_FACTOR * steps)

    def run(self, plan: LoopPlan, env: Env) -> Any:
        with private.ignoring_subclasses():
            if plan.overwritten and _share_memory(plan.overwritten, env):
                raise CheckFailed("it edits a tensor that shares its memory with another")
            before = [(env[value], env[value].detach().clone()) for value in plan.edited_first]
        for node in plan.leading:
            node.run(env)
        with private.ignoring_subclasses():
            originals = {value: env[value] for value in plan.overwritten}
            env |= {value: tensor.clone() for value, tensor in originals.items()}
            try:
                outputs = plan.compute(env)
            except Exception as error:  # The user's own code is to meet it: that may avoid it, or catch it.
                is_from_a_hook = private.has_saved_tensor_hooks() and not isinstance(error, CheckFailed)
                if is_from_a_hook or isinstance(error, torch.OutOfMemoryError | MemoryError):
                    raise  # Checkpointing ends its second call with an error.
                for tensor, values in before:
                    tensor.data.copy_(values)
                if isinstance(error, CheckFailed) and plan.coin is not None:
                    plan.refusal = plan.coin
                    return self.run_plainly()
                raise error if isinstance(error, CheckFailed) else CheckFailed(str(error)) from error
            env |= originals
            return plan.ending.run(env, outputs)

    def record(self, others: list[LoopPlan]) -> tuple[LoopPlan | None, Any]:
        if private.has_saved_tensor_hooks():  # Checkpointing would expect its second call to save the same tensors.
            return self.rehearse(others), PENDING
        capture = LoopCapture(self._model, self.arguments)
        with recording(waits=False) as is_ours:
            if not is_ours:  # The other thread's call may be waiting for this one.
                return None, self.run_plainly()
            result, trace = capture.call(self._function)
            plan, env, outputs = _Builder(capture, self.arguments, others).plan(trace)
            if plan.refusal is not None:
                capture.recorder.activations.restore()
                return plan, result
        with private.ignoring_subclasses():
            return plan, plan.ending.run(env | capture.sources.objects, outputs, is_recorded_call=True)

    def rehearse(self, others: Sequence[LoopPlan] = ()) -> LoopPlan:
        """Return a plan from a call that leaves nothing behind."""
        capture = LoopCapture(self._model, self.arguments)
        with recording(), capture.taking_back(), plain_autograd(keeps_inference=True):
            return _Builder(capture, self.arguments, others).plan(capture.rehearse(self._function)[1])[0]


def _tensors(arguments: Arguments) -> list[Tensor]:
    return [each for each in (*arguments[0], *arguments[1].values()) if isinstance(each, Tensor)]


def _shapes(arguments: Arguments) -> tuple[torch.Size, ...]:
    return tuple([tensor.shape for tensor in _tensors(arguments)])


class _Builder:
    """Makes the plan of one recording. `others` are the model's earlier plans."""

    def __init__(self, capture: LoopCapture, arguments: Arguments, others: Sequence[LoopPlan]) -> None:
        self._capture, self._recorder, self._arguments, self._others = capture, capture.recorder, arguments, others
        self._plan = LoopPlan(line=users_line())

    def plan(self, trace: CallTrace | Refusal) -> tuple[LoopPlan, Env, list[Any]]:
        """Return the plan and, unless it runs plainly, its values and its outputs for the recorded call."""
        capture, plan = self._capture, self._plan
        try:
            if isinstance(trace, Refusal):
                raise trace
            with private.ignoring_subclasses():
                with plain_autograd():
                    self._fill(trace)
                    self._verify(trace)
                env = plan.recorded(self._recorder.edits.starting_point())
                outputs = self._first_outputs(trace, env)
            plan.guard(capture.watch, capture.sources)
            return plan, env, outputs
        except Exception as error:
            refused = LoopPlan(
                refusal=Refusal.of(error).detached(), faults=plan.faults, line=plan.line, steps=plan.steps
            )
        capture.sources.timed.clear()
        refused.guard_loosely(capture.watch, capture.sources, self._arguments)
        return refused, {}, []

    def _fill(self, trace: CallTrace) -> None:
        plan, sources = self._plan, self._capture.sources
        graph, plan.ending, plan.leading = loops_of(trace, sources.objects), trace.ending, self._recorder.edits.leading
        plan.steps = max((node.steps for node in graph.nodes if isinstance(node.steps, int)), default=0)
        plan.coin, plan.edited_first = _coin_of(graph), [*self._recorder.edits.before_call] * bool(plan.leading)
        plan.overwritten = [*self._recorder.edits.after_reading()]
        outline = Outline(_shapes(self._arguments), graph, trace.ending, trace.decisions, trace.has_cuts)
        plan.outlines = [outline]
        outlines = [each for other in self._others for each in other.outlines if not sources.has_layout]
        outlines.sort(key=outline.distance_to, reverse=True)  # The plan may hold only between the two.
        if found := next(((made, other) for other in outlines if (made := for_any_length(outline, other))), None):
            graph, plan.ending, plan.lengths = found[0]
            plan.outlines.append(found[1])
            timed = zip(_tensors(self._arguments), plan.lengths.shapes, strict=True)
            sources.timed = {id(tensor) for tensor, shape in timed if None in shape}
        graph = with_separate_steps(graph)
        plan.take(graph, *plan_tasks(graph, Tracer(self._capture.watch, sources), is_brief=False))
        plan.unfused = unfused_neuron(plan.verdicts)
        if not any(verdict.is_fused for verdict in plan.verdicts):  # Replaying the loop would only add to its cost.
            raise plan.unfused or _why_nothing_fused(plan)

    def _verify(self, trace: CallTrace) -> None:
        """Raise a `Fault` unless the plan gives what the user's own call gave."""
        activations, env = self._recorder.activations, self._plan.recorded(self._recorder.edits.starting_point())
        leaves = compared_leaves(self._plan.graph, self._capture.sources.objects) * torch.is_grad_enabled()
        expected = trace.expected
        if _has_dropout(activations.tape):
            # Kernels draw other numbers, so both sides do without dropout. The call is run again as it was recorded.
            with draws.repeating(without_dropout=True), activations.as_recorded():
                expected = Plan(
                    tasks=[node for node in activations.tape if node.results], outputs=trace.graph.outputs
                ).compute(dict(env))

        def run(env: Env) -> list[Any]:
            with draws.repeating(without_dropout=True):
                return self._plan.unchecked(env)

        if problem := disagreement(run, env, expected, leaves, activations.are_complete):
            raise Fault(f"its plan was dropped, since {problem} from those of your own call")

    def _first_outputs(self, trace: CallTrace, env: Env) -> list[Any]:
        """Return the recorded call's outputs, and have the plan copy any that shares memory where theirs did not."""
        plan, graph = self._plan, self._plan.graph
        assert graph is not None
        # Dropout is drawn anew in any case. Starting over makes a seed give the first call what it gives later ones.
        is_rehearsal = self._recorder.stops_the_code
        starts_over = _has_dropout(graph.nodes) and not is_rehearsal and self._capture.watch.generators.rewind()
        with nullcontext() if starts_over else draws.repeating(without_dropout=is_rehearsal):
            outputs = plan.unchecked(env)
        producers = producers_of(graph.nodes)
        sources = [each for each in self._capture.sources.objects.values() if isinstance(each, Tensor)]
        owners: dict[Any, Any] = {memory: memory for memory in map(private.memory_of, sources)}
        for at, (value, ours, theirs) in enumerate(zip(graph.outputs, outputs, trace.expected, strict=True)):
            if isinstance(ours, Tensor):
                # The steps of one sequence share its memory, but do not overlap.
                is_step = getattr(producers.get(value), "func", None) is separate_steps
                owner = (
                    producers[value] if is_step or is_call(producers.get(value), UNBIND) else private.memory_of(theirs)
                )
                is_shared = (
                    owners.setdefault(private.memory_of(ours), owner) != owner or owners.setdefault(id(ours), at) != at
                )
                if is_shared or private.is_view(ours) > private.is_view(theirs):
                    plan.tasks.append(copy := Call((Value.like(value),), Tensor.clone, (value,)))
                    copy.run(env)
                    plan.outputs[at], outputs[at] = copy.results[0], env[copy.results[0]]
        for task in exposed_steps(graph, plan.outputs):
            plan.tasks.append(task)
            task.run(env)
        for node in (*graph.nodes, *plan.outlines[0].graph.nodes):
            (node.draws or []).clear()
        return outputs


def _has_dropout(nodes: list[Node]) -> bool:
    return any(node.is_random and node.op.kind is Kind.DROPOUT for node in nodes if isinstance(node, Call))


def _share_memory(edited: list[Value], env: Env) -> bool:
    memories = Counter(private.memory_of(each) for each in env.values() if isinstance(each, Tensor))
    return any(memories[private.memory_of(env[value])] > 1 for value in edited)


def _coin_of(graph: Graph) -> Refusal | None:
    """Return a refusal if a check depends on chance, and raise it if that check is plainly the toss of a coin."""
    refusal = None
    for check in (node for node in graph.nodes if isinstance(node, Check)):
        before = needed_for(check.inputs, graph.nodes)
        if any(node.is_random for node in before):
            refusal = Refusal("Python branches on a random number", "Use torch.where.", check.place.line)
            if all(node.steps is None for node in before):
                raise refusal
    return refusal


def _why_nothing_fused(plan: LoopPlan) -> Refusal:
    verdicts = [verdict for verdict in plan.verdicts if verdict.node.steps is not None]
    looped = {node for group in ordered_groups([each.node for each in verdicts]) if feeds_back(group) for node in group}
    first = next((verdict for verdict in verdicts if verdict.node in looped), None)
    return NoLoop() if first is None else Refusal(first.reason, "", first.node.place.line)
