"""Says which engine runs each layer, and why."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from snn_rhythm.adapter import bare_class_of
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir.nodes import Call, NeuronStep, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.passes.readouts import pooled_linear
from snn_rhythm.compiler.planning.planner import Verdict
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.runtime.plan import Plan
from snn_rhythm.sequence.stage import Stage
from snn_rhythm.support.text import table

_FEW = 3
"""A line that runs no more often than this is not worth explaining."""


class LayerPlan(NamedTuple):
    """One row of an explanation. Its `engine` is "fused" or "reference"."""

    name: str
    layer: str
    engine: str
    reason: str


class Explanation(list[LayerPlan]):
    """One entry per layer or, in a compiled loop, per line. It prints as a table."""

    kernels: str = ""
    """The source of the kernels that were generated."""
    graph: str = ""
    """The graph that was planned, with a line for each node."""

    def __str__(self) -> str:
        return table([("layer", "type", "engine", "why"), *self])

    __repr__ = __str__

    def add_unfused(self, stages: list[Stage], reason: str) -> None:
        """Add a row for each of these stages, which the reference engine runs."""
        self += [LayerPlan(stage.name, bare_class_of(stage.layer).__name__, "reference", reason) for stage in stages]

    def add_stages(self, stages: list[Stage], plan: Plan) -> None:
        """Add a row for each stage of a `Sequential`'s plan."""
        rows: dict[tuple[str, str], list[Verdict]] = {
            (each.name, bare_class_of(each.layer).__name__): [] for each in stages
        }
        for verdict in plan.verdicts:
            rows.get(verdict.node.place[:2], []).append(verdict)
        self._add(rows, plan)

    def add_lines(self, layers: Collection[str], plan: Plan, steps: int) -> None:
        """Add a row for each of these `layers` that a loop's plan runs, and for each other line of its loop."""
        rows: dict[tuple[str, str], list[Verdict]] = {}
        repeats = Counter((verdict.node.place.line, verdict.node.name) for verdict in plan.verdicts)
        for verdict in plan.verdicts:
            node, (name, kind, line) = verdict.node, verdict.node.place
            if is_call(node, Kind.FILL) or (node.name.startswith("_") and not node.name.endswith("_")):
                continue  # It is a constant, or one of the compiler's own helpers.
            if name in layers:
                rows.setdefault((name, kind), []).append(verdict)
            elif line and (
                verdict.is_fused or node.steps is not None or repeats[line, node.name] > max(_FEW, steps // 2)
            ):
                rows.setdefault((Path(line).name, node.name.strip("_")), []).append(verdict)
        self._add(rows, plan)

    def _add(self, rows: dict[tuple[str, str], list[Verdict]], plan: Plan) -> None:
        self += [_row(*key, verdicts) for key, verdicts in rows.items()]
        sources = [source for task in plan.tasks if isinstance(task, Segment) for source in task.kernel.sources()]
        self.kernels += "\n\n".join(dict.fromkeys(sources))
        self.graph += f"{plan.graph}\n"


def _row(name: str, kind: str, verdicts: list[Verdict]) -> LayerPlan:
    """Sum up the nodes of one layer or line. Its neurons count first, and then its slowest node."""
    if any(isinstance(verdict.node, Call) and verdict.node.func is pooled_linear for verdict in verdicts):
        return LayerPlan(name, kind, "fused", "applied once, to the spikes pooled over time")
    in_loop = [verdict for verdict in verdicts if verdict.node.steps is not None or verdict.is_fused] or verdicts
    if not in_loop:
        return LayerPlan(name, kind, "fused", "changes nothing")
    telling = min(in_loop, key=lambda verdict: (not isinstance(verdict.node, NeuronStep), verdict.is_fused))
    if len(verdicts) == 1 and telling.node.steps is None and not telling.is_fused:
        return LayerPlan(name, kind, "reference", "PyTorch runs it once, outside the loop")
    if telling.is_fused:
        return LayerPlan(name, kind, "fused", telling.reason)
    return LayerPlan(name, kind, "reference", telling.reason + telling.node.place.suffix)


def unfused_neuron(verdicts: list[Verdict]) -> Refusal | None:
    """Return why PyTorch runs the loop of the first neuron layer that is not fused, if there is one."""
    for verdict in verdicts:
        if isinstance(verdict.node, NeuronStep) and verdict.node.steps is not None and not verdict.is_fused:
            name, kind, line = verdict.node.place
            return Refusal(f"layer {name} ({kind}): {verdict.reason}", "explain(x) lists what is fused.", line)
    return None
