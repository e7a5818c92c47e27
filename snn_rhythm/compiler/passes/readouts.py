"""Simplifies the reductions over time. A linear readout that is only pooled is applied once, to the pooled spikes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.ir.graph import Graph, producers_of
from snn_rhythm.compiler.ir.nodes import Call, Node, Reduce, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Value, is_varying


def with_readouts_after_pooling(graph: Graph) -> Graph:
    """Return a graph with the same outputs."""
    producers, uses = producers_of(graph.nodes), graph.uses()
    nodes: list[Node] = []
    for node in graph.nodes:
        is_linear_in_time = isinstance(node, Reduce) and node.kind != "max" and uses[node.sequence] == 1
        readout = producers.get(node.sequence) if is_linear_in_time else None  # type: ignore[attr-defined]
        nodes += _swapped(readout, node) or [node] if is_call(readout, Kind.LINEAR) else [node]  # type: ignore[arg-type]
    return graph.with_nodes(_without_repeats(nodes))


def _without_repeats(nodes: list[Node]) -> list[Node]:
    """Make each reduction once, since a kernel has one last state."""
    made: dict[Any, Value] = {}
    for at, node in enumerate(nodes):
        if isinstance(node, Reduce):
            first = made.setdefault((node.sequence, node.kind, node.weights), node.results[0])
            nodes[at] = (
                node if first is node.results[0] else Call(node.results, Tensor.clone, (first,), place=node.place)
            )
    return nodes


def _swapped(readout: Call, pooling: Reduce) -> list[Node]:
    given = readout.arguments
    spikes = given["input"]
    if readout.steps is None or readout.records_gradient != torch.is_grad_enabled():
        return []
    if not isinstance(spikes, Value) or [*filter(is_varying, readout.operands)] != [spikes]:
        return []
    pooled = Value.like(spikes, is_sequence=False)
    count = 1 if pooling.kind == "last" else pooling.weights or readout.steps
    return [
        pooling.replaced(sequence=spikes, results=(pooled,)),
        Call(pooling.results, pooled_linear, (pooled, given["weight"], given["bias"], count), place=readout.place),
    ]


def pooled_linear(pooled: Tensor, weight: Tensor, bias: Tensor | None, count: int | Tensor) -> Tensor:
    """Return the sum of `count` linear maps from that of their inputs. A tensor `count` holds weights, [T, B, 1]."""
    if bias is None or isinstance(count, int):
        return F.linear(pooled, weight, None if bias is None else bias * count)
    product = F.linear(pooled, weight)
    return product + (count.sum(0).view(-1, *[1] * (pooled.ndim - 1)) * bias).to(product.dtype)
