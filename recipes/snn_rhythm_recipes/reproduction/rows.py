"""The scores of a reproduction's finished runs, beside the published ones."""

import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.reproduction.paper import EXPERIMENTS, Published
from snn_rhythm_recipes.reproduction.runs import is_always_on, paper_config
from snn_rhythm_recipes.task import task_class
from snn_rhythm_recipes.training.run_folder import RunFolder, differences

_NO_CHANGE_OF_METHOD = {"seed", "control", "epochs", "devices", "nodes"}


class Side(NamedTuple):
    """The test scores of the seeds, with the rhythm or without."""

    mean: float
    deviation: float | None
    seeds: int
    seconds_per_epoch: float


class Row(NamedTuple):
    task: str
    family: str
    measure: str
    is_share: bool
    epochs: int
    rhythm: Side | None
    control: Side | None
    published: Published
    note: str


def finished_rows(out: Path) -> list[Row]:
    """A row for each task, family and number of epochs that has a finished run in `out`, in the paper's order."""
    rows = []
    for task, experiment in EXPERIMENTS.items():
        for family in experiment.families:
            by_epochs = defaultdict(list)
            for path in sorted((out / task / family).glob("*/seed-*/result.json")):
                config = (folder := RunFolder(path.parent)).read_config()
                by_epochs[config.epochs].append((config, folder.read_result()))
            rows += [_row(by_epochs[epochs]) for epochs in sorted(by_epochs, reverse=True)]
    return rows


def _row(runs: list[tuple[Config, dict]]) -> Row:
    config, result = runs[0]
    task, family, experiment = config.task, config.model.family, EXPERIMENTS[config.task]
    measure, paper = experiment.measure or result["metric"], paper_config(task, family)
    changed = sorted({key for each, _ in runs for key in differences(paper, each)} - _NO_CHANGE_OF_METHOD)
    is_whole = all(sum(each["samples"].values()) >= experiment.samples for _, each in runs)
    diverged = Counter(own.side for own, each in runs if each.get("diverged"))
    notes = {
        f"other settings: {', '.join(changed)}": bool(changed),
        "not the whole dataset": not is_whole,
        "always on, so it is its own control": is_always_on(config),
        "seeds that diverged: " + ", ".join(f"{count} {side}" for side, count in diverged.items()): bool(diverged),
    }
    is_comparable = is_whole and not changed and config.epochs == paper.epochs
    rhythm, control = (
        _side([each for _, each in runs if each["control"] is is_control], measure) for is_control in (False, True)
    )
    published = experiment.families[family] if is_comparable else Published()
    note = "; ".join(text for text, applies in notes.items() if applies)
    return Row(
        task, family, measure, task_class(task)(config).is_share, config.epochs, rhythm, control, published, note
    )


def _side(results: list[dict], measure: str) -> Side | None:
    if not results:
        return None
    scores = [each["measures"]["test"][measure] for each in results]
    seconds = statistics.fmean(each["seconds"] / each["epochs"] for each in results)
    return Side(statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else None, len(scores), seconds)
