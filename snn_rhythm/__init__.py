"""Rhythmic gating for spiking neurons, after Yan et al., Nature Communications 2025."""

from snn_rhythm import neurons, surrogates
from snn_rhythm.adapter import Adapter, Gated, Role
from snn_rhythm.analysis.comparison import Comparison, compare
from snn_rhythm.compiler.backends.memory import release_memory
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.errors import NotFusableError, UnsupportedNeuronError
from snn_rhythm.frontends.compiling import compile
from snn_rhythm.frontends.export.step_module import Step
from snn_rhythm.frontends.sequential import Sequential, StreamState
from snn_rhythm.gating.gates import gate, observe, reset, ungate
from snn_rhythm.gating.registry import register, register_adapter
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.selection.loading import load_state_dict
from snn_rhythm.selection.model_gating import gate_model, summary
from snn_rhythm.sequence.layers import FoldTime, Pool, StateOf

__all__ = [
    "Adapter",
    "Comparison",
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
    "compare",
    "compile",
    "gate",
    "gate_model",
    "load_state_dict",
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
