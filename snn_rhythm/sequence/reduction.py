"""The reductions over time, written once for the plain loop, the kernels and exported steps."""

from typing import Literal

import torch
from torch import Tensor

Pooling = Literal["mean", "sum", "max", "last"]


def over_time(sequence: Tensor, kind: Pooling, weights: Tensor | None = None) -> Tensor:
    """Reduce [T, B, ...] to [B, ...]. `weights`, [T, B, 1], pick the steps of a maximum, and scale those of the others.

    A maximum's gradient goes to the first step that reaches it.
    """
    if weights is not None:
        weights = weights.view(*sequence.shape[:2], *[1] * (sequence.ndim - 2))
        sequence = sequence.masked_fill(weights <= 0, -torch.inf) if kind == "max" else sequence * weights.to(sequence)
    if kind == "max":
        return sequence.max(0).values
    return sequence[-1] if kind == "last" and weights is None else finish(kind, sequence.sum(0), len(sequence), weights)


def start(kind: Pooling, dtype: torch.dtype) -> float:
    """Return the running value before any step. That of a maximum is finite, so that any file format can store it."""
    return torch.finfo(dtype).min if kind == "max" else 0.0


def update(kind: Pooling, so_far: Tensor, step: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the running value after one more step. All are [B, ...], and `weight` is as in `over_time`."""
    if kind == "max":
        is_higher = (step > so_far) | step.isnan() | (so_far == start(kind, so_far.dtype))
        return torch.where(is_higher if weight is None else is_higher & (weight > 0), step, so_far)
    if weight is None:
        return step if kind == "last" else so_far + step
    return so_far + step * weight


def finish(kind: Pooling, so_far: Tensor, steps: int | Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the result from the running value after so many `steps`. The weights of a mean already sum to one."""
    return so_far / steps if kind == "mean" and weights is None else so_far
