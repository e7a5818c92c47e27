"""Loading a run's network, and scoring networks on a split."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.data.files import MissingDataError
from snn_rhythm_recipes.data.splits import Split, loader
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task, task_class
from snn_rhythm_recipes.training.run_folder import RunFolder


def load(run: str | Path) -> nn.Module:
    """The best network of a run, on the CPU and in evaluation mode. It needs no data."""
    folder = RunFolder(Path(run))
    config = folder.read_config()
    with torch.random.fork_rng([]):
        model = task_class(config.task)(config).build_model()
    model.load_state_dict(folder.best_weights())
    return model.eval()


def evaluate(run: str | Path, *, data: Path | None = None, device: str = "auto") -> dict[str, Any]:
    """The scores of a run's best network. `data` is the dataset's folder, if it has moved."""
    task, splits = open_run(Path(run), data)
    model = load(run).to(pick_device(device))
    return scores_of(task, {name: score(task, model, splits[name]) for name in ("validation", "test")})


def open_run(run: Path, data: Path | None) -> tuple[Task, dict[str, Split]]:
    """A run's task and data."""
    folder = RunFolder(run)
    config = folder.read_config()
    task, splits = open_task(config if data is None else config.model_copy(update={"data_dir": data}))
    folder.check_labels(task.labels)
    return task, splits


def open_task(config: Config, download: bool = False) -> tuple[Task, dict[str, Split]]:
    """A task and its data. Fills in `config.model.outputs`."""
    task = task_class(config.task)(config)
    if task.layout and config.data_dir is None:
        raise RecipeError(f"{config.task} needs --data DIR. {task.layout}")
    folder = config.data_dir or Path()
    if download and task.layout:
        task.download(folder)
    try:
        splits = task.load(folder)
    except MissingDataError as error:
        raise RecipeError(f"{error}. {task.layout}") from None
    for name, split in splits.items():
        if not len(split):
            raise RecipeError(f"the {name} split of {folder} is empty. {task.layout}")
    config.model.outputs = len(task.labels) or None
    return task, splits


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
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    model.eval()
    for batch in loader(split, task.config):
        for name, (total, count) in task.score(model, tuple(part.to(device) for part in batch)).items():
            totals[name][0] += float(total)
            totals[name][1] += float(count)
    model.train(was_training)
    return task.summarise({name: total / count for name, (total, count) in totals.items() if count})


def scores_of(task: Task, measures: dict[str, dict[str, float]]) -> dict[str, Any]:
    """The part of result.json that `evaluate` can compute again."""
    headline = {name: measures[name][task.metric] if name in measures else None for name in ("validation", "test")}
    return {"task": task.config.task, "metric": task.metric, **headline, "measures": measures}
