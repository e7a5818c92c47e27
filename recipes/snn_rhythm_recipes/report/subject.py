"""The analyses of one run, on validation samples."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn_rhythm import analysis
from snn_rhythm.analysis.instrument import working_copy
from snn_rhythm_recipes.data.splits import Batch, Split, fingerprints, loader
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Answers, Task
from snn_rhythm_recipes.training.evaluation import load, mean_scores, open_run
from snn_rhythm_recipes.training.run_folder import RunFolder

# Counting and gradients keep every step's tensors, so they take fewer samples.
TRACED_SAMPLES = 32
ATTACKS = ("fgsm", "pgd")
ADDED_TO_INPUT = ("gaussian", *ATTACKS)
PERCENT_PER_LEVEL = 2.5
"""Of the input's standard deviation: what takes the place of a 255th where the input is no image."""

Curves = dict[str, dict[float, float]]
"""For each kind of perturbation, the score at each level."""


@dataclass
class Subject:
    """A finished run and a batch of its validation data."""

    folder: RunFolder
    task: Task
    model: nn.Module
    data: dict[str, str]
    """The splits' fingerprints."""
    batch: Batch
    few: Batch
    validation: Split

    @classmethod
    def open(cls, path: Path, data: Path | None, samples: int, code: Any) -> "Subject":
        task, splits = open_run(path, data, code)
        if not RunFolder(path).is_finished:
            raise RecipeError(f"{path} is unfinished; to carry on with it: snn-rhythm resume {path}")
        split = splits["validation"]
        chosen = np.random.default_rng(0).permutation(len(split))[: min(samples, split.batch_size or samples)]
        batch, few = (split.batch(part, np.random.default_rng(0)) for part in (chosen, chosen[:TRACED_SAMPLES]))
        return cls(RunFolder(path), task, load(path, code=code), fingerprints(splits), batch, task.unpadded(few), split)

    @cached_property
    def result(self) -> dict[str, Any]:
        return self.folder.read_result()

    @cached_property
    def activity(self) -> Any:
        return analysis.activity(self.model, self.few[0])

    @cached_property
    def clean_score(self) -> float:
        with torch.no_grad():
            return self._score(working_copy(self.model), self.batch[0])

    @cached_property
    def answers(self) -> Answers | None:
        """Over the whole validation set, if the task gives any."""
        parts = []
        for batch in loader(self.validation, self.task.config):
            with torch.no_grad():
                if (part := self.task.answers(self.model, batch)) is None:
                    return None
            parts.append(part)
        given, truth = (np.concatenate([part[at] for part in parts]) for at in (0, 1))  # type: ignore[type-var]
        return parts[0]._replace(given=given, truth=truth)

    @cached_property
    def gradient_flow(self) -> Tensor:
        """Into the first layer, [T], from the outputs of the last tenth of the steps alone."""
        model: Any = working_copy(self.model)
        has_one_class = hasattr(model, "unpool") and self.few[1].ndim == 1
        if hasattr(model, "unpool"):
            model.unpool()

        def loss(y: Tensor) -> Tensor:
            y = y[len(y) * 9 // 10 :] if y.ndim > 2 else y[None]
            return nn.functional.cross_entropy(y.mean(dim=0), self.few[1]) if has_one_class else y.square().mean()

        flow = analysis.gradient_flow(model, self.few[0], loss)
        return next(iter(flow.values())).detach()

    @property
    def gradient_reach(self) -> int:
        """How many steps before the end the gradient is last above a hundredth of its peak."""
        above = (self.gradient_flow > self.gradient_flow.max() / 100).nonzero()
        return len(self.gradient_flow) - int(above[0]) if len(above) else 0

    def scored_samples(self, split: str) -> int | None:
        """How many the run's own score rests on, if its result says."""
        count, batches = self.result.get("samples", {}).get(split), self.task.config.limit_batches
        return count and min(count, batches * self.task.config.batch_size if batches else count)

    def robustness(self, source: "Subject | None" = None) -> Curves:
        """Under every perturbation or, given a `source`, under the attacks that were computed on that."""
        x, kinds = self.batch[0], analysis.LEVELS if source is None else ATTACKS
        is_real = x.is_floating_point()  # Word numbers can take no noise.
        # The analysis counts in 255ths of the range 0 to 1, so other input is scaled for it, and back for the model.
        scale = 1 if self.task.has_pixels or not is_real else 2.55 * PERCENT_PER_LEVEL * (float(self.few[0].std()) or 1)
        return analysis.robustness(
            self.model,
            x / scale if is_real else x,
            levels={kind: analysis.LEVELS[kind] for kind in kinds if is_real or kind not in ADDED_TO_INPUT},
            source=source.model if source else None,
            score=lambda model, x: self._score(model, x * scale),
            loss=lambda model, x: self.task.loss(model, (x * scale, *self.batch[1:])),
            bounds=(0.0, 1.0 if self.task.has_pixels else math.inf) if x.min() >= 0 else None,
        )

    def _score(self, model: nn.Module, x: Tensor) -> float:
        batch = (x, *self.batch[1:])
        return mean_scores(self.task, lambda own: self.task.score(model, own), [batch], x.device)[self.task.metric]
