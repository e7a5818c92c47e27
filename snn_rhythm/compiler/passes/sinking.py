"""Moves calls on whole sequences into the loop, where they can be fused.

A model may apply a `Linear` to all steps at once and then loop, or stack its steps and then reduce them. Wherever such
a call treats each step alike, it is a call in the loop.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.ir.graph import RESHAPES, Before, Call, Graph, Value, inputs_of, needed_for, producers_of
from snn_rhythm.compiler.ir.primitives import NeuronStep, cut, laid_out
from snn_rhythm.compiler.passes.gathering import axis_of
from snn_rhythm.sequence.reduction import over_time

_PERMUTATIONS = frozenset(["permute", "transpose", "swapaxes", "movedim", "moveaxis"])
_POINTWISE = frozenset(
    [
        *("add", "sub", "mul", "div", "neg", "__radd__", "__rsub__", "__rmul__", "__truediv__", "gt", "ge", "float"),
        *("relu", "sigmoid", "tanh", "abs", "clamp", "exp", "log1p", "dropout"),
    ]
)
_PER_SAMPLE = frozenset(
    [
        "batch_norm",
        *(f"{kind}{rank}d" for kind in ("conv", "max_pool", "avg_pool", "adaptive_avg_pool") for rank in "12"),
    ]
)


class _Layout(NamedTuple):
    """Where a tensor has its time."""

    steps: int
    axis: int
    outer: int = 0
    """Where time is folded into a longer axis, the part of that axis that counts more slowly. Else 0."""

    def step_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[: self.axis], *[shape[self.axis] // self.steps] * bool(self.outer), *shape[self.axis + 1 :]


def with_sequences_opened(graph: Graph) -> Graph:
    """The same results, with as much as can be in the loops."""
    opener = _Opener(graph)
    calls = [new for call in graph.calls for new in opener.rewritten(call)]
    calls = [call.mapped(opener.renamed) for call in calls]
    return graph._replace(calls=needed_for(inputs_of([*graph.first, *graph.last]), calls))


class _Opener:
    def __init__(self, graph: Graph) -> None:
        self._producers, self._uses = producers_of(graph.calls), Counter(inputs_of([*graph.calls, *graph.last]))
        others = [call for call in (*graph.calls, *graph.last) if not isinstance(call.func, NeuronStep)]
        self._read_by_others = set(inputs_of(others))
        self._layouts: dict[Value, _Layout] = {}
        """Of the tensors that have been gathered from a loop, or follow from such."""
        self._sequences: dict[tuple[Value, _Layout], Value] = {}
        self._renames: dict[Value, Value] = {}
        self._new: list[Call] = []

    def renamed(self, operand: Value | Before) -> Value | Before:
        if isinstance(operand, Before):
            return replace(operand, sequence=self._renames.get(operand.sequence, operand.sequence))
        return self._renames.get(operand, operand)

    def rewritten(self, call: Call) -> list[Call]:
        calls = [call] if call.steps is not None or not call.results else self._outside(call)
        calls, self._new = [*self._new, *calls], []
        return calls

    def _outside(self, call: Call) -> list[Call]:
        result = call.results[0]
        if call.func is laid_out:
            self._layouts[result] = _Layout(result.shape[call.args[1]], call.args[1])
            self._sequences[result, self._layouts[result]] = call.args[0]
        elif call.func is cut:
            source, axis, _, steps, index = call.args
            if steps == source.shape[axis] and all(item in (slice(None), ...) for item in index):
                sequence = self._sequence(source, _Layout(steps, axis))
                if sequence.is_sequence or result not in self._read_by_others:
                    self._renames[result] = sequence
        elif gathered := [value for value in call.inputs if value in self._layouts]:
            layout = self._layouts[gathered[0]]
            if reduction := self._reduction(call, gathered[0], layout):
                return reduction
            if (own := _across(call, layout, forward=True)) and gathered[0] in _carriers(call, own):
                self._layouts[result] = own
                sequence = self._sequence(result, own)
                func, where = (_folded, own) if own.outer else (laid_out, own.axis)
                return [Call(func, (sequence, where), (result,), place=call.place)]
        return [call]

    def _sequence(self, value: Value, layout: _Layout) -> Value:
        """The steps of `value` or, if they are all the same, one of them."""
        if (value, layout) not in self._sequences:
            self._sequences[value, layout] = self._opened(value, layout)
        return self._sequences[value, layout]

    def _opened(self, value: Value, layout: _Layout) -> Value:
        call, step = self._producers.get(value), Value.like(value, shape=layout.step_shape(value.shape))
        # With another use it would be computed twice, and dropout would draw twice.
        if call is not None and (self._uses[value] == 1 or self._layouts.get(value) == layout):
            if not layout.outer and _repeats_over_time(call, layout.axis):
                return self._add(replace(call, func=Tensor.reshape, args=(call.args[0], step.shape), kwargs={}), step)
            if (inner := _across(call, layout, forward=False)) and (carriers := _carriers(call, layout)):
                return self._in_loop(call, {each: self._sequence(each, inner) for each in carriers}, layout, step)
        func, args = (_unfolded, (layout,)) if layout.outer else (cut, (layout.axis, 0, layout.steps, ()))
        step.is_sequence = True
        return self._add(Call(func, (value, *args), ()), step)

    def _in_loop(self, call: Call, sequences: dict[Value, Value], layout: _Layout, step: Value) -> Value:
        first = next(iter(sequences.values()))
        if call.name in RESHAPES:
            if first.shape == step.shape and call.records_gradient:
                return first
            call = replace(call, func=Tensor.reshape, args=(first, step.shape), kwargs={})
        elif call.name in _PERMUTATIONS:
            order = _permutation(call)
            time = order.pop(layout.axis)
            if order == sorted(order) and call.records_gradient:
                return first
            call = replace(call, func=Tensor.permute, args=(first, [at - (at > time) for at in order]), kwargs={})
        else:
            call = call.mapped(lambda operand: sequences.get(operand, operand))
        step.is_sequence = call.is_random or any(value.is_sequence for value in sequences.values())
        return self._add(replace(call, steps=layout.steps if step.is_sequence else None), step)

    def _add(self, call: Call, result: Value) -> Value:
        self._new.append(replace(call, results=(result,)))
        return result

    def _reduction(self, call: Call, source: Value, layout: _Layout) -> list[Call]:
        result, axis = call.results[0], layout.axis
        is_plain = not layout.outer and call.records_gradient and call.args[:1] == (source,)
        if not is_plain or (result.shape, result.dtype) != (layout.step_shape(source.shape), source.dtype):
            return []

        def over(kind: str, value: Value) -> Call:
            return Call(over_time, (self._sequence(source, layout), kind), (value,), place=call.place)

        if call.name == "__getitem__":
            index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
            is_last = index[axis : axis + 1] in ((-1,), (layout.steps - 1,)) and index[:axis] == (slice(None),) * axis
            return [over("last", result)] * (is_last and all(item in (slice(None), ...) for item in index[axis + 1 :]))
        if type(along := axis_of(call)) is not int or along % len(source.shape) != axis:
            return []
        if call.name == "sum" or (call.name == "max" and not self._uses[call.results[1]]):
            return [over(call.name, result)]
        if call.name == "mean":
            total = Value.like(result)
            return [over("sum", total), Call(torch.div, (total, layout.steps), (result,), place=call.place)]
        return []


def _across(call: Call, layout: _Layout, forward: bool) -> _Layout | None:
    """The result's layout from the input's, or the other way round. None unless `call` treats each step alike."""
    if len(call.results) != 1 or call.steps is not None or not call.inputs:
        return None
    given, result = call.inputs[0], call.results[0]
    if call.name in RESHAPES:
        return _reshaped(layout, *(given.shape, result.shape)[:: 1 if forward else -1])
    if call.name in _PERMUTATIONS and not layout.outer:
        order = _permutation(call)
        return layout._replace(axis=order.index(layout.axis) if forward else order[layout.axis])
    is_per_sample = call.name in _PER_SAMPLE and layout.outer and layout.axis == 0 and not call.kwargs.get("training")
    is_batched = call.name == "batch_norm" or (call.name in _PER_SAMPLE and len(given.shape) == int(call.name[-2]) + 2)
    is_linear = call.func is F.linear and layout.axis < len(given.shape) - 1 == len(result.shape) - 1
    return layout if (is_per_sample and is_batched) or is_linear or call.name in _POINTWISE else None


def _carriers(call: Call, layout: _Layout) -> list[Value]:
    """The operands that have a time axis, for a result with this `layout`; or none if any is awkward."""
    if call.name not in _POINTWISE:
        return call.inputs[:1] if call.args[:1] == (call.inputs[0],) else []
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
    """For each axis of the result, that of the input."""
    probe = torch.empty([*range(len(call.results[0].shape))], device="meta")
    return list(call.apply(lambda _: probe)[0].shape)


def _repeats_over_time(call: Call, axis: int) -> bool:
    if call.name not in ("repeat", "expand"):
        return False
    given, shape = call.args[0].shape, call.results[0].shape
    return (1,) * (len(shape) - len(given)) + given == (*shape[:axis], 1, *shape[axis + 1 :])


def _unfolded(tensor: Tensor, layout: _Layout) -> Tensor:
    axis: Any = layout.axis
    return tensor.unflatten(axis, (layout.outer, layout.steps, -1)).movedim(axis + 1, 0).flatten(axis + 1, axis + 2)


def _folded(sequence: Tensor, layout: _Layout) -> Tensor:
    axis = layout.axis
    return sequence.unflatten(axis + 1, (layout.outer, -1)).movedim(0, axis + 1).flatten(axis, axis + 2)
