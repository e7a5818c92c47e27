"""Starting states that are always the same are made once. On a GPU, making one takes as long as a layer does."""

import math
from dataclasses import dataclass, replace
from typing import assert_never

from snn_rhythm.compiler.ir.graph import inputs_of
from snn_rhythm.compiler.ir.nodes import Node, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.planning.dense import DenseLayer
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.planning.unfused import Folded, Stepwise

_MOST_ENTRIES = 1 << 18
"""The size of the largest constant. A model may keep many plans."""


@dataclass(frozen=True)
class Constants:
    """Tensors that only kernels read."""

    values: Env

    def run(self, env: Env) -> None:
        """Add them to `env`."""
        env.update(self.values)


Task = Node | Segment | Stepwise | Folded | Constants
"""One part of a plan, whose `run` adds its results to the values so far."""


def with_constants(tasks: list[Task], outputs: list[Value]) -> list[Task]:
    """Return `tasks` less the constants that kernels alone read, which a first task supplies."""
    values: Env = {}
    fixed: set[Node] = set()
    for node in (node for task in tasks for node in (task.prelude if isinstance(task, Segment) else [task])):
        if isinstance(node, Node) and _is_constant(node, values):
            node.run(values)
            fixed.add(node)
    # Any other reader might edit a constant, or hand it to the user.
    exposed = {*outputs, *(value for task in tasks if not _is_among(task, fixed) for value in _read_openly(task))}
    fixed = {node for node in fixed if exposed.isdisjoint(node.results)}
    rest = [
        replace(task, prelude=[node for node in task.prelude if node not in fixed])
        if isinstance(task, Segment)
        else task
        for task in tasks
        if not _is_among(task, fixed)
    ]
    kept = {value: values[value].contiguous() for node in fixed for value in node.results}
    return [Constants(kept), *rest] if kept else rest


def _is_constant(node: Node, known: Env) -> bool:
    is_small = all(not each.requires_grad and math.prod(each.shape) <= _MOST_ENTRIES for each in node.results)
    return is_small and is_call(node, Kind.FILL) and all(value in known for value in node.inputs)


def _is_among(task: Task, nodes: set[Node]) -> bool:
    return isinstance(task, Node) and task in nodes


def _read_openly(task: Task) -> list[Value]:
    match task:
        case Segment() | Constants():
            return []
        case Stepwise():
            return inputs_of(task.nodes)
        case DenseLayer():
            return [value for each in task.plain for value in _read_openly(each)]
        case Folded():
            return task.node.inputs
        case Node():
            return task.inputs
        case _:
            assert_never(task)
