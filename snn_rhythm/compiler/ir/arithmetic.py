"""The scalar IR: expressions in the float32 arithmetic of one neuron and one sample.

Truth values are 0.0 and 1.0, so there is only one type.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Expr:
    """An expression is an input, a constant, or an operation on `args`.

    `op` is "input" or "const", with `label` as the name or the value. Otherwise it is one of
    add, sub, mul, div, neg, absolute, exp, log, sqrt, gt, ge, eq, ne and where.
    """

    builder: "ExprBuilder"
    index: int
    op: str
    args: tuple["Expr", ...]
    label: Any

    @property
    def kind(self) -> str:
        """The kind of an input is its name without the index, such as "drive". Other expressions have none."""
        return self.label.rstrip("0123456789") if self.op == "input" else ""

    @property
    def position(self) -> int:
        """An input's position is the index at the end of its name."""
        return int(self.label.removeprefix(self.kind))

    def __add__(self, other: "Operand") -> "Expr":
        return self.builder.apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Expr":
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Expr":
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Expr":
        return self.builder.apply("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Expr":
        return self.builder.apply("div", other, self)

    def __neg__(self) -> "Expr":
        return self.builder.apply("neg", self)

    def __gt__(self, other: "Operand") -> "Expr":
        return self.builder.apply("gt", self, other)

    def __ge__(self, other: "Operand") -> "Expr":
        return self.builder.apply("ge", self, other)

    def __lt__(self, other: "Operand") -> "Expr":
        return self.builder.apply("gt", other, self)

    def __le__(self, other: "Operand") -> "Expr":
        return self.builder.apply("ge", other, self)

    def call(self, op: str, *others: "Operand") -> "Expr":
        return self.builder.apply(op, self, *others)

    def where(self, if_true: "Operand", if_false: "Operand") -> "Expr":
        return self.builder.apply("where", self, if_true, if_false)


Operand = Expr | float


class ExprBuilder:
    """Makes each distinct expression once, so that equal expressions are the same object."""

    def __init__(self) -> None:
        self._exprs: dict[tuple[Any, ...], Expr] = {}

    def input(self, name: str) -> Expr:
        return self._expr("input", (), name)

    def lift(self, value: Operand) -> Expr:
        return value if isinstance(value, Expr) else self._expr("const", (), float(value))

    def apply(self, op: str, *values: Operand) -> Expr:
        args = tuple(map(self.lift, values))
        if op == "mul" and (others := [arg for arg in args if arg is not self.lift(1)]) != list(args):
            return others[0] if others else args[0]
        return self._expr(op, args, None)

    def _expr(self, op: str, args: tuple[Expr, ...], label: Any) -> Expr:
        key = (op, args, repr(label))
        if key not in self._exprs:
            self._exprs[key] = Expr(self, len(self._exprs), op, args, label)
        return self._exprs[key]


def ancestors(targets: Iterable[Expr], stop_at: Collection[Expr] = ()) -> list[Expr]:
    """List `targets` and all that they are computed from, in an order in which they can be computed."""
    found: set[Expr] = set()
    pending = list(targets)
    while pending:
        expr = pending.pop()
        if expr not in found:
            found.add(expr)
            pending += () if expr in stop_at else expr.args
    return sorted(found, key=lambda expr: expr.index)


def free_variables(targets: Iterable[Expr]) -> set[str]:
    """Return the names of the inputs that `targets` depend on."""
    return {expr.label for expr in ancestors(targets) if expr.op == "input"}


def with_zeros(targets: list[Expr], zeros: Collection[str]) -> list[Expr]:
    """Simplify `targets`, given that the inputs named in `zeros` are zero and that all others are finite."""
    simple: dict[Expr, Expr] = {}
    for expr in ancestors(targets):
        zero, args = expr.builder.lift(0), [simple[arg] for arg in expr.args]
        if expr.op == "input":
            simple[expr] = zero if expr.label in zeros else expr
        elif expr.op == "where" and (args[0] is zero or args[1] is args[2]):
            simple[expr] = args[2]
        elif expr.op in ("add", "sub") and args[1] is zero:
            simple[expr] = args[0]
        elif _vanishes(expr.op, args, zero):
            simple[expr] = zero
        else:
            simple[expr] = expr.builder.apply(expr.op, *args) if args else expr
    return [simple[target] for target in targets]


def _vanishes(op: str, args: list[Expr], zero: Expr) -> bool:
    if op == "div":
        return args[0] is zero and args[1].op == "const" and args[1] is not zero
    return zero in args if op == "mul" else op in ("neg", "absolute", "sqrt", "gt", "ne") and set(args) == {zero}
