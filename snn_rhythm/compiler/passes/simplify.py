"""Tidies a trace before it is rolled: edits become pure calls, and steps that nothing reads cannot spoil a gradient."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.loop import CallTrace
from snn_rhythm.compiler.ir.draws import Draws
from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.nodes import Call, Edit, NeuronStep, Node
from snn_rhythm.compiler.ir.ops import Kind, op_of
from snn_rhythm.compiler.ir.values import Value

_FEW = 2
"""The last step or two often compute something that nothing reads. Dropping that would make them unlike the others."""


def simplified(trace: CallTrace) -> CallTrace:
    """Return a trace with the same outputs."""
    pure = {node: _pure_form(node) or node for node in _without_singular_waste(trace)}
    return replace(
        trace,
        graph=replace(trace.graph, nodes=[*pure.values()]),
        sites={new: trace.sites[old] for old, new in pure.items()},
        repeats=Counter({pure[old]: count for old, count in trace.repeats.items() if old in pure}),
    )


def _without_singular_waste(trace: CallTrace) -> list[Node]:
    """A loop differentiates all its steps, and a zero gradient times an infinite derivative is NaN."""
    graph = trace.graph
    steps = [value for node in graph.nodes if isinstance(node, NeuronStep) for value in node.results]
    live = set(Graph(graph.nodes, [*graph.outputs, *steps]).with_nodes(graph.nodes).nodes)
    waste = [node for node in graph.nodes if node not in live and isinstance(node, Call) and node.op.is_singular]
    counts = Counter(trace.sites[node] for node in waste)
    dropped: set[Node] = {node for node in waste if counts[trace.sites[node]] > _FEW}
    lost: set[Value] = set()
    kept = []
    for node in graph.nodes:
        if node in dropped or (lost and not lost.isdisjoint(node.inputs)):
            lost.update(node.results)
        else:
            kept.append(node)
    return kept


def _pure_form(node: Node) -> Call | None:
    if not isinstance(node, Edit) or len(node.results) != 1:
        return None
    func, kwargs = getattr(Tensor, node.name.removesuffix("_"), None), node.kwargs
    target, *others = node.inputs
    if kwargs.get("inplace"):
        func, kwargs = node.func, kwargs | {"inplace": False}
    elif (
        func is None
        or op_of(func).kind is not Kind.POINTWISE
        or "out" in kwargs
        or not target.is_float
        or any(each.dtype not in (target.dtype, torch.bool) for each in others)
        or not op_of(func).keeps_type
    ):
        return None
    draws: Draws | None = [] if node.is_random else None
    return Call(
        node.results, func, node.args, kwargs, records_gradient=node.records_gradient, draws=draws, place=node.place
    )
