"""The paper's measure of memory capacity (equations 17 to 24)."""

import math
from typing import NamedTuple

import numpy as np
from torch import nn

from snn_rhythm.adapter import Gated
from snn_rhythm.gating.registry import named_neurons

LONGEST_EXACT_CYCLE = 1_000_000


class RecurrentLength(NamedTuple):
    """Mean numbers of edges from an input to an output up to one cycle later. Fewer means longer memory."""

    gated: float
    ungated: float
    """Equation 24, over the same cycle."""
    cycle: int
    """The least common multiple of the periods."""
    exact: bool
    """If not, `gated` is equation 22. The paper calls that an upper bound, but no path is shorter than n over the
    longest period, so it is a lower one."""


def mean_recurrent_length(model: nn.Module) -> RecurrentLength:
    """From the model's rhythms alone. A path hops by any neuron's period, or by one step as in an ungated network."""
    neurons = [neuron for _, neuron in named_neurons(model)]
    hops = {1}
    for rhythm in (neuron.rhythm for neuron in neurons if isinstance(neuron, Gated)):
        rhythm.require_size()
        hops.update(rhythm.period[(rhythm.on > 0) & (rhythm.on < rhythm.period)].tolist())
    cycle = math.lcm(*hops)
    mean_span = (cycle + 1) / 2 if cycle.bit_length() < 1000 else math.inf
    exact = cycle <= LONGEST_EXACT_CYCLE
    path = _fewest_hops(hops, cycle)[1:].mean() if exact else mean_span / max(hops)
    return RecurrentLength(float(path) + len(neurons), mean_span + len(neurons), cycle, exact)


def _fewest_hops(hops: set[int], cycle: int) -> np.ndarray:
    """Equation 20, the change-making problem, for every span from 0 to `cycle`."""
    fewest = np.arange(cycle + 1)
    for hop in hops:
        # Row k holds the spans that are k such hops further on; taking k off makes the recurrence a running minimum.
        table = np.pad(fewest, (0, -len(fewest) % hop), constant_values=cycle).reshape(-1, hop)
        taken = np.arange(len(table))[:, None]
        fewest = (np.minimum.accumulate(table - taken) + taken).ravel()[: cycle + 1]
    return fewest
