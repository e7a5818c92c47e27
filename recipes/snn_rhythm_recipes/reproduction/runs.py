"""The runs of a reproduction, and what they will cost."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from snn_rhythm_recipes.config import Config, LayerRule
from snn_rhythm_recipes.data.splits import Split, batches_per_epoch, fingerprints, loader
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.task import Task, task_class
from snn_rhythm_recipes.training.evaluation import open_task, pick_device
from snn_rhythm_recipes.training.run_folder import RunFolder
from snn_rhythm_recipes.training.trainer import require_room, require_same_inputs

PRESET = "paper"
_TIMED_STEPS = 2
_COST_OF_VALIDATING = 1 / 3
"""That of a batch, as a share of a training step."""


class Run(NamedTuple):
    config: Config
    settings: dict[str, Any]
    """The overrides from which the config was made."""
    folder: RunFolder
    seconds: float
    """An estimate of the training that is left."""


class Request(NamedTuple):
    """What the user asked for, beside the tasks and the families."""

    data: Path | None
    out: Path
    seeds: int
    control_epochs: int | None
    settings: Mapping[str, Any]


def paper_config(task: str, family: str) -> Config:
    return resolve(task, {"preset": PRESET, "model.family": family})


def is_always_on(config: Config) -> bool:
    """Whether the rhythm of `config` never turns a neuron off, so that the network is its own control."""
    rule, widths, layers = config.rhythm, config.model.widths, task_class(config.task).gated_layers(config)
    assert isinstance(rule, LayerRule)
    return all(rule.build(index, widths[min(index, len(widths) - 1)], 0, None).is_always_on for index in layers)


def unfinished_runs(name: str, family: str, request: Request) -> Iterator[Run]:
    """Those of one family on one task. The data is read, and each folder that exists is checked against it."""
    # Leaving out the seeds that diverge would flatter the mean. The authors too keep each run's best epoch.
    common = {"finish_if_diverged": True, **request.settings, "preset": PRESET, "model.family": family}
    if request.data and task_class(name).layout:
        common["data_dir"] = str(request.data / name if (request.data / name).is_dir() else request.data)
    task, splits = open_task(resolve(name, common))
    data, usual, costs = fingerprints(splits), paper_config(name, family).epochs, dict[bool, float]()
    for control, epochs in _sides(task.config, request.control_epochs):
        suffix = f"-{epochs}-epochs" * (epochs != usual)
        for seed in range(request.seeds):
            settings = common | {"control": control, "epochs": epochs, "seed": seed}
            config = resolve(name, settings)
            folder = RunFolder(request.out / name / family / (config.side + suffix) / f"seed-{seed}")
            require_same_inputs(folder, task, data)
            if folder.has_finished(config):
                continue
            require_room(folder, config)
            if control not in costs:
                costs[control] = _seconds_per_epoch(task, splits, control)
            done = len(folder.read_history()) if folder.history_file.exists() else 0
            yield Run(config, settings, folder, costs[control] * (epochs - done))


def _sides(config: Config, control_epochs: int | None) -> Sequence[tuple[bool, int]]:
    """Whether each is the control, and its epochs. A shorter control is compared with a gated run that is as short."""
    if is_always_on(config):
        return [(False, config.epochs)]
    short = min(config.epochs, control_epochs or config.epochs)
    return list(dict.fromkeys([(False, config.epochs), (False, short), (True, short)]))


def _seconds_per_epoch(task: Task, splits: dict[str, Split], control: bool) -> float:
    """From a training step after the one that compiles the kernels."""
    task.config = config = task.config.model_copy(update={"control": control})
    device = pick_device(config.device)
    model, batches = task.build_model().to(device).train(), loader(splits["train"], config, epoch=0).dataset
    for _ in range(_TIMED_STEPS):
        began = time.perf_counter()
        task.loss(model, tuple(part.to(device) for part in batches[0])).backward()
        next(model.parameters()).sum().item()  # Waits for a GPU.
    validating = _COST_OF_VALIDATING * len(loader(splits["validation"], config))
    return (time.perf_counter() - began) * (batches_per_epoch(splits["train"], config, 1) + validating)
