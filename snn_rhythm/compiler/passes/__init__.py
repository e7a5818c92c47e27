"""Rewrites a trace into a graph whose loops a kernel can take. No pass changes an output or its gradient."""

from collections.abc import Collection

from snn_rhythm.compiler.capture.loop import CallTrace
from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.compiler.passes.roll import rolled
from snn_rhythm.compiler.passes.simplify import simplified
from snn_rhythm.compiler.passes.sinking import with_calls_sunk


def loops_of(trace: CallTrace, sources: Collection[Value]) -> Graph:
    """Return the trace's graph with its loops rolled, and with as much as can be inside them."""
    return with_calls_sunk(rolled(simplified(trace)).check(sources)).check(sources)
