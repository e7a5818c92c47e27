"""Adapters for the two usual ways of keeping a neuron's state: in attributes, or in a named tuple."""

from snn_rhythm.conventions.attributes import AttributeAdapter, AttributeGate
from snn_rhythm.conventions.tuples import TupleAdapter, TupleGate

__all__ = ["AttributeAdapter", "AttributeGate", "TupleAdapter", "TupleGate"]
