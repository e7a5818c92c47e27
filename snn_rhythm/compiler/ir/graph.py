"""A graph says how one call of a model computes its tensors. It can be printed, and `check` tells if it is sound."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from snn_rhythm.compiler.ir.nodes import Call, Check, Dynamics, Edit, NeuronStep, Node, Reduce, Slice, Stack, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Carried, Value

_KINDS = (Call, Edit, Check, NeuronStep, Reduce, Slice, Stack)
_COMMON_FIELDS = {field.name for field in fields(Node)} | {"func"}


class BrokenGraphError(RuntimeError):
    """A pass has made a graph that breaks the rules, which is a fault of the compiler's."""


@dataclass(frozen=True)
class Graph:
    """Nodes that may run in any order that their values allow, and the values that leave the call."""

    nodes: list[Node]
    outputs: list[Value]

    def uses(self) -> Counter[Value]:
        """Return how often each value is read, counting an output as one use."""
        return Counter([*inputs_of(self.nodes), *self.outputs])

    def with_nodes(self, nodes: list[Node]) -> "Graph":
        """Return the graph with these nodes, less those that neither an output, a check nor a random draw needs."""
        checks = [node for node in nodes if type(node) is Check or (node.is_random and not is_call(node, Kind.DROPOUT))]
        needed = {*needed_for([*self.outputs, *inputs_of(checks)], nodes), *checks}
        return replace(self, nodes=[node for node in nodes if node in needed])

    def check(self, given: Collection[Value]) -> "Graph":
        """Return the graph, or raise `BrokenGraphError`. `given` are the values that a run supplies."""
        producers = producers_of(self.nodes)
        if len(producers) != sum(len(node.results) for node in self.nodes):
            raise BrokenGraphError("a value has two producers")
        if not all(value in producers or value in given for value in self.outputs):
            raise BrokenGraphError("an output has no producer")
        for node in self.nodes:
            if problem := _problem(node, producers, given):
                raise BrokenGraphError(f"{_line(node, {})} {problem}")
        return self

    def __str__(self) -> str:
        names: dict[Value, str] = {}
        return "\n".join([*(_line(node, names) for node in self.nodes), f"return {_text(self.outputs, names)}"])


def _problem(node: Node, producers: dict[Value, Node], given: Collection[Value]) -> str:
    if type(node) not in _KINDS:
        return "is of an unknown kind"
    if node.steps is None and any(isinstance(each, Carried) for each in node.operands):
        return "reads the step before, outside a loop"
    if not all(value in producers or value in given for value in node.inputs):
        return "reads a value that has no producer"
    if node.steps is None:
        return "reads no sequence" if isinstance(node, Reduce | Stack) and not node.sequence.is_sequence else ""
    if isinstance(node, Reduce | Slice | Stack):
        return "is in a loop"
    if not all(value.is_sequence for value in node.results):
        return "is in a loop, but gives no sequence"
    for carried in (each for each in node.operands if isinstance(each, Carried)):
        if not carried.sequence.is_sequence or carried.initial.is_sequence:
            return "carries something other than a sequence from a single start"
    lengths = {producers[value].steps for value in node.inputs if value.is_sequence and value in producers}
    return "" if lengths <= {node.steps, None} else "reads a sequence of another length"


def _line(node: Node, names: dict[Value, str]) -> str:
    own = {field.name: getattr(node, field.name) for field in fields(node) if field.name not in _COMMON_FIELDS}
    named = own.pop("kwargs", {}) | own
    arguments = [_text(each, names) for each in named.pop("args", ())]
    arguments += [f"{name}={_text(each, names)}" for name, each in named.items()]
    results = ", ".join(f"{_text(value, names)}: {_type(value)}" for value in node.results)
    loop = "" if node.steps is None else f"for {_text(node.steps, names)} steps: "
    return f"{loop}{results}{' = ' * bool(results)}{node.name}({', '.join(arguments)})"


def _type(value: Value) -> str:
    shape = ", ".join(["T"] * value.is_sequence + [*map(str, value.shape)])
    return "object" if value.dtype is None else f"{str(value.dtype).removeprefix('torch.')}[{shape}]"


def _text(item: Any, names: dict[Value, str]) -> str:
    if isinstance(item, Value):
        return names.setdefault(item, f"%{len(names)}")
    if isinstance(item, Carried):
        return f"carried({_text(item.sequence, names)}, {_text(item.initial, names)})"
    if isinstance(item, tuple | list):
        return f"[{', '.join(_text(each, names) for each in item)}]"
    return type(item.neuron).__name__ if isinstance(item, Dynamics) else repr(item)


def producers_of(nodes: Iterable[Node]) -> dict[Value, Node]:
    """Return the node that gives each value."""
    return {value: node for node in nodes for value in node.results}


def inputs_of(nodes: Iterable[Node]) -> list[Value]:
    """Return every value that the nodes read, with repeats."""
    return [value for node in nodes for value in node.inputs]


def needed_for(values: Iterable[Value], nodes: list[Node]) -> list[Node]:
    """Return those of `nodes` on which `values` depend, in their order."""
    producers, needed, pending = producers_of(nodes), set(), list(values)
    while pending:
        node = producers.get(pending.pop())
        if node is not None and node not in needed:
            needed.add(node)
            pending += node.inputs
    return [node for node in nodes if node in needed]


def ordered_groups(nodes: list[Node]) -> list[list[Node]]:
    """Return `nodes` in an order in which they can run. Those that feed back to each other form one group."""
    import networkx

    producers, index = producers_of(nodes), {node: place for place, node in enumerate(nodes)}
    within_step, overall = networkx.DiGraph(), networkx.DiGraph()
    overall.add_nodes_from(nodes)
    for node in nodes:
        overall.add_edges_from((producers[value], node) for value in node.inputs if value in producers)
        within_step.add_node(node)
        within_step.add_edges_from((producers[each], node) for each in node.operands if each in producers)  # type: ignore[index]
    condensed = networkx.condensation(overall)
    members = networkx.get_node_attributes(condensed, "members")
    groups = networkx.lexicographical_topological_sort(condensed, lambda at: min(index[c] for c in members[at]))

    def in_order(group: set[Node]) -> list[Node]:
        if len(group) == 1 or len({node.steps for node in group}) > 1:
            return sorted(group, key=index.__getitem__)
        return list(networkx.lexicographical_topological_sort(within_step.subgraph(group), index.get))

    return [in_order(members[group]) for group in groups]


def feeds_back(group: list[Node]) -> bool:
    """Return whether a group's results at one step depend on its results at the step before."""
    return len(group) > 1 or not set(group[0].results).isdisjoint(group[0].inputs)
