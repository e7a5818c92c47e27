"""Decides which nodes of a graph share a kernel, and in what order the kernels and PyTorch take turns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from snn_rhythm.compiler.ir.graph import feeds_back, inputs_of, producers_of
from snn_rhythm.compiler.ir.nodes import NeuronStep, Node, is_call
from snn_rhythm.compiler.ir.ops import DETACH, Kind
from snn_rhythm.compiler.ir.values import Value


class Loop(NamedTuple):
    """Nodes can share a kernel only if they agree in these."""

    steps: int | Value | None
    batch: int
    device: torch.device


def rounds_of(groups: list[list[Node]], loops: Mapping[Node, Loop]) -> dict[Node, int]:
    """Return the round in which each node runs. PyTorch has the even rounds, and kernels have the odd ones.

    `loops` holds the nodes that kernels take. Each node runs as early as it can, except that what only prepares a
    neuron's input joins that neuron's kernel.
    """
    nodes = [node for group in groups for node in group]
    producers, rounds, anchored = producers_of(nodes), dict[Node, int](), set[Node]()
    for group in groups:
        loop = loops.get(group[0])
        sources = [(producers[value], value) for value in inputs_of(group) if producers.get(value) in rounds]
        waits = [
            rounds[source] + _wait(loops.get(source), loop, value, _cuts_gradient(source, group))
            for source, value in sources
        ]
        rounds |= dict.fromkeys(group, number := max([int(loop is not None), *waits]))
        if _is_anchor(group) or any(source in anchored and rounds[source] == number for source, _ in sources):
            anchored.update(group)
    readers: dict[Node | None, list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        if node in loops and node not in anchored and {loops.get(each) for each in readers[node]} == {loops[node]}:
            rounds[node] = min(rounds[each] for each in readers[node]) if node.steps is not None else rounds[node]
        for value in node.inputs:
            readers[producers.get(value)].append(node)
    return rounds


def _is_anchor(group: list[Node]) -> bool:
    """Return whether a group gains from a kernel by itself, being a neuron or feeding back."""
    return feeds_back(group) or isinstance(group[0], NeuronStep)


def _wait(source: Loop | None, reader: Loop | None, value: Value, is_cut: bool) -> int:
    """Return how many rounds after its source a reader can run."""
    if (source is None) != (reader is None):
        return 1
    if reader is None or (value.is_sequence and source == reader and not is_cut):
        return 0  # One kernel hands a sequence on step by step.
    return 2  # It needs a finished result, and so a later kernel.


def _cuts_gradient(source: Node, group: list[Node]) -> bool:
    """Return whether a group is a layer that is fed detached values, and so may have a backward pass of its own."""
    is_layer = isinstance(group[0], NeuronStep) or is_call(group[0], Kind.LINEAR, Kind.CONVOLUTION)
    return is_layer and is_call(source, DETACH) and source.inputs[0].requires_grad


def kernels_of(groups: list[list[Node]], loops: Mapping[Node, Loop]) -> list[tuple[int, list[Node]]]:
    """Return the round and the nodes of each kernel.

    Parts that do not touch each other get kernels of their own, since each may have its own backward pass.
    """
    import networkx

    rounds, producers, joined = rounds_of(groups, loops), producers_of(loops), networkx.utils.UnionFind()
    for node in loops:
        sources = (producers[value] for value in node.inputs if value in producers)
        joined.union(node, *(each for each in sources if (rounds[each], loops[each]) == (rounds[node], loops[node])))
    kernels = defaultdict(list)
    for node in (node for group in groups for node in group if node in loops):
        kernels[joined[node]].append(node)
    return [(rounds[nodes[0]], nodes) for nodes in kernels.values()]


def loose_ends(groups: list[list[Node]], loops: Mapping[Node, Loop]) -> list[Node]:
    """Return the nodes that are as well off in PyTorch, being joined to no neuron and no feedback in their kernel."""
    anchors = {node for group in groups if _is_anchor(group) for node in group}
    return [node for _, nodes in kernels_of(groups, loops) if anchors.isdisjoint(nodes) for node in nodes]
