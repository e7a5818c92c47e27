"""What a call of a model does, as PyTorch calls on values. A call in a loop stands for one at every step."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm import clock

Env = dict["Value", Any]
"""What each value is in one run. A sequence is a tensor with time first."""

RESHAPES = frozenset(["reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"])
"""The calls that keep the entries of a tensor, in their order."""

_CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor or, with no `dtype`, any other object. The `shape` of a sequence is that of one step."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device = _CPU
    requires_grad: bool = False
    is_sequence: bool = False

    @classmethod
    def like(cls, model: "Tensor | Value", **changes: Any) -> "Value":
        value = cls(tuple(model.shape), model.dtype, model.device, model.requires_grad)
        value.is_sequence = isinstance(model, Value) and model.is_sequence
        return dataclasses.replace(value, **changes) if changes else value

    @property
    def form(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.device


@dataclass(frozen=True)
class Before:
    """The step before in `sequence`; at the first step, `initial`."""

    sequence: Value
    initial: Value


class Place(NamedTuple):
    """Where a call comes from, for `explain`."""

    name: str = ""
    kind: str = ""
    line: str = ""


@dataclass(eq=False)
class Call:
    """`results = func(*args, **kwargs)`. Values may be nested in lists and tuples."""

    func: Any
    args: tuple[Any, ...]
    results: tuple[Value, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    steps: int | Value | None = None
    """The length of its loop, if it is in one. It then sees one step of each sequence at a time."""
    records_gradient: bool = True
    """False under the model's own `no_grad`."""
    is_random: bool = False
    place: Place = field(default_factory=Place)

    @property
    def name(self) -> str:
        return clock.name_of(self.func)

    @property
    def operands(self) -> list[Value | Before]:
        return list(_operands((*self.args, *self.kwargs.values())))

    @property
    def inputs(self) -> list[Value]:
        """Every value that it reads."""
        parts = [(each.sequence, each.initial) if isinstance(each, Before) else (each,) for each in self.operands]
        return [value for part in (*parts, (self.steps,)) for value in part if isinstance(value, Value)]

    def mapped(self, change: Callable[[Any], Any], **changes: Any) -> "Call":
        """With `change` applied to each operand, in their order."""
        args = substitute(self.args, change)
        kwargs = {key: substitute(value, change) for key, value in self.kwargs.items()}
        return dataclasses.replace(self, args=args, kwargs=kwargs, **changes)

    def apply(self, lookup: Callable[[Any], Any]) -> Any:
        """The results, in a tuple or list, with each operand as `lookup` gives it."""
        args = substitute(self.args, lookup)
        kwargs = self.kwargs and {key: substitute(value, lookup) for key, value in self.kwargs.items()}
        if self.records_gradient:
            returned = self.func(*args, **kwargs)
        else:
            with torch.no_grad():
                returned = self.func(*args, **kwargs)
        return (returned,) if isinstance(returned, Tensor) or not isinstance(returned, tuple | list) else returned

    def run(self, env: Env) -> None:
        """For a call outside any loop."""
        env.update(zip(self.results, self.apply(env.__getitem__), strict=False))


class Graph(NamedTuple):
    first: list[Call]
    """Edits of the model's own tensors that come before any use of them, in order."""
    calls: list[Call]
    """Free of side effects, so they may run in any order that their values allow."""
    last: list[Call]
    """They build the result and leave the call's side effects, in order."""
    result: Value


def substitute(template: Any, lookup: Callable[[Any], Any]) -> Any:
    """`template` with each operand replaced."""
    kind = type(template)
    if kind is Value or kind is Before:
        return lookup(template)
    if kind is tuple or kind is list:
        return kind([lookup(item) if type(item) is Value else substitute(item, lookup) for item in template])
    return template


def _operands(items: Iterable[Any]) -> Iterator[Value | Before]:
    for item in items:
        if type(item) in (Value, Before):
            yield item
        elif type(item) in (tuple, list):
            yield from _operands(item)


def producers_of(calls: Iterable[Call]) -> dict[Value, Call]:
    return {value: call for call in calls for value in call.results}


def needed_for(values: Iterable[Value], calls: list[Call]) -> list[Call]:
    """Those of `calls` on which `values` depend, in their order."""
    producers, needed, pending = producers_of(calls), set(), list(values)
    while pending:
        call = producers.get(pending.pop())
        if call is not None and call not in needed:
            needed.add(call)
            pending += call.inputs
    return [call for call in calls if call in needed]


def inputs_of(calls: Iterable[Call]) -> list[Value]:
    return [value for call in calls for value in call.inputs]


def ordered_groups(calls: list[Call]) -> list[list[Call]]:
    """`calls` in an order in which they can run. Those that feed back to each other form one group."""
    import networkx

    producers, index = producers_of(calls), {call: place for place, call in enumerate(calls)}
    within_step, overall = networkx.DiGraph(), networkx.DiGraph()
    overall.add_nodes_from(calls)
    for call in calls:
        overall.add_edges_from((producers[value], call) for value in call.inputs if value in producers)
        within_step.add_node(call)
        within_step.add_edges_from((producers[each], call) for each in call.operands if each in producers)  # type: ignore[index]
    condensed = networkx.condensation(overall)
    members = networkx.get_node_attributes(condensed, "members")
    groups = networkx.lexicographical_topological_sort(condensed, lambda at: min(index[c] for c in members[at]))

    def in_order(group: set[Call]) -> list[Call]:
        if len(group) == 1 or len({call.steps for call in group}) > 1:
            return sorted(group, key=index.__getitem__)
        return list(networkx.lexicographical_topological_sort(within_step.subgraph(group), index.get))

    return [in_order(members[group]) for group in groups]


def feeds_back(group: list[Call]) -> bool:
    return len(group) > 1 or not set(group[0].results).isdisjoint(group[0].inputs)
