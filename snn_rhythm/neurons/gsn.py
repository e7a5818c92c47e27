"""The gated spiking neuron of the paper's speech-enhancement model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from snn_rhythm.adapter import Role, State
from snn_rhythm.neurons.base import Neuron
from snn_rhythm.surrogates import Triangular


class GSN(Neuron):
    """A neuron whose decay is a forget gate. It owns its weights: [B, in_features] in, [B, size] out.

    ```
    g   = W x + V spk
    f   = sigmoid(g + forget_bias)
    mem = BatchNorm(f mem + (1 − f) (g + input_bias))
    spk = mem > 0
    ```

    The state is `(spk, mem)`. As in the authors' code, an off neuron skips the update but is still normalised,
    so its potential is not held. `batch_norm=False` holds it, and lets the fused engine train the layer.

    Args:
        recurrent: Whether there is a `V`.
        **options: As in `Neuron`. The default surrogate is `Triangular`.
    """

    def __init__(
        self, in_features: int, size: int, *, recurrent: bool = True, batch_norm: bool = True, **options: Any
    ) -> None:
        roles = {"spk": Role.SPIKE, "mem": Role.FREE if batch_norm else Role.HELD}
        super().__init__(size, roles, **{"spike_grad": Triangular(), **options})
        self.in_features = in_features

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-(size**-0.5), size**-0.5))

        self.weight = uniform(size, in_features)
        self.recurrent_weight = uniform(size, size) if recurrent else None
        self.forget_bias, self.input_bias = uniform(size), uniform(size)
        self.norm = nn.BatchNorm1d(size) if batch_norm else None

    def dynamics(self, x: Tensor, state: State) -> State:
        drive = F.linear(x, self.weight)
        if self.recurrent_weight is not None:
            drive = drive + F.linear(state["spk"], self.recurrent_weight)
        forget = torch.sigmoid(drive + self.forget_bias)
        mem = forget * state["mem"] + (1 - forget) * (drive + self.input_bias)
        if self.norm is not None:
            if self.gate_phase is not None:
                mem = torch.where(self.gate_phase.on, mem, state["mem"])
            mem = _normalise(self.norm, mem)
        return {"spk": self.spike_grad(mem), "mem": mem}


def _normalise(norm: Any, mem: Tensor) -> Tensor:
    if norm.training:
        # Until a neuron first wakes it is equal in all samples. No weight has a gradient through that, but each
        # such step would multiply the gradient by 1 / sqrt(eps), until it overflowed.
        return norm(torch.where((mem == mem[:1]).all(dim=0), mem.detach(), mem))
    # Spelled out, because in this form the fused engine can see that it is elementwise.
    return (mem - norm.running_mean) * (norm.weight * torch.rsqrt(norm.running_var + norm.eps)) + norm.bias
