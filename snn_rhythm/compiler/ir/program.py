"""One visit to one neuron, forward and backward, ready to be written out for a device."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from snn_rhythm.compiler.ir.arithmetic import Graph, Node, ancestors, with_zeros
from snn_rhythm.compiler.ir.tape import fewest_to_save


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs are named `<kind><index>`: drive, state, param and flag; going backward, grad_output and grad_state."""

    outputs: list[Node]
    new_state: list[Node]
    learned: list[int]
    """The parameters that need a gradient."""
    grad_drives: list[Node]
    grad_state: list[Node]
    grad_params: list[Node]
    recomputed: tuple[int, ...] = ()
    """The outputs that the backward pass computes again, for the gradients of the weights that read them."""
    variables: tuple[str, ...] = ()
    """The names of the state, for people to read."""

    @property
    def gradients(self) -> list[Node]:
        return [*self.grad_drives, *self.grad_state, *self.grad_params]

    @functools.cached_property
    def taped(self) -> list[Node]:
        """The values to save, from which the gradients and the `recomputed` outputs follow."""
        return fewest_to_save([*self.gradients, *(self.outputs[index] for index in self.recomputed)])

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.outputs, *self.new_state, *self.gradients])

    @functools.cached_property
    def constants(self) -> list[Node]:
        """Numbers that are passed at run time, so that changing one needs no new compilation."""
        return [node for node in self.nodes if node.op == "const" and node.label not in (0, 1)]

    @functools.cached_property
    def param_count(self) -> int:
        return max(
            (int(node.label.removeprefix("param")) + 1 for node in self.nodes if node.kind == "param"), default=0
        )

    def rests_without(self, drives: set[int]) -> bool:
        """Whether, with these drives zero, a visit would give only zeros and leave the state as it is."""
        results = with_zeros([*self.outputs, *self.new_state], {f"drive{index}" for index in drives})
        graph = results[0].graph
        state = [graph.input(f"state{index}") for index in range(len(self.new_state))]
        return results == [graph.lift(0)] * len(self.outputs) + state

    def statements(
        self,
        stores: Iterable[tuple[str, Node]],
        loads: Mapping[str, Callable[[int], str]],
        operations: Mapping[str, str],
    ) -> list[str]:
        """Source lines that compute nodes and then store them.

        Args:
            stores: A template for each store, with `{}` for the value, and the node to store.
            loads: For each kind of input, and for "constant" and "literal", its expression given an index.
                With an entry for "tape", the taped values are loaded, not computed.
            operations: A template for each operation, with `{}` for its arguments.
        """
        stores = list(stores)
        saved = self.taped if "tape" in loads else []
        names: dict[Node, str] = {}
        lines: list[str] = []
        for node in ancestors((node for _, node in stores), stop_at=saved):
            name = f"v{len(lines)}"
            if node in saved:
                expression = loads["tape"](saved.index(node))
            elif node.op == "input":
                index = int(node.label.removeprefix(node.kind))
                name, expression = self._input_name(node.kind, index), loads[node.kind](index)
            elif node in self.constants:
                expression = loads["constant"](self.constants.index(node))
            elif node.op == "const":
                expression = loads["literal"](int(node.label))
            else:
                expression = operations[node.op].format(*(names[arg] for arg in node.args))
            is_atom = expression.isidentifier() or expression.isdigit()
            names[node] = expression if is_atom else name
            lines += [] if is_atom else [f"{name} = {expression}"]
        return lines + [template.format(names[node]) for template, node in stores]

    def _input_name(self, kind: str, index: int) -> str:
        variable = self.variables[index].replace(".", "_") if kind.endswith("state") and self.variables else ""
        return f"{kind}_{variable}" if variable.isidentifier() else f"{kind}_{index}"


_graph = Graph()
IDENTITY = Program([_graph.input("drive0")], [], [], [_graph.input("grad_output0")], [], [])
