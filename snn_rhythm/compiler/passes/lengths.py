"""Makes one graph for many lengths out of the recordings of two.

Python may depend on the length in any way, so two equal graphs prove nothing by themselves. It takes more:

- No line that branches, or that does more than add, multiply and divide, may have seen the length.
- Every number in which the graphs differ must follow from the length in one of a few simple ways.
- A slice may begin to cut at any length, so code that has one gets a graph only for the lengths between the two.
- The shapes that PyTorch works out from the length are checked in every run.
"""

import math
import operator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from snn_rhythm.compiler.capture.ending import Ending
from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.nodes import Call, Check, Node, is_call
from snn_rhythm.compiler.ir.ops import GET_ITEM, Kind
from snn_rhythm.compiler.ir.values import Carried, Value

FEWEST_STEPS = 4
"""With fewer, code may work in other ways, as when `squeeze` drops an axis of one."""
_SKIPPED_FIELDS = ("results", "operands", "inputs", "place", "draws")


@dataclass(frozen=True)
class Outline:
    """What is kept of a recording, to be compared with one of another length."""

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the call's arguments."""
    graph: Graph
    ending: Ending
    decisions: set[Any]
    """The numbers that each deciding line of Python has seen."""
    has_cuts: bool

    def distance_to(self, other: "Outline") -> int:
        """Return by how much the sizes of their arguments differ."""
        return abs(sum(map(sum, self.shapes)) - sum(map(sum, other.shapes)))


@dataclass(frozen=True)
class Lengths:
    """The arguments that a graph for many lengths takes."""

    value: Value
    shapes: tuple[tuple[int | None, ...], ...]
    """None stands for the length."""
    recorded: int
    fewest: int
    most: float

    def of(self, shapes: tuple[tuple[int, ...], ...]) -> int | None:
        """Return the length of arguments with these shapes, or None if the graph is not for them."""
        if [*map(len, shapes)] != [*map(len, self.shapes)]:
            return None
        pairs = [pair for both in zip(shapes, self.shapes, strict=True) for pair in zip(*both, strict=True)]
        length, *others = {size for size, expected in pairs if expected is None}
        fits = not others and all(expected in (None, size) for size, expected in pairs)
        return length if fits and self.fewest <= length <= self.most else None


class _Unlike(Exception):
    """The two recordings differ in more than their length."""


def for_any_length(new: Outline, old: Outline) -> tuple[Graph, Ending, Lengths] | None:
    """Return the `new` graph and ending with the length as a value, if the `old` ones show how they depend on it."""
    if [*map(len, new.shapes)] != [*map(len, old.shapes)]:
        return None
    axes = [[*zip(*both, strict=True)] for both in zip(new.shapes, old.shapes, strict=True)]
    differing = {pair for shape in axes for pair in shape if pair[0] != pair[1]}
    if len(differing) != 1 or min(sizes := differing.pop()) < FEWEST_STEPS:
        return None
    # A line that sees the number of a step has been tried with each of them, up to the longer recording's.
    shorter, longer = (new, old) if sizes[0] < sizes[1] else (old, new)
    lines = [{line for line, _ in each.decisions} for each in (shorter, longer)]
    if not shorter.decisions <= longer.decisions or lines[0] != lines[1]:
        return None
    merger = _Merger(*sizes)
    try:
        nodes = merger.checked(merger.merged(new.graph.nodes, old.graph.nodes))
        merger.merged(new.graph.outputs, old.graph.outputs)
        calls = merger.merged(new.ending.calls, old.ending.calls)
    except _Unlike:
        return None
    if not merger.has_loop:
        return None
    shapes = tuple(tuple(None if a != b else a for a, b in shape) for shape in axes)
    is_bounded = new.has_cuts or shorter.decisions != longer.decisions
    limits = min(sizes) if new.has_cuts else FEWEST_STEPS, max(sizes) if is_bounded else math.inf
    lengths = Lengths(merger.length, shapes, sizes[0], *limits)
    numbers = [*merger.numbers.values()]
    return Graph([*numbers, *nodes], new.graph.outputs), replace(new.ending, calls=[*numbers, *calls]), lengths


class _Merger:
    def __init__(self, new: int, old: int) -> None:
        self.length, self._sizes = Value(), (new, old)
        self.numbers: dict[Any, Call] = {}
        """The calls that compute numbers from the length."""
        self.has_loop = False
        self._counterparts: dict[Value, Value] = {}

    def merged(self, new: Any, old: Any) -> Any:
        """Return `new`, with a value in place of each number that follows from the length."""
        kind = type(new)
        if kind is not type(old):
            raise _Unlike
        if kind is Value:
            if self._counterparts.setdefault(new, old) is not old or (new.is_sequence and new.form != old.form):
                raise _Unlike
        elif kind is Carried:
            self.merged((new.sequence, new.initial), (old.sequence, old.initial))
        elif isinstance(new, Node):
            return self._node(new, old)
        elif kind in (tuple, list, torch.Size) and len(new) == len(old):
            return (list if kind is list else tuple)(map(self.merged, new, old))
        elif kind is dict and [*new] == [*old]:
            return dict(zip(new, map(self.merged, new.values(), old.values()), strict=True))
        elif kind in (int, float) and new != old:
            return self._number(new, old)
        elif new is not old and (new == old) is not True:
            raise _Unlike
        return new

    def _node(self, new: Node, old: Node) -> Node:
        self.merged(new.results, old.results)
        names = [each.name for each in fields(new) if each.name not in _SKIPPED_FIELDS]
        merged = {name: self.merged(getattr(new, name), getattr(old, name)) for name in names}
        if any(
            isinstance(value, Value) and name not in (*new.OPERAND_FIELDS, "steps") for name, value in merged.items()
        ):
            raise _Unlike
        self.has_loop |= isinstance(merged["steps"], Value)
        if is_call(new, Kind.SELECT) and not is_call(new, GET_ITEM) and any(map(self._is_timed, new.inputs)):
            raise _Unlike  # It may give as many tensors as it has room for.
        return new.replaced(**merged)

    def checked(self, nodes: list[Node]) -> list[Node]:
        """Return the merged nodes, and a check of each shape that a call outside the loops derives from the length."""
        lengths, checks = {self.length, *(call.results[0] for call in self.numbers.values())}, []
        for node in nodes:
            is_outside = isinstance(node, Call) and node.steps is None
            if is_outside and any(value in lengths or self._is_timed(value) for value in node.inputs):
                for value in (value for value in node.results if value.dtype is not None):
                    shape = self.merged(value.shape, self._counterparts[value].shape)
                    checks.append(Check((), _has_shape, (value, shape), place=node.place, expected=True))
        return [*nodes, *checks]

    def _is_timed(self, value: Value) -> bool:
        return value.shape != self._counterparts.get(value, value).shape

    def _number(self, new: float, old: float) -> Value:
        length, other = self._sizes
        rule: tuple[Any, Any, Any]
        if type(new) is int and new - length == old - other:
            rule = operator.add, self.length, new - length
        elif type(new) is int and new % length == 0 and new * other == old * length:
            rule = operator.mul, self.length, new // length
        elif type(new) is float and math.isclose(new * other, old * length, rel_tol=1e-12):
            rule = operator.mul, self.length, new / length
        elif type(new) is float and math.isclose(new * length, old * other, rel_tol=1e-12):
            rule = operator.truediv, new * length, self.length
        else:
            raise _Unlike
        return self.numbers.setdefault(rule, Call((Value(),), rule[0], rule[1:])).results[0]


def _has_shape(tensor: torch.Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.shape == shape
