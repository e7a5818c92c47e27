"""Rhythmic gating for spiking neurons, after Yan et al., Nature Communications 2025."""

from snn_rhythm import neurons, surrogates
from snn_rhythm.adapter import Adapter, Gated, Role
from snn_rhythm.compiling import compile
from snn_rhythm.engines.memory import release_memory
from snn_rhythm.errors import NotFusableError, UnsupportedNeuronError
from snn_rhythm.gating import gate, observe, reset, ungate
from snn_rhythm.layers import FoldTime, Pool, StateOf
from snn_rhythm.model_gating import gate_model, summary
from snn_rhythm.registry import register, register_adapter
from snn_rhythm.rhythm import Rhythm
from snn_rhythm.sequential import Sequential, StreamState
from snn_rhythm.step import Observation
from snn_rhythm.stepping import Step

__all__ = [
    "Adapter",
    "FoldTime",
    "Gated",
    "NotFusableError",
    "Observation",
    "Pool",
    "Rhythm",
    "Role",
    "Sequential",
    "StateOf",
    "Step",
    "StreamState",
    "UnsupportedNeuronError",
    "compile",
    "gate",
    "gate_model",
    "neurons",
    "observe",
    "register",
    "register_adapter",
    "release_memory",
    "reset",
    "summary",
    "surrogates",
    "ungate",
]
