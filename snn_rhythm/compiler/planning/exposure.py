"""Refuses to give the gradient of one step of a sequence that left a kernel, since part of it flows inside."""

import weakref
from dataclasses import dataclass
from typing import Any

from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.nodes import is_call
from snn_rhythm.compiler.ir.ops import UNBIND
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.errors import NotFusableError
from snn_rhythm.support import private

_MESSAGE = (
    "the gradient of a single step's tensor is not available from a compiled call, since later layers and steps read "
    'that tensor inside a kernel. Use engine="reference" or snn_rhythm.analysis for this.'
)


@dataclass(frozen=True)
class ExposedSteps:
    """The steps of one sequence that the caller gets as tensors of their own."""

    sequence: Value
    steps: list[Value]

    def run(self, env: Env) -> None:
        """Make a backward pass raise if it is asked for the gradient of one of the steps."""
        node, steps = env[self.sequence].grad_fn, [env[value] for value in self.steps]
        if node is None:
            return
        references = [*map(weakref.ref, steps)]

        def refuse_capture(_: Any) -> None:
            if not private.will_run(node):  # The pass ends at the step, so its gradient is what is wanted.
                raise NotFusableError(_MESSAGE)

        def refuse_watchers(_: Any) -> None:
            alive = [step for reference in references if (step := reference()) is not None]
            if any(step.retains_grad or private.count_tensor_hooks(step) > 1 for step in alive):
                raise NotFusableError(_MESSAGE)

        for step in steps:
            step.register_hook(refuse_capture)
        node.register_prehook(refuse_watchers)


def exposed_steps(graph: Graph) -> list[ExposedSteps]:
    """Return the steps among a graph's outputs whose sequences the graph itself reads too."""
    outputs = set(graph.outputs)
    rows = [
        (node.inputs[0], [*filter(outputs.__contains__, node.results)]) for node in graph.nodes if is_call(node, UNBIND)
    ]
    read_in_loops = {value for node in graph.nodes if node.steps is not None for value in node.inputs}
    return [
        ExposedSteps(sequence, steps)
        for sequence, steps in rows
        if steps and sequence.requires_grad and sequence in read_in_loops
    ]
