"""Measures of what a rhythm does to a model: activity and energy, gradients, memory and robustness.

A `model` here is any module whose call runs a whole batch of sequences, such as a `Sequential` or your own loop over
snnTorch or Norse neurons. Every function works on a copy in evaluation mode, and returns plain data. The plots, which
need matplotlib, are in `snn_rhythm.analysis.plots`.
"""

from snn_rhythm.analysis.activity import Activity, EnergyCosts, LayerActivity, Operations, activity
from snn_rhythm.analysis.lipschitz import LipschitzBounds, lipschitz_bounds, spike_distance
from snn_rhythm.analysis.memory import RecurrentLength, mean_recurrent_length
from snn_rhythm.analysis.robustness import LEVELS, attack, perturbed, robustness
from snn_rhythm.analysis.traces import Trace, gradient_flow, record

__all__ = [
    "LEVELS",
    "Activity",
    "EnergyCosts",
    "LayerActivity",
    "LipschitzBounds",
    "Operations",
    "RecurrentLength",
    "Trace",
    "activity",
    "attack",
    "gradient_flow",
    "lipschitz_bounds",
    "mean_recurrent_length",
    "perturbed",
    "record",
    "robustness",
    "spike_distance",
]
