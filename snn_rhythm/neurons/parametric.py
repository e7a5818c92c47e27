"""Leaky neurons that learn their decays."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from snn_rhythm.adapter import Role, State
from snn_rhythm.neurons.base import SPIKING_ROLES, Neuron, PerNeuron
from snn_rhythm.surrogates import Exponential


class PLIF(Neuron):
    """Parametric LIF: the decay `β = sigmoid(beta_logit)` is learned per neuron.

    ```
    mem = β mem (1 − spk) + I         reset_mechanism="zero", the paper's language model; no gradient via the reset
    mem = β (mem − θ spk) + (1 − β) I   reset_mechanism="subtract", its speaker model
    spk = mem > θ
    ```

    The state is `(spk, mem, owed)`. `options` are those of `Neuron`.
    """

    beta_logit: Tensor

    def __init__(
        self,
        size: int,
        *,
        beta: PerNeuron = 0.5,
        threshold: float = 1.0,
        reset_mechanism: Literal["subtract", "zero"] = "subtract",
        learn_beta: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(size, SPIKING_ROLES, **options)
        if reset_mechanism not in ("subtract", "zero"):
            raise ValueError(f"reset_mechanism must be 'subtract' or 'zero', got {reset_mechanism!r}")
        self.threshold, self.reset_mechanism = threshold, reset_mechanism
        self.per_neuron("beta_logit", self.checked("beta", beta, 0, 1).logit(), learn_beta)

    def dynamics(self, x: Tensor, state: State) -> State:
        beta, current, reset = self.beta_logit.sigmoid(), self.current(x, state), self.pending_reset(state)
        if self.reset_mechanism == "zero":
            mem = beta * state["mem"] * (1 - reset.detach()) + current
        else:
            mem = beta * (state["mem"] - self.threshold * reset) + (1 - beta) * current
        return self.fire(mem, self.threshold)


class AdLIF(Neuron):
    """LIF with an adaptation current, which runs on while the neuron is off.

    ```
    w   = β w + a mem + b spk
    mem = α (mem − θ spk) + (1 − α) (I − w)
    spk = mem > θ
    ```

    α, β, a and b are learned per neuron; each starts uniform in its entry of `BOUNDS` and is clamped to it.
    The state is `(spk, mem, owed, w)`. `options` are those of `Neuron`.
    """

    BOUNDS = (
        ("alpha", math.exp(-1 / 5), math.exp(-1 / 25)),
        ("beta", math.exp(-1 / 30), math.exp(-1 / 120)),
        ("a", -1.0, 1.0),
        ("b", 0.0, 2.0),
    )

    def __init__(self, size: int, *, threshold: float = 1.0, **options: Any) -> None:
        super().__init__(size, SPIKING_ROLES | {"w": Role.FREE}, **options)
        self.threshold = threshold
        for name, low, high in self.BOUNDS:
            self.per_neuron(name, torch.empty(size).uniform_(low, high), learn=True)

    def dynamics(self, x: Tensor, state: State) -> State:
        alpha, beta, a, b = (getattr(self, name).clamp(low, high) for name, low, high in self.BOUNDS)
        w = beta * state["w"] + a * state["mem"] + b * state["spk"]
        leaked = alpha * (state["mem"] - self.threshold * self.pending_reset(state))
        return self.fire(leaked + (1 - alpha) * (self.current(x, state) - w), self.threshold) | {"w": w}


class SEAdLIF(Neuron):
    """Adaptive LIF in symplectic Euler form (Baronig et al., 2025), whose potential can oscillate and stays stable.

    ```
    mem = α mem + (1 − α) (I − w)            α = exp(−1 / tau_mem)
    spk = mem > θ
    mem = mem (1 − spk)                      no gradient via the reset
    w   = β w + (1 − β) (a mem + b spk)      β = exp(−1 / tau_adapt)
    ```

    `tau_mem`, `tau_adapt`, `a` and `b` are learned per neuron. Each argument of these names is a (low, high) range, in
    which the values start uniformly and stay. The state is `(spk, mem, w)`. As `mem` and `w` drive each other, both are
    held while the neuron is off. `options` are those of `Neuron`.
    """

    def __init__(
        self,
        size: int,
        *,
        tau_mem: tuple[float, float] = (5.0, 25.0),
        tau_adapt: tuple[float, float] = (60.0, 300.0),
        a: tuple[float, float] = (0.0, 120.0),
        b: tuple[float, float] = (0.0, 240.0),
        threshold: float = 1.0,
        **options: Any,
    ) -> None:
        roles = {"spk": Role.SPIKE, "mem": Role.HELD, "w": Role.HELD}
        super().__init__(size, roles, **{"spike_grad": Exponential(), **options})
        self.threshold, self.bounds = threshold, {"tau_mem": tau_mem, "tau_adapt": tau_adapt, "a": a, "b": b}
        for name, (low, high) in self.bounds.items():
            if not (0 <= low <= high < math.inf) or (low == 0 and name.startswith("tau")):
                raise ValueError(f"{name} must be a positive (low, high) range, got {(low, high)!r}")
            self.per_neuron(f"{name}_logit", torch.rand(size).logit(eps=0.01), learn=True)
        self._start_feedback_orthogonal()

    def constants(self) -> list[Tensor]:
        """The present `tau_mem`, `tau_adapt`, `a` and `b`, each [size]."""
        return [
            low + (high - low) * getattr(self, f"{name}_logit").sigmoid() for name, (low, high) in self.bounds.items()
        ]

    def dynamics(self, x: Tensor, state: State) -> State:
        tau_mem, tau_adapt, a, b = self.constants()
        alpha, beta = torch.exp(-1 / tau_mem), torch.exp(-1 / tau_adapt)
        mem = alpha * state["mem"] + (1 - alpha) * (self.current(x, state) - state["w"])
        spk = self.spike_grad(mem - self.threshold)
        mem = mem * (1 - spk.detach())
        return {"spk": spk, "mem": mem, "w": beta * state["w"] + (1 - beta) * (a * mem + b * spk)}


class Integrator(Neuron):
    """A readout that never spikes: `mem = β mem + (1 − β) I`, with `β = sigmoid(beta_logit)`.

    The state is `(mem,)`, which is also the output.
    """

    beta_logit: Tensor

    def __init__(self, size: int, *, beta: PerNeuron = 0.9, learn_beta: bool = True, init_hidden: bool = False) -> None:
        super().__init__(size, {"mem": Role.HELD}, init_hidden=init_hidden)
        self.per_neuron("beta_logit", self.checked("beta", beta, 0, 1).logit(), learn_beta)

    def dynamics(self, x: Tensor, state: State) -> State:
        beta = self.beta_logit.sigmoid()
        return {"mem": beta * state["mem"] + (1 - beta) * x}
