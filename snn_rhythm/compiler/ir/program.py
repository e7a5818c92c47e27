"""A `Program` is the arithmetic of one visit to one neuron, forward and backward, for any device."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from snn_rhythm.compiler.ir.arithmetic import Expr, ExprBuilder, ancestors, with_zeros
from snn_rhythm.compiler.ir.tape import fewest_to_save
from snn_rhythm.compiler.ir.values import Value


@dataclass(frozen=True, eq=False)
class Program:
    """Its inputs are named by a kind and an index, as in `state0`.

    The kinds are drive, state, param, setting and flag. The gradients also read grad_output and grad_state.
    """

    outputs: list[Expr]
    new_state: list[Expr]
    learned: list[int]
    """These are the indices of the parameters that need a gradient."""
    grad_drives: list[Expr]
    grad_state: list[Expr]
    grad_params: list[Expr]
    recomputed: tuple[int, ...] = ()
    """The backward pass computes these outputs again, for the gradients of the weights that read them."""
    variables: tuple[str, ...] = ()
    """These names of the state variables make the generated code readable."""
    settings: tuple[Value, ...] = ()
    """These tensors of one entry, such as a surrogate's slope, are read at each call and get no gradient."""
    known_drives: tuple[int, ...] = ()
    """The backward pass is given these drives again, so they need not be saved."""

    @property
    def gradients(self) -> list[Expr]:
        return [*self.grad_drives, *self.grad_state, *self.grad_params]

    @functools.cached_property
    def taped(self) -> list[Expr]:
        """The forward pass saves these values, from which the gradients and the `recomputed` outputs follow."""
        needed = [*self.gradients, *(self.outputs[index] for index in self.recomputed)]
        return fewest_to_save(needed, known=[f"drive{index}" for index in self.known_drives])

    @functools.cached_property
    def exprs(self) -> list[Expr]:
        return ancestors([*self.outputs, *self.new_state, *self.gradients])

    @functools.cached_property
    def constants(self) -> list[Expr]:
        """These numbers are passed at run time, so that changing one needs no new compilation."""
        return [expr for expr in self.exprs if expr.op == "const" and expr.label not in (0, 1)]

    def rests_without(self, drives: set[int]) -> bool:
        """Tell whether, with these drives zero, a visit would give only zeros and leave the state as it is."""
        results = with_zeros([*self.outputs, *self.new_state], {f"drive{index}" for index in drives})
        builder = results[0].builder
        state = [builder.input(f"state{index}") for index in range(len(self.new_state))]
        return results == [builder.lift(0)] * len(self.outputs) + state

    def statements(
        self,
        stores: Iterable[tuple[str, Expr]],
        loads: Mapping[str, Callable[[int], str]],
        operations: Mapping[str, str],
    ) -> list[str]:
        """Write the source lines that compute expressions and then store them.

        Args:
            stores: A template for each store, with `{}` for the value, and the expression to store.
            loads: For each kind of input, and for "constant" and "literal", its expression given an index.
                With an entry for "tape", the taped values are loaded, not computed.
            operations: A template for each operation, with `{}` for its arguments.
        """
        stores = list(stores)
        saved = self.taped if "tape" in loads else []
        names: dict[Expr, str] = {}
        lines: list[str] = []
        for expr in ancestors((expr for _, expr in stores), stop_at=saved):
            name = f"v{len(lines)}"
            if expr in saved:
                expression = loads["tape"](saved.index(expr))
            elif expr.op == "input":
                name, expression = self._input_name(expr.kind, expr.position), loads[expr.kind](expr.position)
            elif expr in self.constants:
                expression = loads["constant"](self.constants.index(expr))
            elif expr.op == "const":
                expression = loads["literal"](int(expr.label))
            else:
                expression = operations[expr.op].format(*(names[arg] for arg in expr.args))
            is_atom = expression.isidentifier() or expression.isdigit()
            names[expr] = expression if is_atom else name
            lines += [] if is_atom else [f"{name} = {expression}"]
        return lines + [template.format(names[expr]) for template, expr in stores]

    def _input_name(self, kind: str, index: int) -> str:
        variable = self.variables[index].replace(".", "_") if kind.endswith("state") and self.variables else ""
        return f"{kind}_{variable}" if variable.isidentifier() else f"{kind}_{index}"


def summing(count: int) -> Program:
    """Make the program that adds up `count` drives."""
    builder = ExprBuilder()
    total = functools.reduce(operator.add, (builder.input(f"drive{index}") for index in range(count)))
    return Program([total], [], [], [builder.input("grad_output0")] * count, [], [])


IDENTITY = summing(1)
