"""Rolls a recorded loop up again: the calls that one line made at every step become one call on sequences.

Any grouping is right, because each operand is classed by the values that really flowed. Calls that fit no group, such
as those that depend on the step's number, stay as they are and take single steps from the sequences.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.compiler.capture.recorder import Recorder
from snn_rhythm.compiler.capture.watch import Refusal
from snn_rhythm.compiler.ir.graph import (
    Before,
    Call,
    Graph,
    Value,
    feeds_back,
    inputs_of,
    needed_for,
    ordered_groups,
    producers_of,
)
from snn_rhythm.compiler.ir.primitives import NeuronStep, cut, laid_out
from snn_rhythm.compiler.passes.gathering import moving_axis, reduced, stacked, with_gathering_named
from snn_rhythm.compiler.passes.sinking import with_sequences_opened
from snn_rhythm.sequence.reduction import over_time

NO_LOOP = "it steps no neuron more than once: compile the code that holds the loop over time"


def roll(graph: Graph, recorder: Recorder) -> Graph:
    """Raises `Refusal` if the steps are too unlike each other."""
    counts = Counter((recorder.sites[call], call.func) for call in graph.calls if isinstance(call.func, NeuronStep))
    lengths = {count for count in counts.values() if count > 1}
    if not lengths:
        raise Refusal(NO_LOOP)
    calls = with_gathering_named(graph, recorder.sites, lengths | {length + 1 for length in lengths})
    problems = []
    for skipped in (0, 1):  # The first step often differs, as in `if t == 0`.
        rolled = _Roller(calls, _families(calls, recorder, lengths, skipped)).graph(graph)
        problems.append(_irregularity(rolled.calls, skipped))
        if not problems[-1]:
            return with_sequences_opened(rolled)
    raise Refusal(problems[0])


def _families(calls: list[Call], recorder: Recorder, lengths: set[int], skipped: int) -> list[list[Call]]:
    groups: dict[Any, list[Call]] = defaultdict(list)
    objects = recorder.sources.objects
    for call in calls:
        is_invariant = recorder.repeats[call] + 2 >= min(lengths) and recorder.repeats[call] > 0
        if call in recorder.sites and not is_invariant:
            weights = [value for value in call.operands if isinstance(objects.get(value), nn.Parameter)]  # type: ignore[arg-type]
            shapes = [value.shape for value in call.results]
            groups[recorder.sites[call], call.func, *weights, *shapes].append(call)
    families = []
    for group in groups.values():
        # One line may run several times in a step, as in a loop over layers.
        fits = [(turns, n - skipped) for n in sorted(lengths, reverse=True) for turns in (n, n - skipped) if turns]
        turns, steps = next(((turns, steps) for turns, steps in fits if len(group) % turns == 0), (0, 0))
        if len(group) in lengths:
            turns, steps = len(group), len(group) - skipped
        if steps > 1:
            per_step = len(group) // turns
            families += [group[first::per_step][-steps:] for first in range(per_step)]
    return [family for family in families if _is_uniform(family)]


def _is_uniform(family: list[Call]) -> bool:
    def outline(call: Call, step: int) -> Any:
        call = call.mapped(lambda value: (Value, value.shape))
        is_timed = isinstance(call.func, NeuronStep) and hasattr(call.func.neuron, "rhythm")
        args = (*call.args[:2], call.args[2] - step, *call.args[3:]) if is_timed else call.args
        return repr((args, call.kwargs, call.records_gradient))

    first = outline(family[0], 0)
    has_one_start = not isinstance(family[0].func, NeuronStep) or len({call.args[1] for call in family}) == 1
    return (
        has_one_start
        and "array(" not in first
        and all(outline(call, step) == first for step, call in enumerate(family))
    )


class _Member(NamedTuple):
    sequence: Value
    step: int
    steps: int


class _Roller:
    def __init__(self, calls: list[Call], families: list[list[Call]]) -> None:
        self._recorded, self._producers = calls, producers_of(calls)
        self._families = {family[0]: family for family in families}
        self._in_family = {call for family in families for call in family}
        self._members: dict[Value, _Member] = {}
        for family in families:
            for values in zip(*(call.results for call in family), strict=True):
                sequence = Value.like(values[-1], is_sequence=True)
                self._members |= {value: _Member(sequence, step, len(values)) for step, value in enumerate(values)}
        self._calls: list[Call] = []
        self._made: dict[Any, Any] = {}

    def graph(self, graph: Graph) -> Graph:
        for call in self._recorded:
            if call in self._families:
                self._calls.append(self._rolled(self._families[call]))
            elif call not in self._in_family:
                self._calls.append(self._loose(call))
        last = [call.mapped(self._single) for call in graph.last]
        return graph._replace(calls=needed_for(inputs_of([*graph.first, *last]), self._calls), last=last)

    def _rolled(self, family: list[Call]) -> Call:
        columns = iter(zip(*(call.operands for call in family), strict=True))
        results = tuple(self._members[value].sequence for value in family[0].results)
        return family[0].mapped(lambda _: self._operand(next(columns)), results=results, steps=len(family))  # type: ignore[arg-type]

    def _operand(self, values: tuple[Value, ...]) -> Value | Before:
        if len(set(values)) == 1:
            return self._single(values[0])
        if (sequence := self._whole(values[1:], len(values))) is not None:
            return Before(sequence, self._single(values[0]))
        return self._sequence(values)

    def _whole(self, values: tuple[Value, ...], steps: int) -> Value | None:
        """The sequence of that many `steps` which starts with `values`."""
        first = self._members.get(values[0]) if values else None
        if first and all(
            self._members.get(value) == (first.sequence, step, steps) for step, value in enumerate(values)
        ):
            return first.sequence
        return None

    def _loose(self, call: Call) -> Call:
        if call.func is reduced:
            return replace(call, func=over_time, args=(self._sequence(tuple(call.args[0])), call.args[1]))
        if call.func is stacked and any(value in self._members for value in call.args[0]):
            return replace(call, func=laid_out, args=(self._sequence(tuple(call.args[0])), call.args[1]))
        return call.mapped(self._single)

    def _single(self, value: Value) -> Value:
        """One step, for use outside the loop."""
        if value not in self._members:
            return value
        sequence, step, steps = self._members[value]
        if step == steps - 1:
            return self._make(over_time, (sequence, "last"), lambda: (Value.like(value),))[0]
        each = Value.like(sequence, is_sequence=False)
        return self._make(torch.unbind, (sequence,), lambda: tuple(Value.like(each) for _ in range(steps)))[step]

    def _sequence(self, values: tuple[Value, ...]) -> Value:
        if (sequence := self._whole(values, len(values))) is not None:
            return sequence
        func: Any
        args: tuple[Any, ...]
        if (rest := self._whole(values[1:], len(values) - 1)) is not None:
            func, args = _prepended, (self._single(values[0]), rest)
        elif (found := self._cut(values)) is not None:
            func, args = cut, found
        else:
            func, args = torch.stack, (tuple(map(self._single, values)),)
        return self._make(func, args, lambda: (Value.like(values[-1], is_sequence=True),))[0]

    def _cut(self, values: tuple[Value, ...]) -> tuple[Any, ...] | None:
        """The arguments of `cut`, if `values` were taken in turn from one tensor."""
        calls: list[Any] = [self._producers.get(value) for value in values]
        if None in calls or not all(call.args and call.args[0] is calls[0].args[0] for call in calls):
            return None
        call, source = calls[0], calls[0].args[0]
        if call.name == "unbind" and len(set(calls)) == 1 and call not in self._in_family:
            start, axis = call.results.index(values[0]), (*call.args[1:], call.kwargs.get("dim", 0))[0]
            if call.results[start : start + len(values)] == values and call.records_gradient:
                return self._single(source), axis % len(source.shape), start, len(values), ()
        if all(each.name == "__getitem__" and len(each.operands) == 1 and each.records_gradient for each in calls):
            found = moving_axis([each.args[1] for each in calls], len(source.shape))
            if found is not None:
                return self._single(source), *found[:2], len(values), found[2]
        return None

    def _make(self, func: Any, args: tuple[Any, ...], results: Any) -> tuple[Value, ...]:
        key = func, *(repr(arg) if func is cut and isinstance(arg, tuple) else arg for arg in args)
        if key not in self._made:
            self._made[key] = results()
            self._calls.append(Call(func, args, self._made[key]))
        return self._made[key]


def _prepended(first: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([first[None], rest])


def _irregularity(calls: list[Call], skipped: int) -> str:
    for group in ordered_groups(calls):
        if feeds_back(group) and (group[0].steps is None or len({call.steps for call in group}) > 1):
            lines = [call.place.line for call in group if call.steps is None and call.place.line]
            where = f" ({lines[0]})" if lines else ""
            return f"what feeds back from one step to the next is not computed in the same way at every step{where}"
    loose = Counter(call.func for call in calls if call.steps is None and isinstance(call.func, NeuronStep))
    for step, count in loose.items():
        if count > 1 + skipped:
            line = next(call.place.line for call in calls if call.func is step)
            return f"a neuron's calls are not the steps of one sequence ({line})"
    return ""
