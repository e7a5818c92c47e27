"""Elementwise float32 arithmetic as a graph. Truth values are 0.0 and 1.0, so there is only one type."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is "input" or "const", with `label` as its name or value, or an operation on `args`.

    The operations are add, sub, mul, div, neg, absolute, exp, log, sqrt, gt, ge, eq, ne and where.
    """

    graph: "Graph"
    index: int
    op: str
    args: tuple["Node", ...]
    label: Any

    @property
    def kind(self) -> str:
        """An input's name without its index; empty for other nodes."""
        return self.label.rstrip("0123456789") if self.op == "input" else ""

    def __add__(self, other: "Value") -> "Node":
        return self.graph.apply("add", self, other)

    def __sub__(self, other: "Value") -> "Node":
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: "Value") -> "Node":
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: "Value") -> "Node":
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: "Value") -> "Node":
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: "Value") -> "Node":
        return self.graph.apply("div", other, self)

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __gt__(self, other: "Value") -> "Node":
        return self.graph.apply("gt", self, other)

    def __ge__(self, other: "Value") -> "Node":
        return self.graph.apply("ge", self, other)

    def __lt__(self, other: "Value") -> "Node":
        return self.graph.apply("gt", other, self)

    def __le__(self, other: "Value") -> "Node":
        return self.graph.apply("ge", other, self)

    def call(self, op: str, *others: "Value") -> "Node":
        return self.graph.apply(op, self, *others)

    def where(self, if_true: "Value", if_false: "Value") -> "Node":
        return self.graph.apply("where", self, if_true, if_false)


Value = Node | float


class Graph:
    """Makes nodes, one per distinct expression."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def input(self, name: str) -> Node:
        return self._node("input", (), name)

    def lift(self, value: Value) -> Node:
        return value if isinstance(value, Node) else self._node("const", (), float(value))

    def apply(self, op: str, *values: Value) -> Node:
        args = tuple(map(self.lift, values))
        if op == "mul" and (others := [arg for arg in args if arg is not self.lift(1)]) != list(args):
            return others[0] if others else args[0]
        return self._node(op, args, None)

    def _node(self, op: str, args: tuple[Node, ...], label: Any) -> Node:
        key = (op, args, repr(label))
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), op, args, label)
        return self._nodes[key]


def ancestors(targets: Iterable[Node], stop_at: Collection[Node] = ()) -> list[Node]:
    """`targets` and all that they are computed from, in an order in which they can be computed."""
    found: set[Node] = set()
    pending = list(targets)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += () if node in stop_at else node.args
    return sorted(found, key=lambda node: node.index)


def inputs_of(targets: Iterable[Node]) -> set[str]:
    """The names of the inputs that `targets` depend on."""
    return {node.label for node in ancestors(targets) if node.op == "input"}


def with_zeros(targets: list[Node], zeros: Collection[str]) -> list[Node]:
    """`targets`, as far as they simplify when the inputs `zeros` are zero and all else is finite."""
    simple: dict[Node, Node] = {}
    for node in ancestors(targets):
        zero, args = node.graph.lift(0), [simple[arg] for arg in node.args]
        if node.op == "input":
            simple[node] = zero if node.label in zeros else node
        elif node.op == "where" and (args[0] is zero or args[1] is args[2]):
            simple[node] = args[2]
        elif node.op in ("add", "sub") and args[1] is zero:
            simple[node] = args[0]
        elif _vanishes(node.op, args, zero):
            simple[node] = zero
        else:
            simple[node] = node.graph.apply(node.op, *args) if args else node
    return [simple[target] for target in targets]


def _vanishes(op: str, args: list[Node], zero: Node) -> bool:
    if op == "div":
        return args[0] is zero and args[1].op == "const" and args[1] is not zero
    return zero in args if op == "mul" else op in ("neg", "absolute", "sqrt", "gt", "ne") and set(args) == {zero}
