"""Rules that give each neuron its integers: a period, a number of on-steps and a shift."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Range = float | tuple[float, float]
Rounding = Literal["ceil", "round"]
Spacing = Literal["linear", "log"]

MAX_PERIOD = 2**31 - 1

# In binary floating point 0.29 * 100 is just below 29.
_FLOOR_SLACK = 1e-9


class Steps(NamedTuple):
    """Integer tensors of one shape. A neuron is on when `(t - shift) % period < on`."""

    period: Tensor
    on: Tensor
    shift: Tensor


@dataclass(frozen=True)
class Ranges:
    """The bounds of equation 9, each as (low, high)."""

    period: tuple[float, float]
    duty: tuple[float, float]
    phase: tuple[float, float]
    spacing: Spacing = "linear"

    @classmethod
    def checked(cls, period: Range, duty: Range, phase: Range, spacing: Spacing = "linear") -> "Ranges":
        ranges = cls(_bounds("period", period), _bounds("duty", duty), _bounds("phase", phase), spacing)
        if spacing not in ("linear", "log"):
            raise ValueError(f"spacing must be 'linear' or 'log', got {spacing!r}")
        if not all(1 <= bound <= MAX_PERIOD and bound.is_integer() for bound in ranges.period):
            raise ValueError(f"period must be a whole number of steps from 1 to {MAX_PERIOD}, got {period!r}")
        if not all(0 < bound <= 1 for bound in ranges.duty):
            raise ValueError(f"duty must lie in (0, 1], got {duty!r}")
        if not all(0 <= bound <= 1 for bound in ranges.phase):
            raise ValueError(f"phase must lie in [0, 1], got {phase!r}")
        return ranges


def _bounds(name: str, value: Any) -> tuple[float, float]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(bound, Real) for bound in pair):
        raise TypeError(f"{name} must be a number or a (low, high) pair, got {value!r}")
    low, high = map(float, pair)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"{name} must be finite, got {value!r}")
    if low > high:
        raise ValueError(f"{name} is reversed: expected (low, high), got {value!r}")
    return low, high


def sample(size: tuple[int, ...], ranges: Ranges, seed: int, min_on: int) -> Steps:
    """Equations 7 and 9: independent uniform draws, every whole period being equally likely.

    With logarithmic spacing the periods are not drawn but dealt out, so that even a small layer has every time scale.
    """
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")

    shortest, longest = ranges.period
    if ranges.spacing == "log":
        rank = uniform(0, 1).flatten().argsort(stable=True).view(size).double()
        period = (shortest * (longest / shortest) ** ((rank + 0.5) / rank.numel())).round()
    else:
        period = uniform(shortest, longest + 1).floor().clamp(max=longest)
    on = (uniform(*ranges.duty) * period + _FLOOR_SLACK).floor().clamp(min=min_on).minimum(period)
    shift = (uniform(*ranges.phase) * period + _FLOOR_SLACK).floor()
    return Steps(period.long(), on.long(), shift.long())


def ramp(count: int, ranges: Ranges, rounding: Rounding, min_on: int) -> Steps:
    """The rule in the authors' code: period, duty and shift all rise with the neuron's index."""
    if rounding not in ("ceil", "round"):
        raise ValueError(f"rounding must be 'ceil' or 'round', got {rounding!r}")
    to_whole = torch.ceil if rounding == "ceil" else torch.round

    def line(low: float, high: float) -> Tensor:
        # Spaced in float64, then rounded in float32: any other order lands on the other side of some ties.
        return torch.linspace(low, high, count, dtype=torch.float64).float()

    period = to_whole(line(*ranges.period))
    on = to_whole(line(*ranges.duty) * period).clamp(min=min_on).minimum(period)
    shift = line(0, math.trunc(ranges.phase[1] * ranges.period[1])).round()
    return Steps(period.long(), on.long(), torch.where(shift < period, shift, 0).long())


def pulse(count: int, ranges: Ranges) -> Steps:
    """The authors' ECG rule: one on-step each, periods in rotation, each round of periods one step later."""
    shortest, longest = map(int, ranges.period)
    index, choices = torch.arange(count), longest - shortest + 1
    return Steps(shortest + index % choices, torch.ones_like(index), index // choices)


def checked_steps(period: Any, on: Any, shift: Any) -> Steps:
    """Integers given by a user, broadcast to one shape."""
    given = {"period": torch.as_tensor(period), "on": torch.as_tensor(on), "shift": torch.as_tensor(shift)}
    for name, values in given.items():
        _refuse(name, values, values != values.long(), "hold whole numbers")
    try:
        steps = Steps(*(values.long().clone() for values in torch.broadcast_tensors(*given.values())))
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(values.shape)}" for name, values in given.items())
        raise ValueError(f"period, on and shift must have one shape, got {shapes}") from None
    if steps.period.numel() == 0:
        raise ValueError("period, on and shift are empty")
    _refuse("period", steps.period, (steps.period < 1) | (steps.period > MAX_PERIOD), f"be from 1 to {MAX_PERIOD}")
    _refuse("on", steps.on, (steps.on < 0) | (steps.on > steps.period), "be from 0 to the neuron's period")
    return steps


def _refuse(name: str, values: Tensor, wrong: Tensor, requirement: str) -> None:
    if wrong.any():
        raise ValueError(f"{name} must {requirement}, got {values[wrong].flatten()[0].item()}")
