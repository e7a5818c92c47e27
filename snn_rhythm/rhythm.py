"""A fixed on/off square wave for each neuron of a layer."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm import rules
from snn_rhythm.rules import Range, Ranges, Rounding, Steps

Size = int | Sequence[int]


class Rhythm(nn.Module):
    """One square wave per neuron, sampled as in equations 7 and 9 of the paper.

    Args:
        size: The layer's shape without the batch, such as `256` or `(C, H, W)`; `(C, 1, 1)` gives one wave per
            channel. None takes the shape of the first input.
        period: Steps per cycle: a whole number, or a (low, high) range with both ends included.
        duty: The share of a cycle that is on, in (0, 1]: a number or a range.
        phase: The delay as a share of a cycle, in [0, 1]: a number or a range.
        seed: Equal seeds give equal rhythms in every process. PyTorch's global generator is not used.
        min_on: The fewest on-steps per cycle. 0 gives equation 7 literally, which can leave neurons never on.
        per_channel: With no `size`, make one wave per channel (axis 1 of the input), not per neuron.
    """

    period: Tensor
    on: Tensor
    shift: Tensor
    wrap: Tensor
    seed: Tensor

    def __init__(
        self,
        size: Size | None = None,
        *,
        period: Range = (10, 50),
        duty: Range = 0.1,
        phase: Range = (0, 1),
        seed: int = 0,
        min_on: int = 1,
        per_channel: bool = False,
    ) -> None:
        super().__init__()
        self.ranges = Ranges.checked(period, duty, phase)
        self.min_on = _whole("min_on", min_on, least=0)
        self.per_channel = per_channel
        for name in Steps._fields:
            self.register_buffer(name, torch.empty(0, dtype=torch.long))
        self.register_buffer("wrap", torch.tensor(0))
        self.register_buffer("seed", torch.tensor(_whole("seed", seed, least=0)))
        if size is not None:
            self._sample(_shape(size))

    @classmethod
    def from_steps(cls, period: Any, on: Any, shift: Any = 0) -> "Rhythm":
        """From integers per neuron, which broadcast together. A neuron is on when `(t - shift) % period < on`."""
        rhythm = cls()
        rhythm._store(rules.checked_steps(period, on, shift))
        return rhythm

    @classmethod
    def always_on(cls) -> "Rhythm":
        """An open gate that fits any layer: the control of an experiment."""
        return cls.from_steps(period=1, on=1)

    @classmethod
    def ramp(
        cls, size: Size, *, period: Range, duty: Range, phase: float = 0.5, rounding: Rounding = "ceil", min_on: int = 0
    ) -> "Rhythm":
        """The rule in the authors' code, exactly: period, duty and shift rise together along the layer.

        Shifts run up to `phase` times the longest period. With `rounding="round"` some neurons can be never on,
        as in the authors' runs, unless `min_on` is 1.
        """
        shape, ranges = _shape(size), Ranges.checked(period, duty, phase)
        steps = rules.ramp(math.prod(shape), ranges, rounding, _whole("min_on", min_on, least=0))
        return cls.from_steps(*(values.view(shape) for values in steps))

    @classmethod
    def pulse(cls, size: Size, *, period: Range, length: int | None = None) -> "Rhythm":
        """The authors' ECG rule: a single on-step per cycle, with the periods dealt out in turn.

        The authors rotate a mask of fixed length, so its tail wraps round to the first steps. Pass that `length`
        (1301 for ECG) to get their mask exactly; the rhythm then repeats after that many steps.
        """
        shape = _shape(size)
        steps = rules.pulse(math.prod(shape), Ranges.checked(period, 1, 0))
        rhythm = cls.from_steps(*(values.view(shape) for values in steps))
        if length is not None:
            rhythm.wrap.fill_(_whole("length", length, least=1))
        return rhythm

    @property
    def size(self) -> tuple[int, ...] | None:
        """The shape of the waves, or None before the first use."""
        return tuple(self.period.shape) if self.period.numel() else None

    @property
    def mean_duty(self) -> float:
        """The share of neurons that are on, averaged over time."""
        self.require_size()
        return (self.on / self.period).mean().item()

    def at(self, t: int | Tensor) -> Tensor:
        """Which neurons are on at step `t`: bool [*size]. A tensor `t` broadcasts against that shape."""
        self.require_size()
        elapsed = t - self.shift
        elapsed = torch.where(self.wrap > 0, elapsed % self.wrap.clamp(min=1), elapsed)
        return elapsed % self.period < self.on

    def mask(self, steps: int, start: int = 0) -> Tensor:
        """Which neurons are on at steps `start` to `start + steps - 1`: bool [steps, *size]."""
        first = _whole("start", start, least=0)
        t = torch.arange(first, first + _whole("steps", steps, least=0), device=self.period.device)
        return self.at(t.view(len(t), *[1] * self.period.ndim))

    def fit(self, features: Sequence[int]) -> tuple[int, ...]:
        """The shape in which the waves broadcast over a layer of shape `features`. Sizes an unsized rhythm."""
        features = tuple(features)
        ones = (1,) * (len(features) - 1)
        if self.size is None:
            self._sample((features[0], *ones) if self.per_channel else features)
        size = tuple(self.period.shape)
        if len(size) == 1 < len(features) and size[0] > 1:
            by_channel, by_last_axis = size[0] == features[0], size[0] == features[-1]
            if by_channel and by_last_axis:
                raise ValueError(
                    f"size {size[0]} is ambiguous for a layer of shape {features}: "
                    f"give {size + ones} for the first axis or {ones + size} for the last"
                )
            if by_channel or by_last_axis:
                return size + ones if by_channel else ones + size
        elif len(size) <= len(features) and all(a in (1, b) for a, b in zip(size[::-1], features[::-1], strict=False)):
            return size
        raise ValueError(f"the rhythm's size {size} does not fit a layer of shape {features}")

    def extra_repr(self) -> str:
        if self.size is None:
            return f"sized at first use, period={self.ranges.period}, duty={self.ranges.duty}"
        return f"size={self.size}, period={self.period.min()}..{self.period.max()}, mean_duty={self.mean_duty:.3f}"

    def require_size(self) -> None:
        """Raise if the rhythm is still to be sized."""
        if self.size is None:
            raise ValueError("this rhythm has no size yet: pass size=, or call the gated neuron once")

    def _sample(self, size: tuple[int, ...]) -> None:
        self._store(rules.sample(size, self.ranges, int(self.seed), self.min_on))

    def _store(self, steps: Steps) -> None:
        # The first use may be a validation pass, and inference tensors could not be loaded into later.
        with torch.inference_mode(False):
            for name, values in reversed(steps._asdict().items()):  # `period` last: other threads go by it.
                setattr(self, name, values.to(self.seed.device, copy=True))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        keys = [prefix + name for name in Steps._fields]
        if not any(key.startswith(prefix) for key in state_dict):
            return  # Weights of the ungated model: the rhythm stays as it is.
        size = self.size
        if all(key in state_dict for key in keys):
            self._store(Steps(*(state_dict[key].long() for key in keys)))
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.size is None and size is not None:
            self._sample(size)  # Saved before its first use, so the seed stands for the waves.


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def _shape(size: Size) -> tuple[int, ...]:
    return tuple(_whole("size", length, least=1) for length in (size if isinstance(size, Sequence) else [size]))
