"""Reductions over time, one step at a time."""

import torch
from torch import Tensor


def before_any(kind: str, like: Tensor) -> Tensor:
    """The "sum" or "max" of no steps. A maximum starts finite, so that any format can store it."""
    return torch.full_like(like, torch.finfo(like.dtype).min) if kind == "max" else torch.zeros_like(like)


def with_another(kind: str, so_far: Tensor, step: Tensor) -> Tensor:
    return torch.maximum(so_far, step) if kind == "max" else so_far + step
