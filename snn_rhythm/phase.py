"""The gate at one step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support import private

_BLOCK = 32
_MOST_STEPS_KEPT, _MOST_ENTRIES_KEPT = 2048, 1 << 22


class Phase(NamedTuple):
    """Tensors that broadcast against the state."""

    on: Tensor
    """It says which neurons are on. On the CPU, one from a `PhaseTable` has the same as floats in its `share`."""
    may_reset: Tensor | None
    """Under `reset_on_wake=False`, false where a neuron has just woken and skips its delayed reset. Else None."""
    is_open: bool = False
    """Every neuron is on at every step."""
    was_on: Tensor | None = None
    """It is true where the neuron was on at the step before, and everywhere at step 0. None stands for false."""

    def wake(self, reset: Tensor) -> Tensor:
        """Returns what is paid of a delayed reset."""
        return reset if self.may_reset is None else torch.where(self.may_reset, reset, 0)


def phase_of(
    rhythm: Rhythm, t: int | Tensor, shape: tuple[int, ...], reset_on_wake: bool, device: torch.device
) -> Phase:
    """Returns the gate at step `t`, with the waves in `shape`. Steps [T, 1, ...] take a `shape` that starts with T.

    The rhythm may be on another `device`: a neuron with no tensor of its own cannot tell `gate` where it runs.
    """
    was_on = (rhythm.at(t - 1) | (t == 0)).view(shape).to(device)
    return Phase(rhythm.at(t).view(shape).to(device), None if reset_on_wake else was_on, False, was_on)


class PhaseTable:
    """A layer's recent phases. Computing one takes about as long as a small layer's whole step."""

    def __init__(self) -> None:
        self._kept: tuple[Any, Any, dict[int, Phase]] = (None, None, {})
        self.notes: dict[Any, Any] = {}
        """These hold what else the gate has found out about its neuron. They are neither saved nor copied."""

    def at(self, rhythm: Rhythm, t: int, features: tuple[int, ...], reset_on_wake: bool, device: torch.device) -> Phase:
        """Returns the gate at step `t`, for a layer of shape `features`."""
        kept, _, phases = self._kept
        if t in phases and kept == (rhythm.version(), features, reset_on_wake, device):
            return phases[t]
        shape = rhythm.fit(features)
        key = rhythm.version(), features, reset_on_wake, device
        if kept != key or len(phases) >= min(_MOST_STEPS_KEPT, _MOST_ENTRIES_KEPT // rhythm.period.numel()):
            phases = {}
        with torch.inference_mode(False):
            steps = torch.arange(t, t + _BLOCK, device=rhythm.period.device).view(-1, *[1] * rhythm.period.ndim)
            block: Any = phase_of(rhythm, steps, (_BLOCK, *shape), reset_on_wake, device)
            is_open = rhythm.is_always_on
            for step, (on, was_on) in enumerate(zip(block.on, block.was_on, strict=True), t):
                phases[step] = Phase(on, None if reset_on_wake else was_on, is_open, was_on)
            if device.type == "cpu":
                for step, share in enumerate(block.on.float(), t):
                    phases[step].on.share = share  # type: ignore[attr-defined]
        # The buffers are kept so that their ids, which are part of the version, cannot be reused.
        self._kept = key, list(private.buffers_of(rhythm).values()), phases
        return phases[t]

    def __reduce__(self) -> tuple[Any, ...]:
        return PhaseTable, ()  # Copies and files start empty.
