"""The list of (step, neuron) pairs that a layer computes. Packed data has one row per pair, in this order."""

import enum
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from snn_rhythm.rhythm import Rhythm


class Flag(enum.IntEnum):
    """Bits that tell a kernel about a pair."""

    ON = 0
    MAY_RESET = 1
    """The neuron was on at the step before, or this is step 0."""
    AFTER_PAUSE = 2
    """Steps were skipped since the neuron's previous pair, or since the chunk began."""
    FIRST = 3
    """The neuron's first pair in this chunk."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """Pairs sorted by step, then by neuron. Tensors are on the layer's device."""

    steps: int
    size: int
    starts: Tensor
    """int32 [steps + 1]: the pairs of step t are `starts[t]` up to `starts[t + 1]`."""
    neuron: Tensor
    """int32 [pairs]."""
    flags: Tensor
    """uint8 [pairs]."""
    pauses: Tensor
    """int64 [3, size]: each neuron's skipped steps before its first pair, between two bursts, and after its last."""
    widest: int
    """The most pairs at any step."""
    most_visits: int
    """The most pairs of any neuron."""

    @property
    def pairs(self) -> int:
        return len(self.neuron)

    @property
    def duty(self) -> float:
        return self.pairs / (self.steps * self.size)

    @property
    def is_dense(self) -> bool:
        return self.pairs == self.steps * self.size

    @functools.cached_property
    @torch.inference_mode(False)
    def step(self) -> Tensor:
        """int64 [pairs]: the step of each pair."""
        return torch.repeat_interleave(self.starts.diff().long(), output_size=self.pairs)


@dataclass(frozen=True)
class Waves:
    """A rhythm laid over a flattened layer, as a value that schedules can be cached by."""

    integers: bytes
    """int64 [3, size]: period, on and shift."""
    wrap: int
    always_on: bool

    @classmethod
    def of(cls, rhythm: Rhythm, features: tuple[int, ...]) -> "Waves":
        shape = rhythm.fit(features)
        steps, wrap = _on_host(rhythm)
        integers = steps.view(3, *[1] * (len(features) - len(shape)), *shape).expand(3, *features)
        return cls(integers.numpy().tobytes(), wrap, torch.equal(steps[0], steps[1]))

    def rhythm(self) -> Rhythm:
        rhythm = Rhythm.from_steps(*torch.frombuffer(bytearray(self.integers), dtype=torch.long).view(3, -1))
        rhythm.wrap.fill_(self.wrap)
        return rhythm


_host_copies = WeakIdKeyDictionary()


def _on_host(rhythm: Rhythm) -> tuple[Tensor, int]:
    """The rhythm's integers on the CPU. From a GPU they are fetched only when they change, since that waits."""
    buffers = (rhythm.period, rhythm.on, rhythm.shift, rhythm.wrap)
    if rhythm.period.is_cpu:
        return torch.stack(buffers[:3]), int(rhythm.wrap)
    version = [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]
    if _host_copies.get(rhythm, (None,))[0] != version:
        # The buffers are kept so that their ids cannot be reused.
        _host_copies[rhythm] = version, buffers, (torch.stack(buffers[:3]).cpu(), int(rhythm.wrap))
    return _host_copies[rhythm][2]


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def gated_schedule(waves: Waves, start: int, steps: int, device: torch.device, skip_off: bool) -> Schedule:
    """The pairs that are on from step `start`; or, without `skip_off`, all pairs, flagged on or off."""
    rhythm = waves.rhythm()
    _check_size(steps, len(rhythm.period))
    on = rhythm.mask(steps, start)
    before = rhythm.at(start - 1) | (start == 0)
    return _build(on if skip_off else torch.ones_like(on), on, before, rhythm.period - rhythm.on, device)


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def dense_schedule(steps: int, features: tuple[int, ...], device: torch.device) -> Schedule:
    """Every neuron at every step."""
    size = math.prod(features)
    _check_size(steps, size)
    on = torch.ones(steps, size, dtype=torch.bool, device="cpu")
    return _build(on, on, on[0], torch.zeros(size, dtype=torch.long, device="cpu"), device)


def _check_size(steps: int, size: int) -> None:
    if steps * size >= 2**31:
        raise ValueError(f"steps × neurons must be below 2**31 in one call, got {steps} × {size}; use stream")


def _build(visited: Tensor, on: Tensor, on_before: Tensor, pause: Tensor, device: torch.device) -> Schedule:
    steps, size = visited.shape
    ever = visited.any(dim=0)
    lead = visited.byte().argmax(dim=0)
    tail = torch.where(ever, visited.flip(0).byte().argmax(dim=0), steps)
    bits = {
        Flag.ON: on,
        Flag.MAY_RESET: torch.cat([on_before[None], on[:-1]]),
        Flag.AFTER_PAUSE: torch.cat([torch.zeros_like(ever)[None], ~visited[:-1]]),
        Flag.FIRST: torch.zeros_like(on).scatter_(0, lead[None], True),
    }
    flags = functools.reduce(torch.bitwise_or, (value.byte() << bit.value for bit, value in bits.items()))
    counts = visited.sum(dim=1)
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
    neuron = torch.arange(size, dtype=torch.int32, device="cpu").masked_select(visited)
    tensors = starts, neuron, flags.masked_select(visited), torch.stack([lead, pause, tail])
    starts, neuron, flags, pauses = (tensor.to(device, non_blocking=True) for tensor in tensors)
    return Schedule(steps, size, starts, neuron, flags, pauses, int(counts.max()), int(visited.sum(dim=0).max()))
