"""Rhythmic gating for spiking neurons, after Yan et al., Nature Communications 2025."""

from snn_rhythm import neurons, surrogates
from snn_rhythm.adapter import Adapter, Gated, Role
from snn_rhythm.errors import NotFusableError, UnsupportedNeuronError
from snn_rhythm.gating import gate, gate_model, reset, summary, ungate
from snn_rhythm.layers import FoldTime, StateOf
from snn_rhythm.registry import register, register_adapter
from snn_rhythm.rhythm import Rhythm
from snn_rhythm.sequential import Sequential, StreamState

__all__ = [
    "Adapter",
    "FoldTime",
    "Gated",
    "NotFusableError",
    "Rhythm",
    "Role",
    "Sequential",
    "StateOf",
    "StreamState",
    "UnsupportedNeuronError",
    "gate",
    "gate_model",
    "neurons",
    "register",
    "register_adapter",
    "reset",
    "summary",
    "surrogates",
    "ungate",
]
