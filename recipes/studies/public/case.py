"""What a study needs to know to run a model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Case(NamedTuple):
    """How to make a model, the shape of its input, how to draw one, and what its training loop does after a batch."""

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    draw: Callable[[tuple[int, ...]], Tensor] = torch.rand
    reset: Callable[[nn.Module], None] = lambda net: None


def events(shape: tuple[int, ...]) -> Tensor:
    """Draw spikes, of which each input has one in ten steps on average."""
    return (torch.rand(shape) < 0.1).float()
