"""A network's step as a function from an input, the step's number and a flat state to an output and a state."""

from snn_rhythm.engines.single_step.chain import ChainStep
from snn_rhythm.engines.single_step.loop import LoopStep

__all__ = ["ChainStep", "LoopStep"]
