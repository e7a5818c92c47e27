"""Makes one cell of each formula of neurons that are written out in a loop, in place of one for each operation.

Every cell stores its result and tapes its own operands, whereas within a cell values stay in registers.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from snn_rhythm.compiler.ir.nodes import NeuronStep, Node, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.compiler.lowering.fragments import Fragment, elementwise
from snn_rhythm.compiler.lowering.trace import Tracer
from snn_rhythm.errors import NotFusableError


def lower_formulas(
    tracer: Tracer, cycle: list[Node], readers: Mapping[Value, Sequence[Node | None]]
) -> dict[Node, Fragment]:
    """Return better fragments for some nodes of a `cycle`, which is in the order of a step and can be lowered.

    A formula is an elementwise node with all those that only serve it. Its last node gets the cell.
    """
    if any(isinstance(node, NeuronStep) for node in cycle):  # Separate cells can each skip their own silent neurons.
        return {}
    simple = [node for node in cycle if is_call(node, Kind.POINTWISE, Kind.AUTOGRAD_FUNCTION)]
    formulas = {node: [node] for node in simple if len(node.results) == 1}
    for node in [*formulas]:
        (result,) = node.results
        reader, *others = readers[result]
        is_private = reader in formulas and not others and reader is not node and result in reader.operands
        if reader is not None and is_private and reader.results[0].shape == result.shape:
            formulas[reader][:0] = formulas.pop(node)
    fragments: dict[Node, Fragment] = {}
    for last, nodes in formulas.items():
        if len(nodes) > 1:
            with contextlib.suppress(NotFusableError):
                fragments |= {node: Fragment() for node in nodes} | {last: _lower(tracer, nodes)}
    return fragments


def _lower(tracer: Tracer, nodes: list[Node]) -> Fragment:
    made = {node.results[0] for node in nodes}
    operands = [*dict.fromkeys(each for node in nodes for each in node.operands if each not in made)]

    def formula(*tensors: Tensor) -> list[Tensor]:
        env: dict[Any, Tensor] = dict(zip(operands, tensors, strict=True))
        for node in nodes:
            node.run(env)
        return [env[nodes[-1].results[0]]]

    fragment = Fragment()
    return elementwise(tracer, fragment, formula, [*map(fragment.wire, operands)], nodes[-1].results[0])
