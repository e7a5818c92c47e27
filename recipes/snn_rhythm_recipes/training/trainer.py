"""Starts, resumes and finishes runs."""

import itertools
import logging
import statistics
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings import resolve
from snn_rhythm_recipes.training.curves import save_curves
from snn_rhythm_recipes.training.evaluation import open_task, pick_device, score, scores_of
from snn_rhythm_recipes.training.module import TaskModule
from snn_rhythm_recipes.training.run_folder import FORMAT, RunFolder, read_tensors, replacing, write_json


def train(
    task: str, settings: Mapping[str, Any] | None = None, *, out: str | Path | None = None, download: bool = False
) -> Path:
    """Train as `snn-rhythm train` does, and return the run's folder. `settings` may have dotted keys."""
    return fit(resolve(task, settings or {}), None if out is None else Path(out), download)


def fit(config: Config, out: Path | None, download: bool = False, quiet: bool = False) -> Path:
    """Train into `out`, or carry on with the unfinished run of the same config that is there."""
    device = pick_device(config.device)
    if config.batch_size < config.devices * config.nodes:
        raise RecipeError(f"batch_size is {config.batch_size}, which is less than one sample per device")
    folder = _default_folder(config) if out is None else RunFolder(out)
    if obstacle := folder.obstacle_to(config):
        raise RecipeError(f"{folder.path} {obstacle}, and is never overwritten. Choose another --out.")
    task, splits = open_task(config, download and _is_first_process())
    folder.check_labels(task.labels)
    module = TaskModule(task, splits, folder)

    with claimed(folder.path) if _is_first_process() else nullcontext(), _without_lightnings_advice():
        if _is_first_process():
            folder.write_config(config)
            if task.labels:
                write_json(folder.path / "labels.json", task.labels)
        resumed = folder.last_checkpoint.exists()
        if resumed:
            module.on_load_checkpoint(read_tensors(folder.last_checkpoint))
        if len(module.history) < config.epochs and not module.has_met_target:
            trainer = _trainer(config, folder, device, quiet)
            trainer.fit(module, ckpt_path=folder.last_checkpoint if resumed else None, weights_only=True)
        if _is_first_process():
            _finish(module, device, quiet)
    return folder.path


def fit_seeds(config: Config, count: int, out: Path | None, download: bool = False) -> Path:
    """Train consecutive seeds into `out/seed-N`, passing over finished ones, and write `summary.json`."""
    out = out or Path("runs") / f"{_name(config)}-seeds"
    folders = {seed: RunFolder(out / f"seed-{seed}") for seed in range(config.seed, config.seed + count)}
    for seed, folder in folders.items():
        seeded = config.model_copy(update={"seed": seed}, deep=True)
        if not (folder.is_finished and not folder.differences_from(seeded)):
            fit(seeded, folder.path, download and seed == config.seed)
    if _is_first_process():
        results = [folder.read_result() for folder in folders.values()]
        summary = {"format": FORMAT, "task": config.task, "metric": results[0]["metric"], "seeds": list(folders)}
        for split in ("validation", "test") if config.test else ("validation",):
            values = [result[split] for result in results]
            mean, spread = statistics.mean(values), statistics.stdev(values)
            summary[split] = {"mean": mean, "std": spread, "values": values}
            print(f"{split} {summary['metric']}: {mean:.4f} ± {spread:.4f} over {count} seeds")
        write_json(out / "summary.json", summary)
    return out


def _name(config: Config) -> str:
    return "-".join([config.task, config.model.family, config.preset, *["control"] * config.control])


def _default_folder(config: Config) -> RunFolder:
    folders = (RunFolder(Path("runs") / f"{_name(config)}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if folder.obstacle_to(config) is None)


def _is_first_process() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other processes out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise RecipeError(f"another process is training in {folder}") from None
    except OSError as error:
        raise RecipeError(f"cannot write to {folder}: {error.strerror}") from error
    with lock:
        yield


@contextmanager
def _without_lightnings_advice() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for advice in ("does not have many workers", "exists and is not empty", "LeafSpec", "GPU available but"):
                warnings.filterwarnings("ignore", f".*{advice}")
            yield
    finally:
        logger.setLevel(level)


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning drafts a checkpoint in the system's temporary folder, from where it may be copied, not moved."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(exist_ok=True)
        with replacing(Path(path)) as draft:
            torch.save(checkpoint, draft)


def _trainer(config: Config, folder: RunFolder, device: torch.device, quiet: bool) -> Trainer:
    last = folder.last_checkpoint
    checkpoints = ModelCheckpoint(last.parent, last.stem, save_on_train_epoch_end=True, enable_version_counter=False)
    return Trainer(
        accelerator=device.type,
        devices=config.devices,
        num_nodes=config.nodes,
        # Every rank builds the same buffers from the seed.
        strategy=DDPStrategy(broadcast_buffers=False) if config.devices * config.nodes > 1 else "auto",
        precision=config.precision,
        max_epochs=config.epochs,
        gradient_clip_val=config.optim.clip_norm,
        logger=TensorBoardLogger(folder.path, name="tensorboard", version="", default_hp_metric=False),
        log_every_n_steps=1,
        callbacks=[checkpoints] if quiet else [checkpoints, TQDMProgressBar(refresh_rate=5)],
        plugins=[_WholeCheckpoints()],
        enable_progress_bar=not quiet,
        enable_model_summary=False,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
    )


def _finish(module: TaskModule, device: torch.device, quiet: bool) -> None:
    """Score the best epoch. result.json comes last, as the mark of a finished run."""
    task, config, folder, model = module.task, module.config, module.folder, module.model.to(device)
    model.load_state_dict(module.best_weights)
    with replacing(folder.best_weights_file) as draft:
        torch.save(module.best_weights, draft)
    names = ("validation", "test") if config.test else ("validation",)
    measures = {name: score(task, model, module.splits[name]) for name in names}
    save_curves(module.history, task.metric, folder.path / "curves.png")
    task.save_figures(model.cpu().eval(), module.splits, folder.path)
    result = {"format": FORMAT, **scores_of(task, measures)} | {
        "control": config.control,
        "seed": config.seed,
        "epochs": len(module.history),
        "best_epoch": module.best_epoch + 1,
        "limit_batches": config.limit_batches,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "seconds": sum(row["seconds"] for row in module.history),
    }
    write_json(folder.result_file, result)
    if not quiet:
        print(
            f"{task.metric}: " + ", ".join(f"{name} {result[name]:.4f}" for name in names) + f"; saved in {folder.path}"
        )
