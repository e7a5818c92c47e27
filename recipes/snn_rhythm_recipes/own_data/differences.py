"""A signal's recent past, laid beside each of its steps."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

_MOST_LAGS, _MOST_INPUTS, _WIDEST = 16, 128, 32


class Differences(nn.Module):
    """[T, B, F] to [T, B, F × (1 + lags)]: each step, and how far it lies from the steps that are `lags` before it.

    The weights after it can then form any filter over those steps, and a neuron that wakes learns what it slept
    through. Before its start a signal counts as constant.

    Args:
        lags: In rising order.
        deviations: The usual size of each difference, [lags × F].
    """

    deviations: Tensor

    def __init__(self, lags: Sequence[int], deviations: Sequence[float]) -> None:
        super().__init__()
        self.lags = list(lags)
        self.register_buffer("deviations", torch.tensor(deviations), persistent=False)

    @staticmethod
    def suited_to(samples: Iterable[Tensor], features: int, steps: int, count: int | None) -> dict[str, list] | None:
        """The arguments for these training samples, each [T, F], or None where there are to be no lags.

        The lags are spread evenly in their logarithm, up to half of the usual `steps`.
        """
        if count is None:
            count = min(_MOST_LAGS, _MOST_INPUTS // features) if features <= _WIDEST else 0
        if not count:
            return None
        lags = np.unique(np.geomspace(1, max(1, steps // 2), count).round().astype(int)).tolist()
        unscaled = Differences(lags, [1.0])
        squares = [unscaled(x[:, None])[:, 0, features:].square().mean(dim=0) for x in samples]
        deviations = torch.stack(squares).mean(dim=0).sqrt()
        return {"lags": lags, "deviations": torch.where(deviations > 1e-6, deviations, 1).tolist()}

    def forward(self, x: Tensor) -> Tensor:
        longest = self.lags[-1]
        past = torch.cat([x[:1].expand(longest, -1, -1), x])
        return self.beside(x, [past[longest - lag : len(past) - lag] for lag in self.lags])

    def beside(self, x: Tensor, earlier: list[Tensor]) -> Tensor:
        """`x`, and its scaled difference from each of the `earlier` steps."""
        return torch.cat([x, torch.cat([x - each for each in earlier], dim=-1) / self.deviations], dim=-1)

    def extra_repr(self) -> str:
        return f"lags={self.lags}"


class DifferencesStep(nn.Module):
    """One step of `Differences`, called as `sr.Step` is. Its state is the past, [B, lag, F], the newest first."""

    def __init__(self, differences: Differences) -> None:
        super().__init__()
        self.differences = differences

    def initial_state(self, x: Tensor) -> tuple[Tensor, ...]:
        return torch.zeros((), dtype=torch.long), x.new_zeros(len(x), self.differences.lags[-1], x.shape[1])

    def forward(self, x: Tensor, t: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        past = torch.where(t == 0, x[:, None], past)
        y = self.differences.beside(x, [past[:, lag - 1] for lag in self.differences.lags])
        return y, t + 1, torch.cat([x[:, None], past], dim=1)[:, :-1]
