"""Chooses what the forward pass saves. Memory traffic, not arithmetic, bounds the kernels."""

from collections.abc import Collection, Sequence

from snn_rhythm.compiler.ir.arithmetic import Expr, ancestors

_GONE_BY_THEN = ("drive", "state")
_NOT_YET_KNOWN = ("grad_output", "grad_state")


def fewest_to_save(needed: Sequence[Expr], known: Collection[str] = ()) -> list[Expr]:
    """Find the smallest set of forward values from which `needed` can be computed in the backward pass.

    It is a minimum vertex cut between the inputs that will be gone by then and `needed`. The inputs that are
    named in `known` will not be gone.
    """
    import networkx

    exprs = ancestors(needed)
    backward_only: set[Expr] = set()
    flow = networkx.DiGraph()
    flow.add_nodes_from(["forward", "backward"])
    for expr in exprs:
        # Each value is an edge. Saving the value cuts it; edges without a capacity cannot be cut.
        if expr.kind in _NOT_YET_KNOWN or not backward_only.isdisjoint(expr.args):
            backward_only.add(expr)
            flow.add_edge(("in", expr.index), ("out", expr.index))
        else:
            flow.add_edge(("in", expr.index), ("out", expr.index), capacity=1)
        flow.add_edges_from((("out", arg.index), ("in", expr.index)) for arg in expr.args)
        if expr.kind in _GONE_BY_THEN and expr.label not in known:
            flow.add_edge("forward", ("in", expr.index))
    flow.add_edges_from((("out", expr.index), "backward") for expr in needed)
    _, (forward, _) = networkx.minimum_cut(flow, "forward", "backward")
    return [expr for expr in exprs if ("in", expr.index) in forward and ("out", expr.index) not in forward]
