"""Rolls a recorded loop up again: the calls that one line made at every step become one call on sequences.

Any grouping is right, because each operand is classed by the values that really flowed. Calls that fit no group, such
as those that depend on the step's number, stay as they are and take single steps from the sequences.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.loop import CallTrace
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir.graph import Graph, feeds_back, ordered_groups, producers_of
from snn_rhythm.compiler.ir.nodes import Call, Check, NeuronStep, Node, Reduce, Slice, Stack, is_call, signature_of
from snn_rhythm.compiler.ir.ops import GET_ITEM, STACK, UNBIND, Kind
from snn_rhythm.compiler.ir.values import Carried, Operand, Value, blank
from snn_rhythm.compiler.passes.gathering import moving_axis, with_stacks

Family = list[Node]
"""The nodes that one place in the code made, one for each step."""


class NoLoop(Refusal):
    """The call makes a single step, or none."""

    def __init__(self) -> None:
        super().__init__("it holds no loop over time", "Compile the function that holds the loop.", "")


def rolled(trace: CallTrace) -> Graph:
    """Return the trace's graph with its loops rolled, or raise `Refusal` if the steps are too unlike each other."""
    groups = _groups(trace, trace.graph.nodes)
    lengths = _lengths(groups)
    nodes = with_stacks(trace, lengths | {length + 1 for length in lengths})
    is_invariant = {node for node, count in trace.repeats.items() if count and count + 2 >= min(lengths)}
    present = set(nodes) - is_invariant
    groups = [kept for group in groups if (kept := [node for node in group if node in present])]
    problems = []
    # The first step often differs, as in `if t == 0`. A line that several layers share serves them in turn at each
    # step, unless each layer has a loop of its own.
    for by_layer, skipped in itertools.product((False, True), (0, 1)):
        families = [family for group in groups for family in _families(group, lengths, skipped, by_layer)]
        graph = _Roller(nodes, [*filter(_is_uniform, families)]).graph(trace.graph.outputs)
        problems.append(_irregularity(graph.nodes, skipped))
        if problems[-1] is None:
            return graph
    # What feeds back irregularly, but not through a neuron, can stay as it was recorded.
    families = [*filter(_is_uniform, (family for group in groups for family in _families(group, lengths, 0, False)))]
    roller = _Roller(nodes, families)
    cycles = _irregular_cycles(roller.graph(trace.graph.outputs).nodes)
    unrolled = {roller.firsts.get(node) for cycle in cycles for node in cycle}
    if not any(isinstance(node, NeuronStep) for node in unrolled):
        graph = _Roller(nodes, [family for family in families if family[0] not in unrolled]).graph(trace.graph.outputs)
        if _irregularity(graph.nodes, 0) is None and any(isinstance(node, NeuronStep) for node in graph.nodes):
            return graph
    raise problems[0] or NoLoop()


def _groups(trace: CallTrace, nodes: list[Node]) -> list[list[Node]]:
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in nodes:
        what = node.dynamics if isinstance(node, NeuronStep) else node.func if isinstance(node, Call) else None
        weights = [value for value in node.inputs if value in trace.parameters]
        groups[trace.sites[node], what, *weights, *(value.shape for value in node.results)].append(node)
    return [*groups.values()]


def _lengths(groups: list[list[Node]]) -> set[int]:
    """Return the lengths of the loops: those of the neurons or, with none, the one that explains the most lines."""
    if checks := next((group for group in groups if isinstance(group[0], Check) and len(group) > 2), None):
        reason = "Python reads the value of a tensor at every step"
        raise Refusal(reason, "Use torch.where, or check after the loop.", checks[0].place.line)
    if steps := [len(group) for group in groups if isinstance(group[0], NeuronStep)]:
        lengths = set(steps) - {1}
    else:
        counts = [len(group) for group in groups if len(group) > 2]
        lengths = {max(counts, key=lambda n: (sum(count % n == 0 for count in counts), n))} if counts else set()
    if not lengths:
        raise NoLoop
    return lengths


def _families(group: list[Node], lengths: set[int], skipped: int, by_layer: bool) -> list[Family]:
    if by_layer and skipped and all(len(group) % n and len(group) % (n - 1) for n in lengths):
        group = group[1:]  # Loops that start from the same zeros share their first step.
    fits = [(turns, n - skipped) for n in sorted(lengths, reverse=True) for turns in (n, n - skipped) if turns]
    turns, steps = next(((turns, steps) for turns, steps in fits if len(group) % turns == 0), (0, 0))
    if len(group) in lengths:
        turns, steps = len(group), len(group) - skipped
    layers = len(group) // turns if steps > 1 else 0
    return [(group[at * turns : (at + 1) * turns] if by_layer else group[at::layers])[-steps:] for at in range(layers)]


def _is_uniform(family: Family) -> bool:
    first = family[0]
    if isinstance(first, NeuronStep) and first.dynamics.is_gated:
        clocks = {(node.start, node.offset - step) for step, node in enumerate(family) if isinstance(node, NeuronStep)}
        if len(clocks) > 1:
            return False
    signature = signature_of(first)
    return bool(first.results) and all(
        signature_of(node) == signature and node.is_random == first.is_random for node in family
    )


class _Member(NamedTuple):
    """A value's place in a sequence."""

    sequence: Value
    step: int
    steps: int


class _Roller:
    def __init__(self, nodes: list[Node], families: list[Family]) -> None:
        self._recorded, self._producers = nodes, producers_of(nodes)
        self._families = {family[0]: family for family in families}
        self._in_family = {node for family in families for node in family}
        self._members: dict[Value, _Member] = {}
        for family in families:
            for values in zip(*(node.results for node in family), strict=True):
                sequence = Value.like(values[-1], is_sequence=True)
                self._members |= {value: _Member(sequence, step, len(values)) for step, value in enumerate(values)}
        self._nodes: list[Node] = []
        self._made: dict[Any, tuple[Value, ...]] = {}
        self.firsts: dict[Node, Node] = {}
        """For each rolled node, the first of its family."""

    def graph(self, outputs: list[Value]) -> Graph:
        for node in self._recorded:
            if node in self._families:
                self._nodes.append(self._rolled(self._families[node]))
                self.firsts[self._nodes[-1]] = node
            elif node not in self._in_family:
                self._nodes.append(self._loose(node))
        return Graph([], [*map(self._single, outputs)]).with_nodes(self._nodes)

    def _rolled(self, family: Family) -> Node:
        first, columns = family[0], iter(zip(*(node.inputs for node in family), strict=True))
        results = tuple(self._members[value].sequence for value in first.results)
        # Dropout draws its own numbers, for all steps at once.
        is_repeatable = first.is_random and not is_call(first, Kind.DROPOUT)
        draws = [each for node in family for each in node.draws or ()] if is_repeatable else first.draws and []
        return first.mapped(lambda _: self._operand(next(columns)), results=results, steps=len(family), draws=draws)

    def _operand(self, values: tuple[Value, ...]) -> Operand:
        if len(set(values)) == 1:
            return self._single(values[0])
        if (sequence := self._whole(values[1:], len(values))) is not None:
            return Carried(sequence, self._single(values[0]))
        return self._switched(values) or self._sequence(values)

    def _whole(self, values: tuple[Value, ...], steps: int) -> Value | None:
        """Return the sequence of that many `steps` which starts with `values`."""
        first = self._members.get(values[0]) if values else None
        if first and all(self._members.get(value) == (first.sequence, at, steps) for at, value in enumerate(values)):
            return first.sequence
        return None

    def _switched(self, values: tuple[Value, ...]) -> Value | None:
        """Roll an operand that is a result of the step before at some steps, as in a forecast, and given at others."""
        members, steps = [self._members.get(value) for value in values], len(values)
        sequence = next(
            (each.sequence for at, each in enumerate(members) if each and each[1:] == (at - 1, steps)), None
        )
        if sequence is None or any(value.form != sequence.form for value in values) or not sequence.shape:
            return None
        times = [at for at, member in enumerate(members) if member != (sequence, at - 1, steps)]
        given, spread = self._sequence(tuple(values[at] for at in times)), Value.like(sequence)
        is_given = Value(
            (sequence.shape[0], *[1] * (len(sequence.shape) - 1)), torch.bool, sequence.device, False, True
        )
        zeros, result = Value(*sequence.form), Value.like(sequence)
        self._nodes += [
            Call((spread, is_given), _spread, (given, times, steps)),
            Call((zeros,), blank, sequence.form),
            Call((result,), torch.where, (is_given, spread, Carried(sequence, zeros)), steps=steps),
        ]
        return result

    def _loose(self, node: Node) -> Node:
        if is_call(node, STACK) and node.records_gradient and isinstance(node, Call):
            rows, axis, result = node.arguments["tensors"], node.arguments["dim"], node.results[0]
            if any(row in self._members for row in rows) and all(row.dtype == result.dtype for row in rows):
                return Stack(node.results, self._sequence(tuple(rows)), axis % len(result.shape), place=node.place)
        return node.mapped(self._single) if any(value in self._members for value in node.inputs) else node

    def _single(self, value: Value) -> Value:
        """Return one step, for use outside the loop."""
        if value not in self._members:
            return value
        sequence, step, steps = self._members[value]
        if step == steps - 1:
            return self._once(value, lambda: Reduce((Value.like(value),), sequence, "last"))[0]
        rows = (Value.like(sequence, is_sequence=False) for _ in range(steps))
        return self._once(sequence, lambda: Call(tuple(rows), torch.unbind, (sequence,)))[step]

    def _sequence(self, values: tuple[Value, ...]) -> Value:
        return self._whole(values, len(values)) or self._once(values, lambda: self._gathered(values))[0]

    def _gathered(self, values: tuple[Value, ...]) -> Node:
        results = (Value.like(values[-1], is_sequence=True),)
        if (rest := self._whole(values[1:], len(values) - 1)) is not None:
            return Call(results, _prepended, (self._single(values[0]), rest))
        return self._sliced(results, values) or Call(results, torch.stack, (tuple(map(self._single, values)),))

    def _sliced(self, results: tuple[Value], values: tuple[Value, ...]) -> Slice | None:
        """Return a slice, if `values` were taken in turn from one tensor."""
        calls: list[Any] = [self._producers.get(value) for value in values]
        if not all(is_call(call, UNBIND, GET_ITEM) and call.inputs == calls[0].inputs[:1] for call in calls):
            return None
        first, source = calls[0], calls[0].inputs[0]
        if not all(call.op is first.op and call.records_gradient for call in calls):
            return None
        if first.op is UNBIND:
            start, axis = first.results.index(values[0]), first.arguments["dim"] % len(source.shape)
            is_run = first not in self._in_family and first.results[start : start + len(values)] == values
            return Slice(results, self._single(source), axis, start, len(values)) if is_run else None
        found = moving_axis([call.arguments["index"] for call in calls], len(source.shape))
        return found and Slice(results, self._single(source), found[0], found[1], len(values), found[2])

    def _once(self, key: Any, make: Callable[[], Node]) -> tuple[Value, ...]:
        if key not in self._made:
            self._nodes.append(node := make())
            self._made[key] = node.results
        return self._made[key]


def _prepended(first: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([first[None], rest])


def _spread(given: Tensor, times: list[int], steps: int) -> tuple[Tensor, Tensor]:
    """Return [T, B, ...] with the `given` steps at `times` and zeros elsewhere, and [T, B, 1...] that marks them."""
    rows = torch.tensor(times).to(given.device, non_blocking=True)
    is_given = given.new_zeros(steps, dtype=torch.bool).index_fill(0, rows, True).view(-1, *[1] * (given.ndim - 1))
    spread = given.new_zeros(steps, *given.shape[1:]).index_copy(0, rows, given)
    return spread, is_given.expand(-1, given.shape[1], *[-1] * (given.ndim - 2))


def _irregular_cycles(nodes: list[Node]) -> list[list[Node]]:
    cycles = filter(feeds_back, ordered_groups(nodes))
    return [cycle for cycle in cycles if cycle[0].steps is None or len({node.steps for node in cycle}) > 1]


def _irregularity(nodes: list[Node], skipped: int) -> Refusal | None:
    remedy = "Let only the first step differ from the others."
    if cycles := _irregular_cycles(nodes):
        line = next((node.place.line for node in cycles[0] if node.steps is None and node.place.line), "")
        return Refusal("what feeds back to the next step is not computed in the same way at every step", remedy, line)
    loose = [node for node in nodes if node.steps is None and isinstance(node, NeuronStep)]
    counts = Counter(node.dynamics for node in loose)
    lines = [node.place.line for node in loose if counts[node.dynamics] > 1 + skipped]
    return Refusal("a neuron's calls are not the steps of one sequence", remedy, lines[0]) if lines else None
