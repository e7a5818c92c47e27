"""The analyses of one run, on validation samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm import analysis
from snn_rhythm.analysis.instrument import working_copy
from snn_rhythm_recipes.data.splits import Batch
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.evaluation import load, open_run
from snn_rhythm_recipes.training.run_folder import RunFolder

# Counting and gradients keep every step's tensors, so they take fewer samples.
TRACED_SAMPLES = 32
ATTACKS = {kind: analysis.LEVELS[kind] for kind in ("fgsm", "pgd")}


@dataclass
class Subject:
    """A finished run and a batch of its validation data."""

    name: str
    path: Path
    task: Task
    model: nn.Module
    result: dict[str, Any]
    batch: Batch
    few: Batch

    @classmethod
    def open(cls, name: str, path: Path, data: Path | None, samples: int, code: Any) -> "Subject":
        task, splits = open_run(path, data, code)
        if not RunFolder(path).is_finished:
            raise RecipeError(f"{path} is unfinished; to carry on with it: snn-rhythm resume {path}")
        split = splits["validation"]
        chosen = np.random.default_rng(0).permutation(len(split))[: min(samples, split.batch_size or samples)]
        batch, few = (split.batch(part, np.random.default_rng(0)) for part in (chosen, chosen[:TRACED_SAMPLES]))
        return cls(name, path, task, load(path, code=code), RunFolder(path).read_result(), batch, task.unpadded(few))

    def score(self, model: nn.Module, x: Tensor) -> float:
        scores = self.task.score(model, (x, *self.batch[1:]))
        means = {name: float(total) / float(count) for name, (total, count) in scores.items()}
        return self.task.summarise(means)[self.task.metric]

    def robustness(self, source: "Subject | None" = None) -> dict[str, dict[float, float]]:
        """Under every perturbation or, given a `source`, under the attacks that were computed on that."""
        x, levels = self.batch[0], analysis.LEVELS if source is None else ATTACKS
        if not x.is_floating_point():  # Word numbers can take no noise.
            levels = {kind: each for kind, each in levels.items() if kind not in ("gaussian", *ATTACKS)}
        return analysis.robustness(
            self.model,
            x,
            levels=levels,
            source=source.model if source else None,
            score=self.score,
            loss=lambda model, x: self.task.loss(model, (x, *self.batch[1:])),
            bounds=(0.0, 1.0) if x.min() >= 0 and x.max() <= 1 else None,
        )

    def gradient_flow(self) -> Tensor:
        """Into the first layer, [T], from the outputs of the last tenth of the steps alone."""
        model: Any = working_copy(self.model)
        if hasattr(model, "pooling"):
            model.pooling, model.skip = "mean", len(self.few[0]) * 9 // 10
            flow = analysis.gradient_flow(
                model, self.few[0], lambda logits: nn.functional.cross_entropy(logits, self.few[1])
            )
        else:
            flow = analysis.gradient_flow(model, self.few[0], lambda y: y[len(y) * 9 // 10 :].square().mean())
        return next(iter(flow.values())).detach()

    def first_rhythm(self) -> sr.Rhythm:
        return next(module for module in self.model.modules() if isinstance(module, sr.Rhythm))
