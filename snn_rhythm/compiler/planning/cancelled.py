"""Finds the biases that a BatchNorm in training cancels.

Their gradient is zero. What PyTorch gives for it is all rounding error, which no other order of summing repeats.
"""

from torch import Tensor

from snn_rhythm.compiler.ir.graph import Graph, producers_of
from snn_rhythm.compiler.ir.nodes import Call, Node, Slice, Stack, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.passes.sinking import is_refolding


def compared_leaves(graph: Graph | None, env: Env) -> list[Tensor]:
    """Return the tensors of `env` whose gradients are worth comparing between a plan of `graph` and the plain call."""
    cancelled = set() if graph is None else _cancelled_biases(graph)
    tensors = [each for value, each in env.items() if isinstance(each, Tensor) and value not in cancelled]
    return [each for each in tensors if each.requires_grad]


def _cancelled_biases(graph: Graph) -> set[Value]:
    producers, found = producers_of(graph.nodes), set()
    for norm in graph.nodes:
        if isinstance(norm, Call) and norm.op.kind is Kind.BATCH_NORM and norm.arguments["training"]:
            source = producers.get(norm.arguments["input"])
            while source is not None and _only_moves(source):
                source = producers.get(source.operands[0])  # type: ignore[arg-type]
            if isinstance(source, Call) and is_call(source, Kind.LINEAR, Kind.CONVOLUTION):
                found.add(source.arguments["bias"])
    return found


def _only_moves(node: Node) -> bool:
    return isinstance(node, Slice | Stack) or is_call(node, Kind.RESHAPE, Kind.PERMUTE) or is_refolding(node)
