"""Reductions over time."""

import torch
from torch import Tensor


def over_time(sequence: Tensor, kind: str, weights: Tensor | None = None) -> Tensor:
    """The "sum", "max" or "last" of [T, B, ...]. `weights`, [T, B, 1], scale a sum's terms and pick a maximum's."""
    if weights is not None:
        weights = weights.view(*sequence.shape[:2], *[1] * (sequence.ndim - 2))
        sequence = sequence * weights.to(sequence) if kind == "sum" else sequence.masked_fill(weights <= 0, -torch.inf)
    return sequence[-1] if kind == "last" else sequence.sum(0) if kind == "sum" else sequence.max(0).values
