"""The sides of a comparison: a run, or the seeds of one, and its control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.report.spread import Spread
from snn_rhythm_recipes.report.subject import Subject
from snn_rhythm_recipes.support.progress import progress
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.run_folder import differences, read_json

SpreadCurves = dict[str, dict[float, Spread]]


@dataclass
class Contender:
    name: str
    path: Path
    seeds: list[Subject]

    @property
    def task(self) -> Task:
        return self.seeds[0].task

    def spread(self, measure: Callable[[Subject], float]) -> Spread:
        return Spread.of([measure(each) for each in self.seeds])

    def result(self, split: str) -> Spread | None:
        values = [each.result[split] for each in self.seeds]
        return None if None in values else self._scores(values, self.seeds[0].scored_samples(split))

    def clean_score(self) -> Spread:
        return self._scores([each.clean_score for each in self.seeds], self.seeds[0].batch[0].shape[1])

    def robustness(self, source: "Contender | None" = None) -> SpreadCurves:
        """As `Subject.robustness`. Each seed meets the attacks on the `source`'s seed in the same place."""
        curves = [
            each.robustness(source.seeds[index % len(source.seeds)] if source else None)
            for index, each in enumerate(progress(self.seeds, f"perturbing the {self.name}", "seed"))
        ]
        samples = self.seeds[0].batch[0].shape[1]
        return {
            kind: {level: self._scores([each[kind][level] for each in curves], samples) for level in levels}
            for kind, levels in curves[0].items()
        }

    def _scores(self, values: Sequence[float], samples: int | None) -> Spread:
        return Spread.of(values, samples if self.task.is_share else None)


def open_sides(paths: Sequence[Path], data: Path | None, samples: int, code: Any) -> list[Contender]:
    """Each path is a run, or a folder of `--seeds`. A control comes second, whatever the order of `paths`."""
    sides = [Contender("", path, [Subject.open(run, data, samples, code) for run in _runs(path)]) for path in paths]
    sides.sort(key=lambda side: side.task.config.control)
    if len({(each.task.config.task, each.data["validation"]) for side in sides for each in side.seeds}) > 1:
        raise RecipeError(f"{' and '.join(map(str, paths))} are not runs of one task with the same validation data")
    if len({each.batch[0].shape for side in sides for each in side.seeds}) > 1:
        raise RecipeError(f"{' and '.join(map(str, paths))} encode their data in different ways")
    names = [side.task.config.side for side in sides]
    for number, (side, name) in enumerate(zip(sides, names, strict=True), 1):
        side.name = f"{name} {number}" if names.count(name) > 1 else name
    return sides


def confounds(sides: Sequence[Contender]) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting, other than the gate, in which the sides differ."""
    found = differences(sides[0].task.config, sides[-1].task.config)
    return {key: values for key, values in found.items() if key not in ("control", "test")}


def _runs(path: Path) -> list[Path]:
    summary = path / "summary.json"
    return [path / f"seed-{seed}" for seed in read_json(summary)["seeds"]] if summary.exists() else [path]
