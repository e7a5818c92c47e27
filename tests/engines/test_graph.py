"""The graph prints, and its checker finds what a pass could break."""

import dataclasses

import pytest
import torch

from snn_rhythm.compiler.ir.graph import BrokenGraphError, Graph
from snn_rhythm.compiler.ir.nodes import Call, Reduce
from snn_rhythm.compiler.ir.values import Carried, Value


def value(is_sequence=False):
    return Value((2, 3), torch.float32, torch.device("cpu"), is_sequence=is_sequence)


START, TOTALS, LAST = value(), value(is_sequence=True), value()
ADD = Call((TOTALS,), torch.add, (Carried(TOTALS, START), 1.0), steps=5)
POOL = Reduce((LAST,), TOTALS, "sum")


def test_it_prints_a_typed_line_for_each_node():
    assert str(Graph([ADD, POOL], [LAST]).check([START])).splitlines() == [
        "for 5 steps: %0: float32[T, 2, 3] = add(carried(%0, %1), 1.0)",
        "%2: float32[2, 3] = reduce(sequence=%0, kind='sum', weights=None)",
        "return [%2]",
    ]


@dataclasses.dataclass(eq=False)
class Novel(Call):
    pass


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ([ADD], "output has no producer"),
        ([POOL], "reads a value that has no producer"),
        ([ADD, ADD.replaced(), POOL], "two producers"),
        ([ADD.replaced(steps=None), POOL], "outside a loop"),
        ([ADD, POOL.replaced(steps=5)], "is in a loop"),
        ([ADD, Call((LAST,), torch.neg, (TOTALS,), steps=5)], "gives no sequence"),
        ([ADD, Call((value(True),), torch.neg, (TOTALS,), steps=4), POOL], "another length"),
        ([Novel((LAST,), torch.neg, (START,))], "unknown kind"),
    ],
)
def test_the_checker(nodes, problem):
    with pytest.raises(BrokenGraphError, match=problem):
        Graph(nodes, [LAST]).check([START])
