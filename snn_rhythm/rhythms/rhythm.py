"""A fixed on/off square wave for each neuron of a layer."""

import copy
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from snn_rhythm.rhythms import exact, rules
from snn_rhythm.rhythms.exact import Exact
from snn_rhythm.rhythms.rules import Range, Ranges, Rounding, Spacing, Steps
from snn_rhythm.support import private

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
        spacing: "linear" makes every period in the range equally likely, as the paper does. "log" spreads the
            periods evenly in their logarithm, so that there are as many from 2 to 4 as from 20 to 40.
    """

    WAVES = ("period", "on", "shift", "wrap")
    """The buffers that say when each neuron is on."""

    period: Tensor
    on: Tensor
    shift: Tensor
    wrap: Tensor
    seed: Tensor
    reason = ""
    """Why `gate_model` chose it."""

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
        spacing: Spacing = "linear",
    ) -> None:
        super().__init__()
        self.ranges = Ranges.checked(period, duty, phase, spacing)
        self.min_on = _whole("min_on", min_on, least=0)
        self.per_channel = per_channel
        for name in Steps._fields:
            self.register_buffer(name, torch.empty(0, dtype=torch.long))
        self.register_buffer("wrap", torch.tensor(0))
        self.register_buffer("seed", torch.tensor(_whole("seed", seed, least=0)))
        self._protect()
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

    @property
    def is_always_on(self) -> bool:
        """Whether no neuron is ever off."""
        return self.size is not None and (self.period.is_meta or torch.equal(self.on, self.period))

    def never_on(self, steps: int, features: Sequence[int] | None = None) -> int:
        """How many neurons of a layer of shape `features` are off for the first `steps` steps.

        An unsized rhythm stays so. Without `features` it is counted for a layer of 1000.
        """
        sized = copy.deepcopy(self)
        features = features or self.size or (1000,)
        shape = sized.fit(features)
        first_on = torch.where(sized.at(0), 0, sized.shift % sized.period)
        return int(((first_on >= steps) | (sized.on == 0)).view(shape).expand(*features).sum())

    def open(self) -> "Rhythm":
        """Turn every neuron on for good, in place. The settings stay, for state dicts that hold only a seed."""
        self._store(rules.checked_steps(1, 1, 0))
        return self

    def version(self) -> list[int]:
        """Changes whenever the waves do, and is quick to find."""
        buffers = [*private.buffers_of(self).values()]
        return [*map(id, buffers), *private.versions(buffers)]

    def at(self, t: int | Tensor) -> Tensor:
        """Which neurons are on at step `t`: bool [*size]. A tensor `t` broadcasts against that shape."""
        self.require_size()
        elapsed = t - self.shift
        if private.is_transforming() or not self.wrap.is_cpu or self.wrap:  # Else it is known to do nothing.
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
        same_channels = len(size) == len(features) > 1 and size[0] == features[0]
        advice = (
            "For images of any size, gate with per_channel=True."
            if same_channels
            else "If one neuron object serves layers of different widths, give each layer an object of its own."
        )
        raise ValueError(f"the rhythm's size {size} does not fit a layer of shape {features}. {advice}")

    def extra_repr(self) -> str:
        if self.size is None:
            return f"sized at first use, period={self.ranges.period}, duty={self.ranges.duty}"
        if self.is_always_on:
            return "always on"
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
                setattr(self, name, Exact.of(values.to(self.seed.device, copy=True)))

    def _protect(self) -> None:
        with torch.inference_mode(False):
            for name, buffer in list(self.named_buffers(remove_duplicate=False)):
                setattr(self, name, Exact.of(buffer.clone() if buffer.is_inference() else buffer))

    def _apply(self, fn: Any, recurse: bool = True) -> "Rhythm":
        super()._apply(fn, recurse)
        self._protect()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect()

    def _settings(self) -> Tensor:
        ranges = [*self.ranges.period, *self.ranges.duty, *self.ranges.phase]
        flags = [self.min_on, self.per_channel, self.ranges.spacing == "log"]
        return torch.tensor([*ranges, *flags], dtype=torch.float64, device="cpu")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars or self.seed.is_meta:  # Tracers ask for the buffers themselves.
            return
        for name in self.WAVES:
            # A lone zero stands for "not sized yet", since it can be averaged with waves of any size.
            values = getattr(self, name)
            destination[prefix + name] = exact.for_state_dict(values if values.numel() else values.sum())
        # Only these four bytes reach the generator. Each is exact in any floating-point type.
        seed = torch.tensor(list((int(self.seed) % 2**32).to_bytes(4, "little")), device="cpu")
        destination[prefix + "seed"] = exact.for_state_dict(seed)
        destination[prefix + "settings"] = self._settings()
        exact.add_spare_bytes(destination, prefix, self.WAVES)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            return  # Weights of the ungated model: the rhythm stays as it is.
        exact.undo_cast(state_dict, prefix, self.WAVES)
        size, before = self.size, [getattr(self, name) for name in Steps._fields]
        if (key := prefix + "settings") in state_dict:
            self._adopt(state_dict.pop(key))
        for name in self._buffers:
            if (key := prefix + name) in state_dict:
                state_dict[key] = exact.from_state_dict(key, state_dict[key])
        if (key := prefix + "seed") in state_dict and state_dict[key].ndim:
            state_dict[key] = torch.tensor(int.from_bytes(state_dict[key].tolist(), "little"), device="cpu")
        keys = [prefix + name for name in Steps._fields]
        if all(key in state_dict for key in keys):
            if not state_dict[keys[0]].any():
                state_dict.update({key: state_dict[key].new_empty(0) for key in keys})
            self._store(Steps(*(state_dict[key] for key in keys)))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._protect()
        if self.size is None and size:
            self._sample(size)  # Saved before its first use, so the seed stands for the waves.
        if before[0].is_meta or not all(map(torch.equal, before, (self.period, self.on, self.shift))):
            self.reason = ""

    def _adopt(self, settings: Tensor) -> None:
        settings = F.pad(settings, (0, len(self._settings()) - len(settings)))  # Format 2 has no spacing.
        # Settings that differ only by rounding stay as they are, since on-steps are rounded down from them.
        if not torch.allclose(
            settings.cpu().double(), self._settings(), rtol=4 * torch.finfo(settings.dtype).eps + 1e-6
        ):
            low, high, *shares, min_on, per_channel, is_log = settings.tolist()
            duty, phase = (tuple(min(share, 1.0) for share in pair) for pair in (shares[:2], shares[2:]))
            spacing: Spacing = "log" if round(is_log) else "linear"
            self.ranges = Ranges.checked((round(low), round(high)), duty, phase, spacing)  # type: ignore[arg-type]
            self.min_on, self.per_channel = round(min_on), bool(round(per_channel))


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def _shape(size: Size) -> tuple[int, ...]:
    return tuple(_whole("size", length, least=1) for length in (size if isinstance(size, Sequence) else [size]))
