"""Decides which nodes of a graph share a kernel, and in what order the kernels and PyTorch take turns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from snn_rhythm.compiler.ir.graph import feeds_back, inputs_of, producers_of
from snn_rhythm.compiler.ir.nodes import NeuronStep, Node, Reduce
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
        waits = [rounds[source] + _wait(loops.get(source), loop, value) for source, value in sources]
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


def _wait(source: Loop | None, reader: Loop | None, value: Value) -> int:
    """Return how many rounds after its source a reader can run."""
    if (source is None) != (reader is None):
        return 1
    if reader is None or (value.is_sequence and source == reader):
        return 0  # One kernel hands a sequence on step by step.
    return 2  # It needs a finished result, and so a later kernel.


def kernels_of(groups: list[list[Node]], loops: Mapping[Node, Loop]) -> dict[tuple[int, Loop], list[Node]]:
    """Return the nodes of each kernel, by its round and its loop."""
    rounds, kernels = rounds_of(groups, loops), defaultdict(list)
    for node in (node for group in groups for node in group if node in loops):
        kernels[rounds[node], loops[node]].append(node)
    return kernels


def loose_ends(groups: list[list[Node]], loops: Mapping[Node, Loop]) -> list[Node]:
    """Return the nodes that are as well off in PyTorch, being joined to no neuron and no feedback in their kernel."""
    import networkx

    producers = producers_of(loops)
    anchors = {node for group in groups if _is_anchor(group) for node in group}
    loose: list[Node] = []
    for nodes in kernels_of(groups, loops).values():
        joined = networkx.Graph()
        joined.add_nodes_from(nodes)
        joined.add_edges_from((node, producers[v]) for node in nodes for v in node.inputs if producers.get(v) in joined)
        loose += [node for part in networkx.connected_components(joined) if anchors.isdisjoint(part) for node in part]
        loose += [node for node in nodes if isinstance(node, Reduce) and producers.get(node.sequence) not in joined]
    return loose
