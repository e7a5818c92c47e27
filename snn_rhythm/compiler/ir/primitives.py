"""The functions in a graph that are not PyTorch's own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn_rhythm import clock
from snn_rhythm.adapter import Adapter, Gated, State
from snn_rhythm.conventions.gated_step import gated_step


@dataclass(frozen=True, eq=False)
class NeuronStep:
    """`(x, start, offset, *state)` to the output and the new state, at step `start + offset`."""

    neuron: Any
    adapter: Adapter
    variables: tuple[str, ...]
    output_variable: str | None
    """The variable that is also the output. If there is none, the output comes first among the results."""
    __name__ = "neuron"

    @property
    def results(self) -> tuple[str | None, ...]:
        return self.variables if self.output_variable else (None, *self.variables)

    def __call__(self, x: Tensor, start: int | Tensor, offset: int, *values: Any) -> tuple[Tensor, ...]:
        old = dict(zip(self.variables, values, strict=True))
        output, state = advance(self.neuron, self.adapter, x, old, start + offset)
        return tuple(output if name is None else state[name] for name in self.results)


def advance(neuron: Any, adapter: Adapter, x: Tensor, old: State, t: int | Tensor) -> tuple[Tensor, State]:
    """Step `t` of a gated or bare neuron, as a pure function."""
    if not isinstance(neuron, Gated):
        return adapter.step(neuron, x, old, None)
    phase = neuron.phase_at(t, old)
    return gated_step(neuron, x, old, t, phase, *adapter.step(neuron, x, old, phase))


def cut(source: Tensor, axis: int, start: int, steps: int, index: tuple[Any, ...]) -> Tensor:
    """Steps along `axis`, as a view with time first. `index` is applied to each step."""
    return source.narrow(axis, start, steps).movedim(axis, 0)[(slice(None), *index)]


def laid_out(sequence: Tensor, axis: int) -> Tensor:
    """With time on `axis`."""
    return sequence.movedim(0, axis).contiguous()


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for a tensor of which only the form matters."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def step_of(tensor: Tensor) -> int:
    return int(clock.step_of([tensor]))


def stamped(tensor: Tensor, start: int, offset: int) -> Tensor:
    return clock.stamp(tensor, clock.now(None, start + offset))
