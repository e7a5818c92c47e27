"""The values that flow through a graph."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor or, with no `dtype`, any other object. The `shape` of a sequence is that of one step."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device = _CPU
    requires_grad: bool = False
    is_sequence: bool = False

    @classmethod
    def like(cls, model: "Tensor | Value", **changes: Any) -> "Value":
        """Return a new value with the form of `model`, but for the `changes`."""
        is_sequence = isinstance(model, Value) and model.is_sequence
        value = cls(tuple(model.shape), model.dtype, model.device, model.requires_grad, is_sequence)
        return dataclasses.replace(value, **changes) if changes else value

    @property
    def form(self) -> tuple[Any, ...]:
        """The shape, the type and the device."""
        return self.shape, self.dtype, self.device

    @property
    def is_float(self) -> bool:
        """Whether it is a tensor of real numbers."""
        return self.dtype is not None and self.dtype.is_floating_point

    def zeros(self) -> Tensor:
        """Return zeros that can stand in for one step of it. They are no leaf, and so can be edited in place."""
        with torch.enable_grad():
            return torch.zeros(
                self.shape, dtype=self.dtype, device=self.device, requires_grad=self.requires_grad
            ).clone()


@dataclass(frozen=True)
class Carried:
    """A loop-carried value: the step before in `sequence` or, at the first step, `initial`."""

    sequence: Value
    initial: Value


Operand = Value | Carried
Env = dict[Value, Any]
"""What each value is in one run. A sequence is a tensor with time first."""


def is_varying(operand: Any) -> bool:
    """Return whether an argument of a node in a loop changes from step to step."""
    return isinstance(operand, Carried) or (isinstance(operand, Value) and operand.is_sequence)


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros that take no memory, to stand for a tensor of which only the form matters."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)
