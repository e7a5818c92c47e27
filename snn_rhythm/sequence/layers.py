"""Layers that change how `Sequential` runs."""

from typing import get_args

import torch
from torch import Tensor, nn

from snn_rhythm.gating.registry import adapter_for
from snn_rhythm.sequence.reduction import Pooling, over_time


class StateOf(nn.Module):
    """In a `Sequential`, passes on a neuron's state variable, such as `"mem"`, in place of its spikes.

    With several names, as in `StateOf(lif, "spk", "mem")`, it gives a tuple, and so must be the last layer or come
    just before a `Pool`. `"spk"` names the output of any neuron.
    """

    def __init__(self, neuron: nn.Module, variable: str, *more: str) -> None:
        super().__init__()
        adapter_for(neuron)
        self.neuron, self.variable, self.more = neuron, variable, more

    @property
    def variables(self) -> tuple[str, ...]:
        return self.variable, *vars(self).get("more", ())

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.variables))


class FoldTime(nn.Module):
    """Calls a stateless layer once for the whole sequence, with time folded into the batch: [T, B, ...] in and out.

    A `BatchNorm` then takes its statistics over all steps, where by itself it would take them per step.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, is_real: Tensor | None = None) -> Tensor:
        """Where `is_real`, bool [T, B], is false, the layer does not see the step, and the result is zero."""
        if is_real is None:
            return self.layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        y = self.layer(x[is_real])
        return y.new_zeros(*x.shape[:2], *y.shape[1:]).index_put((is_real,), y)


class Pool(nn.Module):
    """Reduces over time: [T, B, ...] to [B, ...]. In a `Sequential` it is fused, so the sequence is never stored.

    Args:
        kind: "mean", "sum", "max" or "last". A maximum's gradient goes to the first step that reaches it.
    """

    def __init__(self, kind: Pooling = "mean") -> None:
        super().__init__()
        if kind not in get_args(Pooling):
            raise ValueError(f"kind must be one of {get_args(Pooling)}, got {kind!r}")
        self.kind = kind

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With `lengths`, [B], each sample is pooled over its own steps."""
        return over_time(x, self.kind, None if lengths is None else self.weights(lengths, len(x)))

    def weights(self, lengths: Tensor, steps: int) -> Tensor:
        """float32 [T, B, 1]: how much each step of each sample counts."""
        is_real = within(lengths, steps)
        counts = is_real & ~within(lengths - 1, steps) if self.kind == "last" else is_real
        return (counts / lengths if self.kind == "mean" else counts).float()[..., None]

    def extra_repr(self) -> str:
        return repr(self.kind)


def within(lengths: Tensor, steps: int) -> Tensor:
    """bool [T, B]: the steps that are not padding."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths
