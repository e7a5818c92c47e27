"""Loading a run's network, and scoring networks on a split."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.data.files import MissingDataError
from snn_rhythm_recipes.data.splits import Batch, Split, fingerprints, loader
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.user_code import adopt
from snn_rhythm_recipes.support.seeding import seeded
from snn_rhythm_recipes.task import Scores, Supplied, Task, task_class
from snn_rhythm_recipes.training.run_folder import RunFolder, load_weights


def load(run: str | Path, *, code: Any = None) -> nn.Module:
    """The best network of a run, on the CPU and in evaluation mode. It needs no data.

    A run of your own module or task needs its `code`: the class, or `"file.py:Class"`.
    """
    return open_model(RunFolder(Path(run)), code)[1]


def evaluate(run: str | Path, *, data: Any = None, device: str = "auto", code: Any = None) -> dict[str, Any]:
    """The scores of a run's best network.

    `data` is the dataset's folder, if it has moved, or the datasets that `train` was given. `code` is as for `load`.
    """
    task, splits = open_run(Path(run), data, code)
    model = load(run, code=code).to(pick_device(device))
    return scores_of(task, model, splits, ("validation", "test"))


def reopen(folder: RunFolder, data: Any, code: Any) -> tuple[Config, Supplied]:
    """A run's config, with the user's `data` and `code`."""
    is_folder = isinstance(data, str | Path)
    supplied = adopt(code, folder.task_name(), None if is_folder else data)
    config = folder.read_config()
    if supplied.module is not None and config.model.family != "module":
        raise RecipeError(f"{folder.path} holds a {config.model.family} network, so your module would have no effect")
    if is_folder:
        config.data_dir = Path(data).expanduser().resolve()
    return config, supplied


def open_model(folder: RunFolder, code: Any = None) -> tuple[Task, nn.Module]:
    """A run's task, without its data, and its best network."""
    task = new_task(*reopen(folder, None, code), folder.read_facts())
    task.labels, weights = folder.read_labels(), folder.best_weights()
    with torch.random.fork_rng([]):
        model = task.build_model()
    load_weights(task, model, weights)
    return task, model.eval()


def open_run(run: Path, data: Any, code: Any = None) -> tuple[Task, dict[str, Split]]:
    """A run's task and data. Other data with the same classes is allowed, and pointed out."""
    folder = RunFolder(run)
    config, supplied = reopen(folder, data, code)
    task, splits = open_task(config, supplied=supplied, facts=folder.read_facts())
    if problem := folder.other_classes(task):
        raise RecipeError(problem)
    if problem := folder.other_inputs(task, fingerprints(splits)):
        print(f"warning: {problem}", file=sys.stderr)
    return task, splits


def open_task(
    config: Config, download: bool = False, supplied: Supplied | None = None, facts: dict[str, Any] | None = None
) -> tuple[Task, dict[str, Split]]:
    """A task and its data, read as a run with these `facts` read it. Fills in `config.model.outputs`."""
    task = new_task(config, supplied or Supplied(), facts or {})
    if task.layout and config.data_dir is None and task.supplied.datasets is None:
        raise MissingDataError(f"{config.task} needs --data DIR. {task.layout}")
    folder = config.data_dir or Path()
    if download:
        task.download(folder)
    try:
        with seeded(0):  # So that data with random parts is the same whenever it is opened.
            splits = task.load(folder)
    except MissingDataError as error:
        raise MissingDataError(f"{error}. {task.layout}") from None
    for name, split in splits.items():
        if not len(split):
            raise RecipeError(f"the {name} split of {folder} is empty. {task.layout}")
    if len(task.labels) == 1:
        raise RecipeError(f"{folder} has only the class {task.labels[0]!r}, and at least two are needed. {task.layout}")
    if config.model.outputs != (len(task.labels) or None):
        config.refuse("model.outputs", "the number of classes comes from the data")
    config.model.outputs = len(task.labels) or None
    return task, splits


def new_task(config: Config, supplied: Supplied, facts: dict[str, Any]) -> Task:
    """A task that has not yet loaded its data."""
    task = task_class(config.task)(config)
    task.supplied, task.facts = supplied, copy.deepcopy(facts)
    return task


def pick_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise RecipeError(f"the device must be auto, cpu or cuda, got {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise RecipeError("the device is cuda, but PyTorch finds no GPU")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


@torch.no_grad()
def score(task: Task, model: nn.Module, split: Split) -> dict[str, float]:
    """The task's measures over a whole split, in float32 and evaluation mode."""
    was_training, device = model.training, next(model.parameters()).device
    model.eval()
    measures = mean_scores(task, lambda batch: task.score(model, batch), loader(split, task.config), device)
    model.train(was_training)
    return measures


def mean_scores(
    task: Task, scores: Callable[[Batch], Scores], batches: Iterable[Batch], device: torch.device | str
) -> dict[str, float]:
    """The task's measures, from the `scores` of these batches."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for batch in batches:
        for name, (total, count) in scores(tuple(part.to(device) for part in batch)).items():
            totals[name][0] += float(total)
            totals[name][1] += float(count)
    if not any(count for _, count in totals.values()):
        raise RecipeError("a split has no target to score")
    return task.summarise({name: total / count for name, (total, count) in totals.items() if count})


def scores_of(task: Task, model: nn.Module, splits: dict[str, Split], names: Iterable[str]) -> dict[str, Any]:
    """The part of result.json that `evaluate` can compute again, for those of the splits `names` that there are."""
    measures = {name: score(task, model, splits[name]) for name in names if name in splits}
    headline = {name: measures[name][task.metric] if name in measures else None for name in ("validation", "test")}
    scores: dict[str, Any] = {"task": task.config.task, "metric": task.metric, **headline, "measures": measures}
    if task.baseline:
        scores["baseline"] = {"name": task.baseline} | {
            name: mean_scores(task, task.score_baseline, loader(splits[name], task.config), "cpu")[task.metric]
            for name in measures
        }
    return scores
