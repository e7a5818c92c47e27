"""Gives a loop over a single stream, whose tensors have no batch axis, a batch of one, which the kernels need."""

from torch import Tensor

from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.nodes import Call, NeuronStep, Node, Reduce, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Carried, Operand, Value

_ANY_RANK = (Kind.POINTWISE, Kind.LINEAR, Kind.DROPOUT, Kind.AUTOGRAD_FUNCTION)


def with_a_batch_axis(graph: Graph) -> Graph:
    """Return a graph with the same outputs. It is unchanged unless every node in a loop gives vectors."""
    loop = [node for node in graph.nodes if node.steps is not None]
    takes_any_rank = all(isinstance(node, NeuronStep) or is_call(node, *_ANY_RANK) for node in loop)
    if not takes_any_rank or any(len(value.shape) != 1 for node in loop for value in node.results):
        return graph
    batched = {value: Value.like(value, shape=(1, *value.shape)) for node in loop for value in node.results}
    nodes: list[Node] = []

    def widened(value: Value) -> Value:
        if value not in batched:
            batched[value] = Value.like(value, shape=(1, *(value.shape or (1,))))
            nodes.append(
                Call((batched[value],), Tensor.reshape, (value, (-1,) * value.is_sequence + batched[value].shape))
            )
        return batched[value]

    def operand_of(node: Node, operand: Operand) -> Operand:
        if isinstance(operand, Carried):
            return Carried(widened(operand.sequence), widened(operand.initial))
        is_signal = isinstance(node, NeuronStep) and operand.dtype is not None
        return widened(operand) if operand.is_sequence or is_signal else operand

    for node in graph.nodes:
        if node.steps is None and not (isinstance(node, Reduce) and node.sequence in batched):
            nodes.append(node)
            continue
        results = tuple(batched.setdefault(value, Value.like(value, shape=(1, *value.shape))) for value in node.results)
        nodes.append(node.mapped(lambda operand, node=node: operand_of(node, operand), results=results))  # type: ignore[misc]
        nodes += [
            Call((old,), Tensor.squeeze, (new, int(new.is_sequence)))
            for old, new in zip(node.results, results, strict=True)
        ]
    return graph.with_nodes(nodes)
