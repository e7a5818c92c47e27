"""A linear readout that is only pooled over time is applied once, to the pooled spikes."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.ir.graph import Call, Graph, Value, inputs_of, needed_for, producers_of
from snn_rhythm.compiler.lowering.fragments import arguments_of, is_varying
from snn_rhythm.sequence.reduction import over_time


def with_readouts_after_pooling(graph: Graph) -> list[Call]:
    """The graph's calls, rewritten, and without those that nothing needs."""
    producers, uses = producers_of(graph.calls), Counter(inputs_of([*graph.calls, *graph.last]))
    calls = []
    for call in graph.calls:
        is_linear_in_time = call.func is over_time and call.args[1] != "max"
        readout = producers.get(call.args[0]) if is_linear_in_time and uses[call.args[0]] == 1 else None
        calls += (readout and _swapped(readout, call)) or [call]
    return needed_for(inputs_of([*graph.first, *graph.last]), calls)


def _swapped(readout: Call, pooling: Call) -> list[Call]:
    if readout.func is not F.linear or readout.steps is None or readout.records_gradient != torch.is_grad_enabled():
        return []
    given = arguments_of(readout, "input", "weight", bias=None)
    spikes = given["input"]
    if not isinstance(spikes, Value) or [*filter(is_varying, readout.operands)] != [spikes]:
        return []
    pooled, (_, kind, *weights) = Value.like(spikes, is_sequence=False), pooling.args
    count = 1 if kind == "last" else weights[0] if weights and weights[0] is not None else readout.steps
    return [
        replace(pooling, args=(spikes, kind, *weights), results=(pooled,)),
        Call(pooled_linear, (pooled, given["weight"], given["bias"], count), pooling.results, place=readout.place),
    ]


def pooled_linear(pooled: Tensor, weight: Tensor, bias: Tensor | None, count: int | Tensor) -> Tensor:
    """The sum of `count` linear maps, from the sum of their inputs. A tensor holds the terms' weights, [T, B, 1]."""
    if bias is None or isinstance(count, int):
        return F.linear(pooled, weight, None if bias is None else bias * count)
    product = F.linear(pooled, weight)
    return product + (count.sum(0).view(-1, *[1] * (pooled.ndim - 1)) * bias).to(product.dtype)
