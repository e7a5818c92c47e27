"""Whole numbers that survive being averaged along with a model's weights."""

from typing import Any

import torch
from torch import Tensor

from snn_rhythm.support.private import NO_TORCH_FUNCTION, THIN_SUBCLASSES

_MOST_DRIFT = 0.1


class Exact(Tensor):
    """A buffer, or a copy of one in a state dict, that moving averages and their first copy leave right."""

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def of(values: Tensor) -> Tensor:
        if type(values) is Tensor:
            values.__class__ = Exact
        return values

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if other.is_floating_point() and not self.is_floating_point():
            return self  # An average of equal integers, which may fall just short of them and be cut down.
        if self.shape != other.shape and (self.numel() == 0 or self.ndim == 0):
            self.resize_(other.shape)  # This copy of the model was made before the rhythm had its size.
        return super().copy_(other, non_blocking)

    # Averaging code writes through these two. Integers have no graph to be cut from.
    def detach(self) -> Tensor:
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        self.set_(values.to(self.dtype))  # type: ignore[call-overload]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.inference_mode(False):
            return Exact.of(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # A saved file needs no class of ours.


THIN_SUBCLASSES.append(Exact)


def for_state_dict(values: Tensor) -> Tensor:
    """A float64 copy. Averages of integers would be cut down to integers."""
    return Exact.of(values.to("cpu").to(torch.float64, copy=True))


def from_state_dict(key: str, values: Tensor) -> Tensor:
    """int64, from integers or from an average of equal ones."""
    if not values.is_floating_point():
        return values.long()
    if not ((values - values.round()).abs() <= _MOST_DRIFT).all():
        raise ValueError(
            f"{key} does not hold whole numbers. If this is an average of models with different rhythms, "
            "gate them all with the same seed and settings."
        )
    return values.round().long()
