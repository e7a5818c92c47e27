"""A user's own module, as a network for padded batches."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.models import pooling
from snn_rhythm_recipes.models.families import OwnModule
from snn_rhythm_recipes.own_data.targets import Target
from snn_rhythm_recipes.settings.user_code import failure
from snn_rhythm_recipes.support.seeding import seeded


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
            f"or channels ({shape[0]}) and of outputs ({classes}); give others as model.arguments.{free[-1]}=..."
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


class OwnNetwork(nn.Module):
    """[T, B, ...] to [B, outputs], by a `module` that gives that, or outputs for each step.

    Where the target has a value or a class for each step, it gives [T, B, outputs]. The module is shown padding only
    if it takes `lengths`, or is known not to look ahead. Otherwise the samples of each length run apart.
    """

    def __init__(self, module: nn.Module, settings: OwnModule, size: int, target: Target) -> None:
        super().__init__()
        self.module, self.settings, self.size, self.target = module, settings, size, target
        self.takes_lengths = list(inspect.signature(module.forward).parameters)[1:2] == ["lengths"]
        self.pool = None if target.per_step else pooling(settings.pooling)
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
            return self._answers(x, lengths)
        groups = (lengths == length for length in lengths.unique())
        parts = [self._answers(x[: int(lengths[group][0]), group], lengths[group]) for group in groups]
        if self.target.per_step:
            parts = [nn.functional.pad(y, (0, 0, 0, 0, 0, len(x) - len(y))) for y in parts]
        return torch.cat(parts, dim=-2)[..., lengths.argsort(stable=True).argsort(), :]

    def unpool(self) -> None:
        """From now on it gives the outputs of each step, if the module does."""
        self.pool = None

    def outputs(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The module's own: [B, outputs] or [steps, B, outputs]."""
        sr.reset(self.module)
        y = self.module(*self.arguments(x, lengths))
        y = y[0] if isinstance(y, tuple) else y
        y = torch.stack(y, dim=int(self.settings.batch_first)) if isinstance(y, list) else y
        if isinstance(y, Tensor) and y.ndim in (2, 3):
            outputs = self.arranged(y) if y.ndim == 3 else y
            wanted = (len(x), x.shape[1], self.size)[not self.target.per_step :]
            if outputs.shape[-len(wanted) :] == wanted:
                return outputs
        what = f"[batch, {self.size} {self.target.kind}]{',' if self.target.per_step else ', or that'} for each step"
        raise RecipeError(
            f"{self.settings.name} must give {what}; for an input of {list(self.arranged(x).shape)} "
            f"it gave {list(y.shape) if isinstance(y, Tensor) else type(y).__name__}"
        )

    def try_out(self, x: Tensor, config: Config) -> bool:
        """Raises unless the module suits the data and the settings. Returns whether it has proved to be causal."""
        name = self.settings.name
        try:
            with torch.no_grad():
                y = self.eval().outputs(x)
        except RecipeError:
            raise
        except Exception as error:
            axes = "batch, steps" if self.settings.batch_first else "steps, batch"
            raise RecipeError(
                f"{name} failed on an input of [{axes}, ...] = {list(self.arranged(x).shape)}, with {failure(error)}"
            ) from error
        if y.ndim == 2:
            config.refuse("model.pooling", f"{name} gives logits, not outputs for each step")
        sr.reset(self.train())
        looks_ahead = self._looks_ahead(x)
        if looks_ahead and self.target.horizon:
            raise RecipeError(
                f"{name} cannot forecast: its output at a step depends on later steps, which it would see"
            )
        return looks_ahead is False

    @torch.no_grad()
    def _looks_ahead(self, x: Tensor) -> bool | None:
        """Whether, in training, its first outputs follow a change or a cut in the rest of `x`. None if that is open."""
        half, trial = len(x) // 2, copy.deepcopy(self).train()
        for part in trial.modules():
            if isinstance(part, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
                part.eval()

        def outputs(x: Tensor) -> Tensor:
            with seeded(0):  # So that the module's own noise is not taken for an effect.
                return trial.outputs(x)

        whole, other = (
            outputs(x),
            outputs(torch.cat([x[:half], 10 * x[half:].abs().max() * torch.randn_like(x[half:])])),
        )
        if whole.ndim != 3 or len(whole) != len(x) or torch.equal(whole, other):
            return None  # A silent module proves nothing.
        if not torch.allclose(whole[:half], other[:half], atol=1e-5):
            return True
        try:
            cut = outputs(x[:half])
        except Exception:  # Such a module takes one length only.
            return None
        return False if len(cut) == half and torch.allclose(whole[:half], cut, atol=1e-5) else None

    def _answers(self, x: Tensor, lengths: Tensor) -> Tensor:
        y = self.outputs(x, lengths)
        if y.ndim == 3 and len(y) != len(x) and (lengths != len(x)).any():
            raise RecipeError(f"{self.settings.name} takes lengths, so it must give logits, or an output for each step")
        return y if y.ndim == 2 or self.pool is None else self.pool(y, lengths if len(y) == len(x) else None)
