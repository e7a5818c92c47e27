"""How far spike trains move under a perturbation, and the paper's bounds on that (equations 25 to 29)."""

from typing import NamedTuple

import torch
from torch import Tensor


class LipschitzBounds(NamedTuple):
    """The terms of `distance² <= (constant / threshold)² input_distance² + offset`."""

    constant: float
    """Equation 27. Its supremum runs over single spikes, so it is the largest norm of a weight column."""
    offset: float
    """Equation 28."""
    rhythmic_constant: float
    """Equation 29. It ignores the duty, and cannot hold at duty 1, so it is no guarantee."""


def spike_distance(spikes: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """Equation 25 for each sample: two of [T, B, ...] to [B]."""
    if spikes.shape != other.shape:
        raise ValueError(f"the spike trains differ in shape: {tuple(spikes.shape)} and {tuple(other.shape)}")
    return torch.linalg.vector_norm((spikes - other).transpose(0, 1).flatten(1), p, dim=1)


def lipschitz_bounds(weight: Tensor, *, decay: float, threshold: float, steps: int) -> LipschitzBounds:
    """For a layer of leaky neurons behind `weight`, [out, in], over `steps` steps."""
    weight = weight.detach().cpu().double()
    constant = float(weight.norm(dim=0).max())
    # The strongest current comes from all of a row's positive senders, or all its negative ones.
    reach = 2 * float(torch.maximum(weight.relu().sum(dim=1), (-weight).relu().sum(dim=1)).max()) / threshold
    return LipschitzBounds(constant, len(weight) * steps * (steps + 1) / decay * (reach + reach**2), decay * constant)
