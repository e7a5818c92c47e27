"""Chooses what the forward pass saves. Memory traffic, not arithmetic, bounds the kernels."""

from collections.abc import Sequence

from snn_rhythm.compiler.ir.arithmetic import Node, ancestors

_GONE_BY_THEN = ("drive", "feedback", "state")
_NOT_YET_KNOWN = ("grad_output", "grad_state")


def fewest_to_save(needed: Sequence[Node]) -> list[Node]:
    """The smallest set of forward values from which `needed` can be computed in the backward pass.

    It is a minimum vertex cut between the inputs that will be gone by then and `needed`.
    """
    import networkx

    nodes = ancestors(needed)
    backward_only: set[Node] = set()
    flow = networkx.DiGraph()
    flow.add_nodes_from(["forward", "backward"])
    for node in nodes:
        # Each value is an edge. Saving the value cuts it; edges without a capacity cannot be cut.
        if node.kind in _NOT_YET_KNOWN or not backward_only.isdisjoint(node.args):
            backward_only.add(node)
            flow.add_edge(("in", node.index), ("out", node.index))
        else:
            flow.add_edge(("in", node.index), ("out", node.index), capacity=1)
        flow.add_edges_from((("out", arg.index), ("in", node.index)) for arg in node.args)
        if node.kind in _GONE_BY_THEN:
            flow.add_edge("forward", ("in", node.index))
    flow.add_edges_from((("out", node.index), "backward") for node in needed)
    _, (forward, _) = networkx.minimum_cut(flow, "forward", "backward")
    return [node for node in nodes if ("in", node.index) in forward and ("out", node.index) not in forward]
