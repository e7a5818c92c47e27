"""One visit to one neuron, forward and backward, ready to be written out for a device."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from snn_rhythm.engines.tracing.graph import Graph, Node, ancestors
from snn_rhythm.engines.tracing.tape import fewest_to_save


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs are named `<kind><index>`. The kinds are drive and feedback (currents from the layer before and from
    this one), state, param and flag; and for the backward pass grad_output and grad_state."""

    output: Node
    new_state: list[Node]
    spike: int | None
    """In a recurrent layer, the state variable that feeds back."""
    learned: list[int]
    """The parameters that need a gradient."""
    grad_drives: list[Node]
    grad_feedbacks: list[Node]
    grad_state: list[Node]
    grad_params: list[Node]

    @property
    def gradients(self) -> list[Node]:
        return [*self.grad_drives, *self.grad_feedbacks, *self.grad_state, *self.grad_params]

    @functools.cached_property
    def taped(self) -> list[Node]:
        """The values to save, from which the gradients, the output and the spike can be computed again."""
        if self is PASS_THROUGH:  # It ends a chain, so nothing needs its output again.
            return []
        spike = [] if self.spike is None else [self.new_state[self.spike]]
        return fewest_to_save([*self.gradients, self.output, *spike])

    @functools.cached_property
    def constants(self) -> list[Node]:
        """Numbers that are passed at run time, so that changing one needs no new compilation."""
        nodes = ancestors([self.output, *self.new_state, *self.gradients])
        return [node for node in nodes if node.op == "const" and node.label not in (0, 1)]

    def statements(
        self,
        stores: Iterable[tuple[str, Node]],
        loads: Mapping[str, Callable[[int], str]],
        operations: Mapping[str, str],
        prefix: str = "v",
    ) -> list[str]:
        """Source lines that compute nodes and then store them.

        Args:
            stores: A template for each store, with `{}` for the value, and the node to store.
            loads: For each kind of input, and for "constant" and "literal", its expression given an index.
                With an entry for "tape", the taped values are loaded, not computed.
            operations: A template for each operation, with `{}` for its arguments.
            prefix: Of the variables' names.
        """
        stores = list(stores)
        saved = self.taped if "tape" in loads else []
        names: dict[Node, str] = {}
        lines = []
        for node in ancestors((node for _, node in stores), stop_at=saved):
            if node in saved:
                expression = loads["tape"](saved.index(node))
            elif node.op == "input":
                expression = loads[node.kind](int(node.label.removeprefix(node.kind)))
            elif node in self.constants:
                expression = loads["constant"](self.constants.index(node))
            elif node.op == "const":
                expression = loads["literal"](int(node.label))
            else:
                expression = operations[node.op].format(*(names[arg] for arg in node.args))
            names[node] = f"{prefix}{len(names)}"
            lines.append(f"{names[node]} = {expression}")
        return lines + [template.format(names[node]) for template, node in stores]


_graph = Graph()
PASS_THROUGH = Program(_graph.input("drive0"), [], None, [], [_graph.input("grad_output0")], [], [], [])
"""No neuron at all: what a linear layer's link runs."""
