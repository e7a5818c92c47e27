"""What a network is to give: its loss, its metric, and the trivial answer that it must beat."""

from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.task import Scores

NO_LABEL = -100
"""Marks a step that does not count, as in PyTorch's losses. Among values, NaN does."""
_FEW_CLASSES = 20


def are_classes(numbers: Collection[float], is_named_so: bool) -> bool:
    """Numbers are classes if two of these hold: they are whole, they are few, and their source calls them so."""
    return all(float(each).is_integer() for each in numbers) + (len(numbers) <= _FEW_CLASSES) + is_named_so >= 2


class Target(Section):
    """It is plain data, and is kept in the run's folder.

    A batch's truth is [B] or [B, T] for classes, and [B, outputs] or [B, T, outputs] for values, which are scaled.
    """

    kind: Literal["classes", "values"] = "classes"
    per_step: bool = False
    horizon: PositiveInt | None = None
    """A forecast gives, at each step, the change from that step to each of so many next ones: [horizon × names]."""
    names: tuple[str, ...] = ()
    """Of the values."""
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    """Of each output over the training set. A forecast's mean is zero."""

    def __str__(self) -> str:
        names = ", ".join(self.names[:12]) + ", ..." * (len(self.names) > 12)
        if self.horizon:
            return f"a forecast of {names}, up to {self.horizon} step{'s' * (self.horizon > 1)} ahead"
        what = "a class" if self.kind == "classes" else f"values ({names})"
        return f"{what} for each {'step' if self.per_step else 'sample'}"

    @property
    def metric(self) -> str:
        return "accuracy" if self.kind == "classes" else "rmse"

    @property
    def baseline(self) -> str:
        """The trivial answer. For values it is an output of zero."""
        return "the commonest class" if self.kind == "classes" else "the last value" if self.horizon else "the mean"

    def exported(self) -> dict[str, Any]:
        """What an exported file says about its output."""
        formula = "y * `deviation` + `mean`" if self.kind == "values" else "logits"
        formula += ", as [horizon, names], is the change from this step's value" * bool(self.horizon)
        return self.model_dump() | {"description": f"{self}: {formula}"}

    def changes(self, y: np.ndarray, steps: int) -> np.ndarray:
        """A series [steps or more, names] as a forecast's targets, [steps, horizon × names]."""
        horizon = self.horizon or 0
        y = np.pad(y, ((0, steps + horizon - len(y)), (0, 0)), constant_values=np.nan)
        future = y[np.arange(steps)[:, None] + np.arange(1, horizon + 1)]
        return (future - y[:steps, None]).reshape(steps, -1)

    def scaled(self, y: np.ndarray) -> Tensor:
        """A sample's truth as a batch holds it."""
        if self.kind == "classes":
            return torch.as_tensor(y, dtype=torch.long)
        return torch.from_numpy((y - self.mean) / self.deviation).float()

    def decoded(self, outputs: Tensor) -> np.ndarray:
        """[..., outputs] in the values' own units, as float64. For a forecast these are changes."""
        return outputs.detach().cpu().double().numpy() * self.deviation + self.mean

    def counted(self, outputs: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """A row of outputs and of truth for each sample, or for each step that has any truth."""
        if not self.per_step:
            return outputs, truth
        counts = truth != NO_LABEL if self.kind == "classes" else ~truth.isnan().all(dim=-1)
        return outputs.transpose(0, 1)[counts], truth[counts]

    def loss(self, outputs: Tensor, truth: Tensor, smoothing: float) -> Tensor:
        outputs, truth = self.counted(outputs, truth)
        if not len(truth):
            return outputs.sum()
        if self.kind == "classes":
            return F.cross_entropy(outputs, truth, label_smoothing=smoothing)
        return _errors(outputs, truth).square().sum() / truth.isfinite().sum().clamp(min=1)

    def score(self, outputs: Tensor, truth: Tensor) -> Scores:
        outputs, truth = self.counted(outputs, truth)
        if self.kind == "classes":
            return {
                "accuracy": ((outputs.argmax(dim=1) == truth).sum(), len(truth)),
                "loss": (F.cross_entropy(outputs, truth, reduction="sum"), len(truth)),
            }
        errors, count = _errors(outputs, truth), truth.isfinite().sum()
        in_units = errors.double() * errors.new_tensor(self.deviation, dtype=torch.double)
        sums = {"rmse": in_units.square(), "mae": in_units.abs(), "loss": errors.square()}
        return {name: (terms.sum(), count) for name, terms in sums.items()}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {name: value**0.5 if name == "rmse" else value for name, value in means.items()}


def _errors(outputs: Tensor, truth: Tensor) -> Tensor:
    return torch.where(truth.isnan(), 0, outputs - truth.nan_to_num())
