"""The neuron of the paper's DH-SFNN and DH-SRNN."""

from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Role, State
from snn_rhythm.functional import routed_linear
from snn_rhythm.neurons.base import SPIKING_ROLES, Neuron
from snn_rhythm.surrogates import MultiGaussian


class DHLIF(Neuron):
    """LIF with dendritic branches of different time scales. It owns its weights: [B, in_features] in, [B, size] out.

    ```
    D_j = β_j D_j + (1 − β_j) (W_j z + bias_j)      β_j = sigmoid(branch_logit[j])
    mem = α mem + (1 − α) Σ_j D_j − θ spk           α = sigmoid(soma_logit)
    spk = mem > θ
    ```

    `z` is the input and, if `recurrent`, the layer's last spikes. Each neuron deals `z` out evenly and at random
    to its branches, so `weight` stores each synapse once and `branch_of` says where it lands. Branches go on
    taking input while the neuron is off. The state is `(spk, mem, owed, branch0, branch1, ...)`.

    Args:
        soma_logit: The range from which the soma's decay logits are drawn.
        branch_logit: The same for the branches.
        **options: As in `Neuron`. The default surrogate is `MultiGaussian`.
    """

    branch_of: Tensor

    def __init__(
        self,
        in_features: int,
        size: int,
        *,
        branches: int = 8,
        threshold: float = 1.0,
        soma_logit: tuple[float, float] = (0.0, 4.0),
        branch_logit: tuple[float, float] = (0.0, 4.0),
        recurrent: bool = False,
        **options: Any,
    ) -> None:
        if branches < 1:
            raise ValueError(f"branches must be at least 1, got {branches!r}")
        roles = SPIKING_ROLES | {f"branch{index}": Role.FREE for index in range(branches)}
        super().__init__(size, roles, **{"spike_grad": MultiGaussian(), **options})
        self.in_features, self.branches, self.threshold, self.is_recurrent = in_features, branches, threshold, recurrent
        sources = in_features + size * recurrent
        bound = sources**-0.5
        self.weight = nn.Parameter(torch.empty(size, sources).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(branches, size).uniform_(-bound, bound))
        self.soma_logit = nn.Parameter(torch.empty(size).uniform_(*soma_logit))
        self.branch_logit = nn.Parameter(torch.empty(branches, size).uniform_(*branch_logit))
        self.register_buffer("branch_of", torch.rand(size, sources).argsort(dim=1) % branches)

    def dynamics(self, x: Tensor, state: State) -> State:
        inward, back = slice(self.in_features), slice(self.in_features, None)
        currents = routed_linear(x, self.weight[:, inward], self.branch_of[:, inward], self.branches)
        if self.is_recurrent:
            feedback = routed_linear(state["spk"], self.weight[:, back], self.branch_of[:, back], self.branches)
            currents = [a + b for a, b in zip(currents, feedback, strict=True)]
        dendrites = {
            f"branch{index}": beta * state[f"branch{index}"] + (1 - beta) * (currents[index] + self.bias[index])
            for index, beta in enumerate(self.branch_logit.sigmoid())
        }
        alpha = self.soma_logit.sigmoid()
        mem = alpha * state["mem"] + (1 - alpha) * sum(dendrites.values()) - self.threshold * self.pending_reset(state)
        return self.fire(mem, self.threshold) | dendrites
