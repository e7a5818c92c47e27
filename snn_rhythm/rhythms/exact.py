"""Whole numbers that survive being averaged along with a model's weights."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.support.private import NO_TORCH_FUNCTION, THIN_SUBCLASSES

_MOST_DRIFT = 0.1
_HALF_TYPES = (torch.bfloat16, torch.float16)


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
            other = self._whole(other)
        if self.shape != other.shape and (self.numel() == 0 or self.ndim == 0):
            self.resize_(other.shape)  # This copy of the model was made before the rhythm had its size.
        return super().copy_(other, non_blocking)

    def _whole(self, values: Tensor) -> Tensor:
        """Rounds, since an average of equal integers may fall just short of them and would be cut down."""
        rounded, eps = values.detach().round(), torch.finfo(values.dtype).eps
        if values.ndim == self.ndim == 0 and max(abs(float(rounded) - int(self)), _MOST_DRIFT) <= 4 * eps * int(self):
            return self  # A float cannot hold every seed.
        if not ((values.detach() - rounded).abs() <= _MOST_DRIFT).all():
            raise ValueError(
                "a rhythm counts whole steps, and these values are not whole numbers: round them first. If they are "
                "an average of models with different rhythms, gate those with the same seed and settings."
            )
        return rounded.long()

    # Averaging code writes through these two. Integers have no graph to be cut from.
    def detach(self) -> Tensor:
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        is_cast = values.is_floating_point() and not self.is_floating_point()
        self.set_((self._whole(values) if is_cast else values).to(self.dtype))  # type: ignore[call-overload]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.inference_mode(False):
            return Exact.of(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # A saved file needs no class of ours.


THIN_SUBCLASSES.append(Exact)


def for_state_dict(values: Tensor) -> Tensor:
    """Returns a float64 copy. Averages of integers would be cut down to integers."""
    return Exact.of(values.to("cpu").to(torch.float64, copy=True))


def add_spare_bytes(state: dict[str, Any], prefix: str, waves: Sequence[str]) -> None:
    """Adds the bytes that a cast of the state dict to 16 bits would cost the `waves` and the settings."""
    for name in waves:
        values = state[prefix + name]
        # A lone zero stands for "none", since it can be averaged with waves of any size.
        low = values % 256 if values.abs().max() >= 256 else values.new_zeros(())
        state[f"{prefix}{name}_low_byte"] = for_state_dict(low)
    settings = state[prefix + "settings"].tolist()
    packed = struct.pack(f"<{len(settings)}d", *settings)
    state[prefix + "settings_bytes"] = for_state_dict(torch.tensor(list(packed), device="cpu"))


def undo_cast(state: dict[str, Any], prefix: str, waves: Sequence[str]) -> None:
    """Takes the spare bytes out of a state dict, and with them repairs the values that a cast has rounded."""
    for name in waves:
        low, values = state.pop(f"{prefix}{name}_low_byte", None), state.get(prefix + name)
        if low is not None and values is not None and low.shape == values.shape and _is_narrow(values, low):
            wide = values.double()
            repaired = wide + (low.double() - wide + 128) % 256 - 128
            if _is_cast_of(values, repaired) and wide.abs().max() * torch.finfo(values.dtype).eps < 256:
                state[prefix + name] = repaired
    packed, settings = state.pop(prefix + "settings_bytes", None), state.get(prefix + "settings")
    if packed is not None and settings is not None and _is_narrow(settings, packed):
        numbers = struct.unpack(f"<{len(packed) // 8}d", bytes(packed.long().clamp(0, 255).tolist()))
        repaired = torch.tensor(numbers, dtype=torch.float64, device=settings.device)
        if _is_cast_of(settings, repaired):
            state[prefix + "settings"] = repaired


def _is_narrow(values: Tensor, spare: Tensor) -> bool:
    return values.is_floating_point() and values.dtype is not torch.float64 and not spare.is_meta


def _is_cast_of(values: Tensor, exact: Tensor) -> bool:
    """Returns whether `values` are `exact` but for rounding. Otherwise someone has edited or averaged them."""
    return any(torch.equal(exact.to(dtype).to(values.dtype), values) for dtype in (values.dtype, *_HALF_TYPES))


def from_state_dict(key: str, values: Tensor) -> Tensor:
    """Returns int64, from integers or from an average of equal ones."""
    if not values.is_floating_point():
        return values.long()
    if values.numel() and not values.abs().max() * torch.finfo(values.dtype).eps < 2:
        raise ValueError(
            f"{key} was cast to {values.dtype}, which cannot hold whole numbers this large, so the rhythm is lost. "
            "Cast the model, and leave the rhythms' entries of its state dict as they are."
        )
    if not ((values - values.round()).abs() <= _MOST_DRIFT).all():
        raise ValueError(
            f"{key} does not hold whole numbers. If this is an average of models with different rhythms, "
            "gate them all with the same seed and settings."
        )
    return values.round().long()
