"""Neurons whose threshold rises with every spike."""

from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import Role, State
from snn_rhythm.neurons.base import SPIKING_ROLES, Neuron, PerNeuron

# Keeps a learned time constant from crossing zero, where its decay would exceed 1.
_SHORTEST_TAU = 1e-3


def _decay(tau: Tensor) -> Tensor:
    return torch.exp(-1 / tau.clamp(min=_SHORTEST_TAU))


class _AdaptiveThreshold(Neuron):
    tau_mem: Tensor

    def __init__(
        self, size: int, traces: tuple[str, ...], tau_mem: PerNeuron, threshold: float, learn: bool, **options: Any
    ) -> None:
        super().__init__(size, SPIKING_ROLES | dict.fromkeys(traces, Role.FREE), **options)
        self.threshold = threshold
        self.initial_values = dict.fromkeys(traces, threshold)
        self.per_neuron("tau_mem", tau_mem, learn, low=0)
        self._start_feedback_orthogonal()

    def _trace(self, state: State, name: str, tau: Tensor) -> Tensor:
        rho = _decay(tau)
        return rho * state[name] + (1 - rho) * state["spk"]

    def _integrate(self, x: Tensor, state: State, threshold: Tensor) -> State:
        alpha = _decay(self.tau_mem)
        mem = alpha * state["mem"] + (1 - alpha) * self.current(x, state) - threshold * self.pending_reset(state)
        return self.fire(mem, threshold)


class ALIF(_AdaptiveThreshold):
    """Adaptive LIF, the neuron of the paper's ASRNN and, with `learn_tau_mem=False`, of its LSNN.

    ```
    trace = ρ trace + (1 − ρ) spk         ρ = exp(−1 / tau_adapt)
    B     = threshold + gain trace
    mem   = α mem + (1 − α) I − B spk     α = exp(−1 / tau_mem)
    spk   = mem > B
    ```

    The state is `(spk, mem, owed, trace)`. The trace starts at `threshold` and runs on while the neuron is off.
    Time constants are in steps. `options` are those of `Neuron`.
    """

    tau_adapt: Tensor

    def __init__(
        self,
        size: int,
        *,
        tau_mem: PerNeuron = 20.0,
        tau_adapt: PerNeuron = 200.0,
        threshold: float = 0.01,
        gain: float = 1.8,
        learn_tau_mem: bool = True,
        learn_tau_adapt: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(size, ("trace",), tau_mem, threshold, learn_tau_mem, **options)
        self.gain = gain
        self.per_neuron("tau_adapt", tau_adapt, learn_tau_adapt, low=0)

    def dynamics(self, x: Tensor, state: State) -> State:
        trace = self._trace(state, "trace", self.tau_adapt)
        return self._integrate(x, state, self.threshold + self.gain * trace) | {"trace": trace}


class DEXAT(_AdaptiveThreshold):
    """`ALIF` with two traces: `B = threshold + gain[0] fast + gain[1] slow`.

    The state is `(spk, mem, owed, fast, slow)`. `options` are those of `Neuron`.
    """

    tau_fast: Tensor
    tau_slow: Tensor

    def __init__(
        self,
        size: int,
        *,
        tau_mem: PerNeuron = 20.0,
        tau_adapt: tuple[PerNeuron, PerNeuron] = (30.0, 600.0),
        threshold: float = 0.01,
        gain: tuple[float, float] = (1.8, 9.0),
        learn_tau_mem: bool = False,
        learn_tau_adapt: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(size, ("fast", "slow"), tau_mem, threshold, learn_tau_mem, **options)
        self.gain = gain
        self.per_neuron("tau_fast", tau_adapt[0], learn_tau_adapt, low=0)
        self.per_neuron("tau_slow", tau_adapt[1], learn_tau_adapt, low=0)

    def dynamics(self, x: Tensor, state: State) -> State:
        fast, slow = self._trace(state, "fast", self.tau_fast), self._trace(state, "slow", self.tau_slow)
        threshold = self.threshold + self.gain[0] * fast + self.gain[1] * slow
        return self._integrate(x, state, threshold) | {"fast": fast, "slow": slow}
