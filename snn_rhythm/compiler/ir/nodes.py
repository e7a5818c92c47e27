"""The kinds of node in a graph. A node in a loop stands for one at every step. Nodes are replaced, never changed."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.adapter import Adapter, Gated, State
from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.draws import Draws
from snn_rhythm.compiler.ir.ops import Kind, Op, op_of
from snn_rhythm.compiler.ir.values import Carried, Env, Operand, Value
from snn_rhythm.conventions.gated_step import gated_step
from snn_rhythm.sequence.reduction import Pooling, over_time

Lookup = Callable[[Any], Any]


class Place(NamedTuple):
    """Where a node comes from: the name and the class of the innermost module, and the user's file and line."""

    name: str = ""
    kind: str = ""
    line: str = ""

    @property
    def suffix(self) -> str:
        """The line in brackets, to end a message with."""
        return f" ({self.line})" if self.line else ""


@dataclass(eq=False)
class Node:
    """Computes its `results` from its operands, with no side effect."""

    OPERAND_FIELDS: ClassVar[tuple[str, ...]]
    """The fields that may hold operands, which can be nested in lists, tuples and dicts."""

    results: tuple[Value, ...]
    steps: int | Value | None = field(default=None, kw_only=True)
    """The length of its loop, if it is in one. It then sees one step of each sequence at a time."""
    records_gradient: bool = field(default=True, kw_only=True)
    """False under the model's own `no_grad`."""
    draws: Draws | None = field(default=None, kw_only=True)
    """None unless it draws random numbers."""
    place: Place = field(default=Place(), kw_only=True)

    operands: list[Operand] = field(init=False)
    inputs: list[Value] = field(init=False)
    """Every value that it reads."""

    def __post_init__(self) -> None:
        self.operands = operands = _operands([getattr(self, name) for name in self.OPERAND_FIELDS], [])
        self.inputs = operands  # type: ignore[assignment]
        if self.steps is not None:
            parts = [(each.sequence, each.initial) if type(each) is Carried else (each,) for each in operands]
            self.inputs = [value for part in (*parts, (self.steps,)) for value in part if type(value) is Value]

    @property
    def name(self) -> str:
        """What people call it."""
        return type(self).__name__.lower()

    @property
    def is_random(self) -> bool:
        return self.draws is not None

    def replaced(self, **changes: Any) -> Self:
        """Return a copy with other values in some fields."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **changes)
        node.__post_init__()
        return node

    def mapped(self, change: Lookup, **changes: Any) -> Self:
        """Return a copy with `change` applied to each operand, in their order."""
        return self.replaced(
            **{name: substitute(getattr(self, name), change) for name in self.OPERAND_FIELDS} | changes
        )

    def apply(self, lookup: Lookup) -> Sequence[Any]:
        """Return the results, with each operand as `lookup` gives it."""
        if self.records_gradient and self.draws is None:
            return self._compute(lookup)
        with self._modes():
            return self._compute(lookup)

    def _modes(self) -> ExitStack:
        modes = ExitStack()
        if not self.records_gradient:
            modes.enter_context(torch.no_grad())
        if self.draws:
            modes.enter_context(draws.next_of(self.draws))
        return modes

    def run(self, env: Env) -> None:
        """Add the results of a node outside any loop to `env`."""
        env.update(zip(self.results, self.apply(env.__getitem__), strict=False))

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        raise TypeError(f"{type(self).__name__} is no known kind of node")


@dataclass(eq=False)
class Call(Node):
    """`func(*args, **kwargs)`, which returns a tensor or several."""

    OPERAND_FIELDS = ("args", "kwargs")

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def op(self) -> Op:
        return op_of(self.func)

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments by the names that the table of operations gives them, with their defaults."""
        named = {"dim" if key == "axis" else key: value for key, value in self.kwargs.items()}
        return {**self.op.parameters, **dict(zip(self.op.parameters, self.args, strict=False)), **named}

    def _call(self, lookup: Lookup) -> Any:
        return self.func(*substitute(self.args, lookup), **(self.kwargs and substitute(self.kwargs, lookup)))

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        if self.draws is not None and self.op.kind is Kind.DROPOUT and draws.is_dropout_off():
            return (lookup(self.arguments["input"]),)
        returned = self._call(lookup)
        return returned if isinstance(returned, tuple | list) else (returned,)


@dataclass(eq=False)
class Edit(Call):
    """A call that works in place, made on copies. Its results are the operands that it `edits`, and then its own."""

    edits: tuple[int, ...] = field(kw_only=True)
    """Their positions among the operands."""

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        tensors = [lookup(each).clone() if at in self.edits else lookup(each) for at, each in enumerate(self.operands)]
        queue, edited = iter(tensors), [tensors[at] for at in self.edits]
        returned = self._call(lambda _: next(queue))
        return *edited, *(part for part in parts_of(returned) if not any(part is each for each in edited))


class CheckFailed(Exception):
    """Python would have read another value than it did in the recorded call, so the plan does not hold."""


@dataclass(eq=False)
class Check(Call):
    """A call by which Python read a tensor's value. It has no results, and raises unless it reads the same again."""

    expected: Any = field(kw_only=True)

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        if self._call(lookup) != self.expected:
            raise CheckFailed(f"Python reads the value of a tensor, and it changes{self.place.suffix}")
        return ()


@dataclass(frozen=True)
class Dynamics:
    """One neuron layer, as a pure function of its input and its state."""

    neuron: Any
    adapter: Adapter
    variables: tuple[str, ...]
    output_variable: str | None
    """The variable that is also the output. If there is none, the output comes first among a step's results."""

    @property
    def results(self) -> tuple[str | None, ...]:
        """The name of each result of a step. None is the output."""
        return self.variables if self.output_variable else (None, *self.variables)

    @property
    def is_gated(self) -> bool:
        return isinstance(self.neuron, Gated)


def advance(neuron: Any, adapter: Adapter, x: Tensor, old: State, t: int | Tensor) -> tuple[Tensor, State]:
    """Make step `t` of a gated or bare neuron, and return its output and its new state."""
    if not isinstance(neuron, Gated):
        return adapter.step(neuron, x, old, None)
    phase = neuron.phase_at(t, old)
    return gated_step(neuron, x, old, t, phase, *adapter.step(neuron, x, old, phase))


@dataclass(eq=False)
class NeuronStep(Node):
    """A neuron layer's step number `start + offset`. In a loop, that is the number of its first step."""

    OPERAND_FIELDS = ("x", "start", "state")

    dynamics: Dynamics
    x: Operand
    state: tuple[Operand, ...]
    start: Value | int = 0
    offset: int = 0

    @property
    def name(self) -> str:
        return "neuron"

    @property
    def new_state(self) -> tuple[Value, ...]:
        return self.results[-len(self.state) :]

    @property
    def carries_own_state(self) -> bool:
        """Whether each step is given the state that the step before returned, untouched."""
        pairs = zip(self.state, self.new_state, strict=True)
        return all(isinstance(old, Carried) and old.sequence is new for old, new in pairs)

    def first_step(self, lookup: Lookup) -> Any:
        """Return the number of its step or, in a loop, of the first."""
        return (lookup(self.start) if isinstance(self.start, Value) else self.start) + self.offset

    def apply(self, lookup: Lookup) -> Sequence[Any]:
        return self.at(self.first_step(lookup), lookup)

    def at(self, t: int | Tensor, lookup: Lookup) -> Sequence[Any]:
        """Return the results of step `t`."""
        layer = self.dynamics
        old = dict(zip(layer.variables, map(lookup, self.state), strict=True))
        with self._modes():
            output, new = advance(layer.neuron, layer.adapter, lookup(self.x), old, t)
        return [output if name is None else new[name] for name in layer.results]


@dataclass(eq=False)
class Reduce(Node):
    """The sum, the maximum or the last step of a sequence, as `over_time` defines them."""

    OPERAND_FIELDS = ("sequence", "weights")

    sequence: Value
    kind: Pooling
    weights: Value | None = None

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        return (over_time(lookup(self.sequence), self.kind, substitute(self.weights, lookup)),)


@dataclass(eq=False)
class Slice(Node):
    """A sequence of `length` steps, cut from a tensor along `axis`. `index` is applied to each step."""

    OPERAND_FIELDS = ("source", "length")

    source: Value
    axis: int
    start: int
    length: int | Value
    index: tuple[Any, ...] = ()

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        steps = lookup(self.source).narrow(self.axis, self.start, substitute(self.length, lookup))
        return (steps.movedim(self.axis, 0)[(slice(None), *self.index)],)


@dataclass(eq=False)
class Stack(Node):
    """A sequence as one ordinary tensor, with time on `axis`."""

    OPERAND_FIELDS = ("sequence",)

    sequence: Value
    axis: int

    def _compute(self, lookup: Lookup) -> Sequence[Any]:
        sequence = lookup(self.sequence)
        return ((sequence.movedim(0, self.axis) if self.axis else sequence).contiguous(),)


def is_call(node: Node | None, *kinds_or_ops: Kind | Op) -> bool:
    """Return whether `node` is a plain `Call` of one of these operations, or kinds of operation."""
    return type(node) is Call and any(each is node.op or each is node.op.kind for each in kinds_or_ops)


def signature_of(node: Node) -> Any:
    """Return something that is equal for recorded nodes that do the same to operands of the same shapes."""
    if isinstance(node, NeuronStep):
        return node.dynamics, _frozen((node.x, node.state)), node.records_gradient
    assert isinstance(node, Call)
    return (
        type(node),
        node.func,
        _frozen(node.args),
        (node.kwargs and _frozen(node.kwargs)) or (),
        node.records_gradient,
    )


def _frozen(item: Any) -> Any:
    kind = type(item)
    if kind is Value:
        return item.shape, item.dtype is torch.bool
    if kind is tuple or kind is list:
        return kind, *map(_frozen, item)
    if kind is dict:
        return *item, *map(_frozen, item.values())
    if kind is slice:
        return kind, item.start, item.stop, item.step
    if kind is np.ndarray:
        return item.dtype, item.shape, item.tobytes()
    return kind, id(item) if kind.__hash__ is None else item


def parts_of(returned: Any) -> list[Any]:
    """Return what a function returned as a list of its results."""
    return list(returned) if isinstance(returned, tuple | list) else [] if returned is None else [returned]


_NESTED = frozenset([Carried, tuple, list, dict])


def substitute(template: Any, lookup: Lookup) -> Any:
    """Return `template` with each operand replaced by what `lookup` gives for it."""
    kind = type(template)
    if kind is Value or kind is Carried:
        return lookup(template)
    if kind is tuple or kind is list:
        items = zip(template, map(type, template))  # noqa: B905
        return kind([lookup(x) if own is Value else substitute(x, lookup) if own in _NESTED else x for x, own in items])
    if kind is dict:
        return {key: substitute(item, lookup) for key, item in template.items()}
    return template


def _operands(items: Iterable[Any], found: list[Operand]) -> list[Operand]:
    for item in items:
        kind = type(item)
        if kind is Value or kind is Carried:
            found.append(item)
        elif kind is tuple or kind is list or kind is dict:
            _operands(item.values() if kind is dict else item, found)
    return found
