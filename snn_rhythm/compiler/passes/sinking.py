"""Sinks calls on whole sequences into the loop, where they can be fused.

A model may apply a `Linear` to all steps at once and then loop, or stack its steps and then reduce them. Wherever such
a call treats each step alike, it is a call in the loop.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.graph import Graph, inputs_of, producers_of
from snn_rhythm.compiler.ir.nodes import Call, NeuronStep, Node, Reduce, Slice, Stack, is_call
from snn_rhythm.compiler.ir.ops import GET_ITEM, MAX, MEAN, PER_SAMPLE, Kind
from snn_rhythm.compiler.ir.values import Carried, Operand, Value
from snn_rhythm.compiler.passes.gathering import takes_all

_ENTRYWISE = (Kind.POINTWISE, Kind.DROPOUT)


class _Layout(NamedTuple):
    """Where a tensor has its time."""

    steps: int
    axis: int
    outer: int = 0
    """Where time is folded into a longer axis, the part of that axis that counts more slowly. Else 0."""

    def step_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[: self.axis], *[shape[self.axis] // self.steps] * bool(self.outer), *shape[self.axis + 1 :]


def with_calls_sunk(graph: Graph) -> Graph:
    """Return a graph with the same outputs, and with as much as can be in its loops."""
    sinker = _Sinker(graph)
    nodes = [new for node in graph.nodes for new in sinker.rewritten(node)]
    return graph.with_nodes([node.mapped(sinker.renamed) for node in nodes])


class _Sinker:
    def __init__(self, graph: Graph) -> None:
        self._producers, self._uses = producers_of(graph.nodes), graph.uses()
        others = [node for node in graph.nodes if not isinstance(node, NeuronStep)]
        self._read_by_others = {*inputs_of(others), *graph.outputs}
        # The caller may ask for the gradient of an output, so nothing may go round it.
        self._barriers = {value for value in graph.outputs if value.requires_grad}
        self._layouts: dict[Value, _Layout] = {}
        """The layouts of the tensors that have been gathered from a loop, or that follow from such."""
        self._sequences: dict[tuple[Value, _Layout], Value] = {}
        self._renames: dict[Value, Value] = {}
        self._new: list[Node] = []

    def renamed(self, operand: Operand) -> Operand:
        if isinstance(operand, Carried):
            return Carried(self._renames.get(operand.sequence, operand.sequence), operand.initial)
        return self._renames.get(operand, operand)

    def rewritten(self, node: Node) -> list[Node]:
        nodes = [node] if node.steps is not None or not node.results else self._outside(node)
        nodes, self._new = [*self._new, *nodes], []
        return nodes

    def _outside(self, node: Node) -> list[Node]:
        result = node.results[0]
        if isinstance(node, Stack):
            self._note(result, _Layout(result.shape[node.axis], node.axis), node.sequence)
        elif isinstance(node, Slice):
            if node.length == node.source.shape[node.axis] and takes_all(node.index):
                sequence = self._sequence(node.source, _Layout(node.source.shape[node.axis], node.axis))
                if sequence.is_sequence or result not in self._read_by_others:
                    self._renames[result] = sequence
        elif type(node) is Call and (gathered := [value for value in node.inputs if value in self._layouts]):
            layout = self._layouts[gathered[0]]
            if reduction := self._reduction(node, gathered[0], layout):
                return reduction
            if (own := _across(node, layout, forward=True)) and gathered[0] in _carriers(node, own):
                self._layouts[result] = own
                sequence = self._opened(result, own)
                self._note(result, own, sequence)
                if own.outer:
                    return [Call(node.results, _folded, (sequence, *own), place=node.place)]
                return [Stack(node.results, sequence, own.axis, place=node.place)]
        return [node]

    def _note(self, value: Value, layout: _Layout, sequence: Value) -> None:
        if value in self._barriers:
            self._layouts.pop(value, None)
            self._producers.pop(value, None)
        else:
            self._layouts[value], self._sequences[value, layout] = layout, sequence

    def _sequence(self, value: Value, layout: _Layout) -> Value:
        """Return the steps of `value` or, if they are all the same, one of them."""
        if (value, layout) not in self._sequences:
            self._sequences[value, layout] = self._opened(value, layout)
        return self._sequences[value, layout]

    def _opened(self, value: Value, layout: _Layout) -> Value:
        call, step = self._producers.get(value), Value.like(value, shape=layout.step_shape(value.shape))
        # With another use it would be computed twice, and dropout would draw twice.
        if type(call) is Call and (self._uses[value] == 1 or self._layouts.get(value) == layout):
            if not layout.outer and _repeats_over_time(call, layout.axis):
                return self._add(call.replaced(func=Tensor.reshape, args=(call.inputs[0], step.shape), kwargs={}), step)
            if (inner := _across(call, layout, forward=False)) and (carriers := _carriers(call, layout)):
                return self._in_loop(call, {each: self._sequence(each, inner) for each in carriers}, layout, step)
        step.is_sequence = True
        if layout.outer:
            return self._add(Call((), _unfolded, (value, *layout)), step)
        return self._add(Slice((), value, layout.axis, 0, layout.steps), step)

    def _in_loop(self, call: Call, sequences: dict[Value, Value], layout: _Layout, step: Value) -> Value:
        first = next(iter(sequences.values()))
        if call.op.kind is Kind.RESHAPE:
            if first.shape == step.shape and call.records_gradient:
                return first
            call = call.replaced(func=Tensor.reshape, args=(first, step.shape), kwargs={})
        elif call.op.kind is Kind.PERMUTE:
            order = _permutation(call)
            time = order.pop(layout.axis)
            if order == sorted(order) and call.records_gradient:
                return first
            call = call.replaced(func=Tensor.permute, args=(first, [at - (at > time) for at in order]), kwargs={})
        else:
            call = call.mapped(lambda operand: sequences.get(operand, operand), draws=call.draws and [])
        step.is_sequence = call.is_random or any(value.is_sequence for value in sequences.values())
        return self._add(call.replaced(steps=layout.steps if step.is_sequence else None), step)

    def _add(self, node: Node, result: Value) -> Value:
        self._new.append(node.replaced(results=(result,)))
        return result

    def _reduction(self, call: Call, source: Value, layout: _Layout) -> list[Node]:
        result, axis, given = call.results[0], layout.axis, call.arguments
        is_plain = not layout.outer and call.records_gradient and call.inputs == [source]
        if not is_plain or (result.shape, result.dtype) != (layout.step_shape(source.shape), source.dtype):
            return []

        def over(kind: Any, value: Value) -> Node:
            return Reduce((value,), self._sequence(source, layout), kind, place=call.place)

        if call.op is GET_ITEM:
            index = given["index"] if isinstance(given["index"], tuple) else (given["index"],)
            last = [item for item in index[axis : axis + 1] if type(item) is int and item in (-1, layout.steps - 1)]
            is_last = last and ... not in index[:axis] and takes_all((*index[:axis], *index[axis + 1 :]))
            return [over("last", result)] if is_last else []
        if (
            call.op.kind is not Kind.REDUCTION
            or type(given["dim"]) is not int
            or given["dim"] % len(source.shape) != axis
        ):
            return []
        if call.op is MEAN:
            total = Value.like(result)
            return [over("sum", total), Call(call.results, torch.div, (total, layout.steps), place=call.place)]
        if call.op is MAX:
            return [] if self._uses[call.results[1]] else [over("max", result)]
        return [over("sum", result)]


def _across(call: Call, layout: _Layout, forward: bool) -> _Layout | None:
    """Return the result's layout from the input's, or the other way round. None unless each step is treated alike."""
    if len(call.results) != 1 or call.steps is not None or not call.inputs:
        return None
    given, result, kind = call.inputs[0], call.results[0], call.op.kind
    if kind is Kind.RESHAPE:
        return _reshaped(layout, *(given.shape, result.shape)[:: 1 if forward else -1])
    if kind is Kind.PERMUTE and not layout.outer:
        order = _permutation(call)
        return layout._replace(axis=order.index(layout.axis) if forward else order[layout.axis])
    is_batched = not call.arguments["training"] if kind is Kind.BATCH_NORM else len(given.shape) == call.op.rank + 2
    is_per_sample = kind in PER_SAMPLE and layout.outer and layout.axis == 0 and is_batched
    is_linear = kind is Kind.LINEAR and layout.axis < len(given.shape) - 1 == len(result.shape) - 1
    return layout if is_per_sample or is_linear or kind in _ENTRYWISE else None


def _carriers(call: Call, layout: _Layout) -> list[Value]:
    """Return the operands that have a time axis, for a result with this `layout`, or none if any is awkward."""
    if call.op.kind not in _ENTRYWISE:
        return call.inputs[:1] if call.arguments.get("input", call.inputs[0]) is call.inputs[0] else []
    shape = call.results[0].shape
    timed = [value for value in call.inputs if len(value.shape) >= len(shape) - layout.axis]
    is_plain = all(len(value.shape) == len(shape) and value.shape[layout.axis] == shape[layout.axis] for value in timed)
    return timed if is_plain else []


def _reshaped(layout: _Layout, old: tuple[int, ...], new: tuple[int, ...]) -> _Layout | None:
    slower = math.prod(old[: layout.axis]) * (layout.outer or 1)
    for axis, size in enumerate(new):
        outer, rest = divmod(slower, math.prod(new[:axis]) or 1)
        if outer and not rest and size and size % (outer * layout.steps) == 0:
            takes_batch_of_one = not layout.outer and len(new) < len(old) and sorted(old[:2]) == [1, layout.steps]
            return _Layout(layout.steps, axis, outer if size > layout.steps or takes_batch_of_one else 0)
    return None


def _permutation(call: Call) -> list[int]:
    """Return, for each axis of the result, that of the input."""
    probe = torch.empty([*range(len(call.results[0].shape))], device="meta")
    return list(call.apply(lambda _: probe)[0].shape)


def _repeats_over_time(call: Call, axis: int) -> bool:
    if not is_call(call, Kind.REPEAT):
        return False
    given, shape = call.inputs[0].shape, call.results[0].shape
    return (1,) * (len(shape) - len(given)) + given == (*shape[:axis], 1, *shape[axis + 1 :])


def is_refolding(node: Node) -> bool:
    """Return whether `node` moves time into the batch axis, or out of it."""
    return isinstance(node, Call) and node.func in (_folded, _unfolded)


def _unfolded(tensor: Tensor, steps: int, axis: int, outer: int) -> Tensor:
    return tensor.unflatten(axis, (outer, steps, -1)).movedim(axis + 1, 0).flatten(axis + 1, axis + 2)


def _folded(sequence: Tensor, _: int, axis: int, outer: int) -> Tensor:
    return sequence.unflatten(axis + 1, (outer, -1)).movedim(0, axis + 1).flatten(axis, axis + 2)
