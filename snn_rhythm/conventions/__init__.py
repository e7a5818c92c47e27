"""The usual ways of keeping a neuron's state: in attributes, in a named tuple, or around a pure step function."""

from snn_rhythm.conventions.attributes import AttributeAdapter, AttributeGate
from snn_rhythm.conventions.copies import forget_last_state
from snn_rhythm.conventions.functions import at_step, step_with_gate, step_with_stepper, without_step
from snn_rhythm.conventions.tuples import TupleAdapter, TupleGate
from snn_rhythm.conventions.undeclared import refusing_undeclared_state

__all__ = [
    "AttributeAdapter",
    "AttributeGate",
    "TupleAdapter",
    "TupleGate",
    "at_step",
    "forget_last_state",
    "refusing_undeclared_state",
    "step_with_gate",
    "step_with_stepper",
    "without_step",
]
