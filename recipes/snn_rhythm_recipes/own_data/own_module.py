"""A user's own module, as a classifier of padded batches."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.models import pooled
from snn_rhythm_recipes.models.families import OwnModule
from snn_rhythm_recipes.settings.user_code import failure


def construct(code: Any, settings: OwnModule, shape: tuple[int, ...], classes: int) -> nn.Module:
    """A copy of a module, or a new one from its class. Two parameters without values get the inputs and `classes`."""
    if isinstance(code, nn.Module):
        if settings.arguments:
            raise RecipeError("model.arguments would have no effect: the module is already built")
        sr.reset(code)  # State that is part of a graph cannot be copied.
        return copy.deepcopy(code)
    if not callable(code):
        raise RecipeError(f"expected a module, its class or FILE.py:CLASS, got {code!r}")
    parameters = [each for each in inspect.signature(code).parameters.values() if each.default is each.empty]
    free = [
        p.name
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in settings.arguments
    ]
    if len(free) not in (0, 2):
        raise RecipeError(
            f"{settings.name} needs {', '.join(free)}. Two parameters are filled in, with the number of input features "
            f"or channels ({shape[0]}) and of classes ({classes}); give others as model.arguments.{free[-1]}=..."
        )
    try:
        module = code(**dict(zip(free, (shape[0], classes), strict=False)), **settings.arguments)
    except Exception as error:
        raise RecipeError(f"{settings.name} could not be built: {failure(error)}") from error
    if not isinstance(module, nn.Module):
        raise RecipeError(f"{settings.name} must give a torch.nn.Module, got {type(module).__name__}")
    return module


def lengths_of(x: Tensor, lengths: Tensor | None) -> Tensor:
    """None stands for a batch [T, B, ...] with no padding."""
    return torch.full(x.shape[1:2], len(x), device=x.device) if lengths is None else lengths


class OwnClassifier(nn.Module):
    """[T, B, ...] to logits [B, classes], by a `module` that gives logits, or outputs for each step.

    The module is shown padding only if it takes `lengths`, or is known not to look ahead. Otherwise the samples of
    each length run apart.
    """

    def __init__(self, module: nn.Module, settings: OwnModule, classes: int) -> None:
        super().__init__()
        self.module, self.settings, self.classes = module, settings, classes
        self.takes_lengths = list(inspect.signature(module.forward).parameters)[1:2] == ["lengths"]
        self.pooling, self.skip = settings.pooling, 0
        self.is_causal = False
        """Whether it gives an output for each step, which later steps do not change."""

    def arranged(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).contiguous() if self.settings.batch_first else x

    def arguments(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        """For the module's call."""
        return (self.arranged(x), lengths_of(x, lengths))[: 1 + self.takes_lengths]

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        lengths = lengths_of(x, lengths)
        if self.takes_lengths or self.is_causal:
            return self._logits(x, lengths)
        groups = (lengths == length for length in lengths.unique())
        parts = [self._logits(x[: int(lengths[group][0]), group], lengths[group]) for group in groups]
        return torch.cat(parts)[lengths.argsort(stable=True).argsort()]

    def outputs(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The module's own: [B, classes] or [steps, B, classes]."""
        sr.reset(self.module)
        y = self.module(*self.arguments(x, lengths))
        y = y[0] if isinstance(y, tuple) else y
        y = torch.stack(y, dim=int(self.settings.batch_first)) if isinstance(y, list) else y
        if isinstance(y, Tensor) and y.ndim in (2, 3):
            outputs = self.arranged(y) if y.ndim == 3 else y
            if outputs.shape[-2:] == (x.shape[1], self.classes):
                return outputs
        raise RecipeError(
            f"{self.settings.name} must give [batch, {self.classes} classes], or that for each step; for an input of "
            f"{list(self.arranged(x).shape)} it gave {list(y.shape) if isinstance(y, Tensor) else type(y).__name__}"
        )

    @torch.no_grad()
    def proves_causal(self, x: Tensor) -> bool:
        """Whether, in training, its first outputs stay the same when the rest of `x` changes or is cut off."""
        half, trial = len(x) // 2, copy.deepcopy(self).train()
        for part in trial.modules():
            if isinstance(part, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
                part.eval()
        changed = torch.cat([x[:half], 10 * x[half:].abs().max() * torch.randn_like(x[half:])])
        try:
            whole, other, cut = (trial.outputs(each) for each in (x, changed, x[:half]))
        except Exception:  # Such a module takes one length only.
            return False
        if whole.ndim != 3 or (len(whole), len(cut)) != (len(x), half) or torch.equal(whole, other):
            return False  # A silent module proves nothing.
        return all(torch.allclose(whole[:half], y[:half], atol=1e-5) for y in (other, cut))

    def _logits(self, x: Tensor, lengths: Tensor) -> Tensor:
        y = self.outputs(x, lengths)
        if y.ndim == 3 and len(y) != len(x) and (lengths != len(x)).any():
            raise RecipeError(f"{self.settings.name} takes lengths, so it must give logits, or an output for each step")
        return y if y.ndim == 2 else pooled(y, self.pooling, lengths if len(y) == len(x) else None, self.skip)
