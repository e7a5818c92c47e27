"""The usual ways of keeping a neuron's state: in attributes, in a named tuple, or around a pure step function."""

from snn_rhythm.conventions.attributes import AttributeAdapter, AttributeGate
from snn_rhythm.conventions.functions import at_step, step_with_gate, without_step
from snn_rhythm.conventions.tuples import TupleAdapter, TupleGate

__all__ = [
    "AttributeAdapter",
    "AttributeGate",
    "TupleAdapter",
    "TupleGate",
    "at_step",
    "step_with_gate",
    "without_step",
]
