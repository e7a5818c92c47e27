"""Spike functions with the paper's surrogate gradients. Each serves as snnTorch's `spike_grad`, and pickles."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Surrogate(ABC):
    """Maps `x = potential - threshold` to 1 where `x > 0`, else 0, with `derivative(x)` as its gradient."""

    @abstractmethod
    def derivative(self, x: Tensor) -> Tensor:
        """The stand-in for the step function's derivative, elementwise."""

    def __call__(self, x: Tensor) -> Tensor:
        return _Spike.apply(x, self)


class _PositiveSettings(Surrogate):
    """For a dataclass whose fields must all be positive."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value!r}")


@dataclass(frozen=True)
class Rectangular(_PositiveSettings):
    """Equation 14: `height` where `|x| < width / 2`, else 0."""

    width: float = 0.6
    height: float = 1.0

    def derivative(self, x: Tensor) -> Tensor:
        return (x.abs() < self.width / 2).to(x.dtype) * self.height


@dataclass(frozen=True)
class Triangular(_PositiveSettings):
    """`height * max(0, 1 - |x| / half_width)`."""

    half_width: float = 1.0
    height: float = 1.0

    def derivative(self, x: Tensor) -> Tensor:
        return (1 - x.abs() / self.half_width).clamp(min=0) * self.height


@dataclass(frozen=True)
class Exponential(_PositiveSettings):
    """`height * exp(-|x| / scale)`, as in SLAYER (Shrestha and Orchard, 2018)."""

    scale: float = 0.2
    height: float = 0.5

    def derivative(self, x: Tensor) -> Tensor:
        return torch.exp(x.abs() * (-1 / self.scale)) * self.height


@dataclass(frozen=True)
class MultiGaussian(_PositiveSettings):
    """A normal density of deviation `sigma` between two wide negative ones (Yin, Corradi and Bohté, 2021)."""

    sigma: float = 0.5
    dip: float = 0.15
    spread: float = 6.0
    height: float = 0.5

    def derivative(self, x: Tensor) -> Tensor:
        wide = self.spread * self.sigma
        flanks = _normal_density(x - self.sigma, wide) + _normal_density(x + self.sigma, wide)
        return self.height * ((1 + self.dip) * _normal_density(x, self.sigma) - self.dip * flanks)


def _normal_density(x: Tensor, sigma: float) -> Tensor:
    return torch.exp(x * x * (-0.5 / sigma**2)) * (1 / (sigma * math.sqrt(2 * math.pi)))


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, surrogate: Surrogate) -> Tensor:
        ctx.save_for_backward(x)
        ctx.surrogate = surrogate
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.surrogate.derivative(*ctx.saved_tensors), None
