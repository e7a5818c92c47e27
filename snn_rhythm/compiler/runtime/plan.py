"""A plan is what to run for a call, and the guards under which that is right."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from snn_rhythm.compiler.capture.guards import Guards
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.planning.planner import Verdict
from snn_rhythm.support import private


class Runnable(Protocol):
    """One part of a plan."""

    def run(self, env: Env) -> None:
        """Add its results to the values so far."""


@dataclass(kw_only=True)
class Plan:
    """It does not change once it has been made."""

    guards: Guards = field(init=False)
    sources: list[Value] = field(init=False)
    graph: Graph | None = None
    tasks: list[Runnable] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    refusal: Refusal | None = None
    """Why the plain call is to run instead, if it is."""
    unfused: Refusal | None = None
    """Why PyTorch runs the loop of some neuron, if it does."""
    faults: list[Refusal] = field(default_factory=list)
    """The compiler's own failures, for which PyTorch runs some part."""
    line: str = ""
    """Where the user made the recorded call."""

    def take(self, graph: Graph, tasks: Sequence[Runnable], verdicts: list[Verdict]) -> None:
        """Take what the planner has made of a graph."""
        self.graph, self.tasks, self.outputs, self.verdicts = graph, [*tasks], [*graph.outputs], verdicts
        self.faults += {verdict.fault.detached(): None for verdict in verdicts if verdict.fault}

    def guard(self, watch: Watch, sources: Sources) -> None:
        """Finish the plan with all that its recording and its planning have read."""
        with private.ignoring_subclasses():
            objects, read = [*sources.objects.values()], [*sources.read.values()]
            self.guards = Guards(watch.reach.assumptions(objects, sources.traits(), read))
        self.sources = [*sources.objects]

    def guard_loosely(self, watch: Watch, sources: Sources, arguments: Any) -> None:
        """Finish a plan that runs plainly. That is always right, so its guards only say when to try again."""
        try:
            self.guard(watch, sources)
        except Exception:
            self.guard(Watch(arguments), Sources())

    def bind(self, arguments: Any) -> Env | None:
        """Return the sources for a call with these arguments, if the plan holds for it."""
        with private.ignoring_subclasses():
            objects = self.guards.sources(arguments)
        return None if objects is None else dict(zip(self.sources, objects))  # noqa: B905

    def compute(self, env: Env) -> list[Any]:
        """Return the graph's outputs, from its sources in `env`."""
        for task in self.tasks:
            task.run(env)
        return [*map(env.__getitem__, self.outputs)]
