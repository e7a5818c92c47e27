"""Hands single steps to the caller, and refuses to give a gradient of which part flows inside a kernel."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from snn_rhythm.compiler.ir.graph import Graph, producers_of
from snn_rhythm.compiler.ir.nodes import Call, Node, Reduce, is_call
from snn_rhythm.compiler.ir.ops import UNBIND
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.errors import NotFusableError
from snn_rhythm.support import private

_MESSAGE = (
    "the gradient of a single step's tensor is not available from a compiled call, since later layers and steps read "
    'that tensor inside a kernel. Use engine="reference" or snn_rhythm.analysis for this.'
)


def separate_steps(sequence: Tensor) -> tuple[Tensor, ...]:
    """Return the steps of [T, ...] as tensors that are no views, and so can be edited or detached in place."""
    if sequence.ndim < 2 or not sequence.shape[1]:
        return tuple(map(Tensor.clone, sequence.unbind()))
    return sequence.clone().flatten(0, 1).unsafe_split(sequence.shape[1])


def with_separate_steps(graph: Graph) -> Graph:
    """Return the graph with `separate_steps` in place of each `unbind` of a sequence whose steps the caller gets."""
    outputs = set(graph.outputs)

    def is_handed_out(node: Node) -> bool:
        is_split = is_call(node, UNBIND) and node.steps is None and node.inputs[0].is_sequence
        return is_split and not outputs.isdisjoint(node.results)

    nodes = [
        Call(node.results, separate_steps, (node.inputs[0],), place=node.place) if is_handed_out(node) else node
        for node in graph.nodes
    ]
    return Graph(nodes, graph.outputs)


@dataclass(frozen=True)
class ExposedSteps:
    """Steps of one sequence that the caller gets as tensors of their own, and that the graph reads too."""

    source: Value
    """The sequence, or its last step, as it left its task."""
    steps: list[Value]

    def run(self, env: Env) -> None:
        """Make a backward pass raise if it is asked for the gradient of one of the steps."""
        source, steps = env[self.source], [env[value] for value in self.steps]
        if (node := source.grad_fn) is None:
            return
        references, is_split = [*map(weakref.ref, steps)], self.source.is_sequence
        own = -1 if is_split else source.output_nr

        def refuse_capture(_: Any) -> None:
            if not private.will_run(node):  # The pass ends at the step, so its gradient is what is wanted.
                raise NotFusableError(_MESSAGE)

        def refuse_watchers(grads: tuple[Tensor | None, ...]) -> None:
            alive = [step for reference in references if (step := reference()) is not None]
            with private.ignoring_subclasses():
                is_watched = any(step.retains_grad or private.count_tensor_hooks(step) > is_split for step in alive)
            if is_watched and any(grad is not None for at, grad in enumerate(grads) if at != own):
                raise NotFusableError(_MESSAGE)

        for step in steps * is_split:
            step.register_hook(refuse_capture)
        node.register_prehook(refuse_watchers)


def exposed_steps(graph: Graph, handed_out: list[Value]) -> list[ExposedSteps]:
    """Return the tasks that watch the steps among a graph's outputs. `handed_out` has each output, or its copy."""
    producers, uses, steps = producers_of(graph.nodes), graph.uses(), dict[Value, list[Value]]()
    for value, given in zip(graph.outputs, handed_out, strict=True):
        node = producers.get(value)
        if isinstance(node, Call) and node.func is separate_steps and uses[node.inputs[0]] > 1:
            steps.setdefault(node.inputs[0], []).append(given)
        elif isinstance(node, Reduce) and node.kind == "last":
            steps.setdefault(value, []).append(given)
    return [ExposedSteps(source, own) for source, own in steps.items() if source.requires_grad]
