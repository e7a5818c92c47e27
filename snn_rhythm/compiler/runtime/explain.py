"""Which engine runs each layer, and why."""

from typing import NamedTuple

from snn_rhythm.compiler.ir.primitives import NeuronStep
from snn_rhythm.compiler.planning.planner import Verdict
from snn_rhythm.compiler.planning.readouts import pooled_linear
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.runtime.plan import Plan
from snn_rhythm.support.text import table


class LayerPlan(NamedTuple):
    name: str
    layer: str
    engine: str
    """"fused" or "reference"."""
    reason: str


class Explanation(list[LayerPlan]):
    """One entry per layer or, in a compiled loop, per line. Prints as a table."""

    kernels: str = ""
    """The source of the kernels that were generated."""

    def __str__(self) -> str:
        return table([("layer", "type", "engine", "why"), *self])

    __repr__ = __str__

    def add_kernels(self, plan: Plan) -> None:
        sources = [source for stage in plan.stages if isinstance(stage, Segment) for source in stage.kernel.sources()]
        self.kernels += "\n\n".join(dict.fromkeys(sources))


def row_for(name: str, kind: str, verdicts: list[Verdict]) -> LayerPlan:
    """From what became of the calls of one layer or line. Its neurons count first, and then its slowest call."""
    if any(verdict.call.func is pooled_linear for verdict in verdicts):
        return LayerPlan(name, kind, "fused", "applied once, to the spikes pooled over time")
    in_loop = [verdict for verdict in verdicts if verdict.call.steps is not None or verdict.is_fused] or verdicts
    if not in_loop:
        return LayerPlan(name, kind, "fused", "changes nothing")
    telling = min(in_loop, key=lambda verdict: (not isinstance(verdict.call.func, NeuronStep), verdict.is_fused))
    if len(verdicts) == 1 and telling.call.steps is None and not telling.is_fused:
        return LayerPlan(name, kind, "reference", "does not depend on the step, so PyTorch runs it once")
    where = f" ({telling.call.place.line})" if telling.call.place.line and not telling.is_fused else ""
    return LayerPlan(name, kind, "fused" if telling.is_fused else "reference", telling.reason + where)


def unfused_neuron(plan: Plan) -> str:
    """Names the first neuron layer whose loop the plan leaves to PyTorch, with the reason."""
    for verdict in plan.verdicts:
        if isinstance(verdict.call.func, NeuronStep) and verdict.call.steps is not None and not verdict.is_fused:
            row = row_for(*verdict.call.place[:2], [verdict])
            return f"layer {row.name} ({row.layer}): {row.reason}"
    return ""
