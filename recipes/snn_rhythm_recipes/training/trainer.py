"""Starts, resumes and finishes runs."""

import itertools
import statistics
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.data.splits import fingerprints, warn_of_copies
from snn_rhythm_recipes.errors import DivergedError, RecipeError
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.settings.schemas import FORMAT, checked
from snn_rhythm_recipes.settings.user_code import adopt, module_settings
from snn_rhythm_recipes.task import Supplied, Task
from snn_rhythm_recipes.training.curves import save_curves
from snn_rhythm_recipes.training.evaluation import new_task, open_task, reopen, scores_of
from snn_rhythm_recipes.training.loop import Training, build_fabric
from snn_rhythm_recipes.training.rhythm_trial import try_rhythms
from snn_rhythm_recipes.training.run_folder import (
    RunFolder,
    claimed,
    load_weights,
    read_tensors,
    require_outside_runs,
    write_json,
    write_tensors,
)

_NOTHING = Supplied()


def train(
    task: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    download: bool = False,
    model: Any = None,
) -> Path:
    """Train as `snn-rhythm train` does, and return the run's folder.

    Args:
        task: A task's name. Or a `Dataset` of (input, target) pairs, or a mapping from "train", "validation" and
            "test" to such, which are trained on as the `folder` task's files are.
        settings: Its keys may be dotted.
        out: The run's folder; by default a new one under `runs/`.
        download: Fetch the dataset first.
        model: For `folder` and datasets: your own module, its class, or `"file.py:Class"`.
    """
    name, datasets = (task, None) if isinstance(task, str) else ("folder", task)
    supplied = adopt(model, name, datasets)
    config = resolve(name, {**(settings or {}), **module_settings(supplied)})
    return fit(config, None if out is None else Path(out), download, supplied=supplied)


def resume(run: str | Path, *, epochs: int | None = None, data: Any = None, code: Any = None) -> Path:
    """Carry on with a run from its last checkpoint. A larger `epochs` extends it, even if it has finished.

    `data` and `code` are as for `evaluate`.
    """
    folder = RunFolder(Path(run))
    config, supplied = reopen(folder, data, code)
    planned = folder.read_record().get("settings", {}).get("epochs", config.epochs)
    config.epochs = config.epochs if epochs is None else epochs
    if config.epochs < planned:
        raise RecipeError(f"{run} is a run of {planned} epochs, and cannot be cut to {config.epochs}")
    if folder.is_finished:
        if config.epochs == planned:
            raise RecipeError(f"{run} holds a finished run of {planned} epochs. A larger --epochs extends it.")
        if new_task(config, supplied, folder.read_facts()).meets_target(folder.read_result()["validation"]):
            raise RecipeError(f"{run} has met its stop_at of {config.stop_at}, so more epochs would have no effect")
        if not folder.last_checkpoint.exists():
            raise RecipeError(f"{run} cannot be extended without {folder.last_checkpoint}")
    if config.epochs > planned:
        print(f"Extending {run} from {planned} to {config.epochs} epochs, on the longer run's schedule.")
    return fit(config, folder.path, supplied=supplied, extending=config.epochs > planned)


def fit(
    config: Config,
    out: Path | None,
    download: bool = False,
    quiet: bool = False,
    supplied: Supplied = _NOTHING,
    extending: bool = False,
) -> Path:
    """Train into `out`, or carry on with the unfinished run of the same config and data that is there."""
    fabric, known = build_fabric(config), None if out is None else RunFolder(out)
    if known and fabric.is_global_zero:
        require_room(known, config, extending)  # Before the data is read, and again under the lock.
    task, splits = open_task(config, download, supplied, known.read_facts() if known else {})
    # Built at once, so that a network which is refused leaves no folder behind.
    training, data = Training(task, splits, fabric), fingerprints(splits)
    with _own_folder(known, task, data, extending) if fabric.is_global_zero else nullcontext() as folder:
        checkpoint = read_tensors(folder.last_checkpoint) if folder and folder.last_checkpoint.exists() else None
        fabric.launch()
        found = (folder.path, folder.read_facts(), checkpoint) if folder else (Path(), {}, None)
        path, facts, checkpoint = fabric.broadcast(found)
        if checkpoint:
            if facts and facts != task.facts:  # The run was found under runs/, or only the first node can see it.
                task, splits = open_task(config, supplied=supplied, facts=facts)
                training = Training(task, splits, fabric)
            training.restore(checkpoint)
        if folder:
            folder.begin(task, data)
            if not quiet and not checkpoint:
                warn_of_copies(splits)
        if not checkpoint:
            _choose_rhythm(training, folder, quiet or not folder)
        if folder and not quiet and (description := task.describe(training.model, splits)):
            print(description, flush=True)
        try:
            training.run(folder, quiet)
        except DivergedError as error:
            if not (config.finish_if_diverged and training.history):
                raise
            print(f"warning: {error} The run ends with its best epoch so far.", file=sys.stderr)
        if folder:
            _finish(training, folder, quiet)
    return path


def fit_seeds(config: Config, count: int, out: Path | None, download: bool, supplied: Supplied) -> Path:
    """Train consecutive seeds into `out/seed-N`, passing over finished ones, and write `summary.json`."""
    out = out or Path("runs") / f"{_name(config)}-seeds"
    require_outside_runs(out)
    folders = {seed: RunFolder(out / f"seed-{seed}") for seed in range(config.seed, config.seed + count)}
    checked(config.model_dump(mode="json") | {"seed": max(folders)})
    for seed, folder in folders.items():
        seeded = config.model_copy(update={"seed": seed}, deep=True)
        if folder.has_finished(seeded):
            task, splits = open_task(seeded, download, supplied, folder.read_facts())
            require_same_inputs(folder, task, fingerprints(splits))
        else:
            fit(seeded, folder.path, download and seed == config.seed, supplied=supplied)
    if build_fabric(config).is_global_zero:
        results = [folder.read_result() for folder in folders.values()]
        summary = {"format": FORMAT, "task": config.task, "metric": results[0]["metric"], "seeds": list(folders)}
        for split in results[0]["measures"]:
            values = [result[split] for result in results]
            mean, spread = statistics.mean(values), statistics.stdev(values)
            summary[split] = {"mean": mean, "std": spread, "values": values}
            print(f"{split} {summary['metric']}: {mean:.4f} ± {spread:.4f} over {count} seeds")
        write_json(out / "summary.json", summary)
    return out


def _choose_rhythm(training: Training, folder: RunFolder | None, quiet: bool) -> None:
    """Every rank runs the trial, so that none waits for long, and all then take the first one's choice."""
    task, model, fabric = training.task, training.model, training.fabric
    if (trial := try_rhythms(task, training.splits, model, quiet)) is None:
        return
    if fabric.world_size > 1:
        load_weights(task, model, fabric.broadcast({name: value.cpu() for name, value in model.state_dict().items()}))
    if folder:
        folder.write_comparison(trial)
    if not quiet:
        print(f"A short trial of each rhythm, scored by minus its validation loss and a margin:\n{trial}", flush=True)


def _name(config: Config) -> str:
    return "-".join([config.task, config.model.family, config.preset, *["control"] * config.control])


@contextmanager
def _own_folder(given: RunFolder | None, task: Task, data: dict[str, str], extending: bool) -> Iterator[RunFolder]:
    """`given`, or the first numbered folder that is free, under its lock."""

    def enter(folder: RunFolder) -> RunFolder:
        require_room(folder, task.config, extending)
        with ExitStack() as attempt:
            attempt.enter_context(claimed(folder.path))
            require_room(folder, task.config, extending)
            require_same_inputs(folder, task, data)
            held.push(attempt.pop_all())
        return folder

    def first_free() -> RunFolder:
        for number in itertools.count(1):
            folder = RunFolder(Path("runs") / f"{_name(task.config)}-{number}")
            try:
                return enter(folder)
            except RecipeError:
                if not folder.path.exists():  # No other number would do better.
                    raise
        raise AssertionError

    with ExitStack() as held:
        yield enter(given) if given else first_free()


def require_room(folder: RunFolder, config: Config, extending: bool = False) -> None:
    """Refuse a folder in which `config` can be neither started nor resumed."""
    if obstacle := folder.obstacle_to(config, extending):
        raise RecipeError(f"{folder.path} {obstacle}, and is never overwritten. Choose another --out.")


def require_same_inputs(folder: RunFolder, task: Task, data: dict[str, str]) -> None:
    """Refuse a run that was begun with other data or code."""
    if problem := folder.other_inputs(task, data):
        raise RecipeError(f"{problem}. Bring back the original, or start a new run in another --out.")


def _finish(training: Training, folder: RunFolder, quiet: bool) -> None:
    """Score the best epoch. result.json comes last, as the mark of a finished run."""
    task, config, model, splits = training.task, training.config, training.model, training.splits
    model.load_state_dict(training.best_weights)
    write_tensors(folder.best_weights_file, training.best_weights)
    folder.write_history(training.history)
    names = ("validation", "test") if config.test and "test" in splits else ("validation",)
    scores = scores_of(task, model, splits, names)
    save_curves(training.history, task.metric, folder.path / "curves.png")
    task.save_figures(model.cpu().eval(), splits, folder.path)
    result = {"format": FORMAT, **scores} | {
        "control": config.control,
        "seed": config.seed,
        "epochs": len(training.history),
        "diverged": not training.is_over,
        "best_epoch": training.best_epoch + 1,
        "limit_batches": config.limit_batches,
        "dataset": task.facts.get("dataset"),
        "samples": {name: len(split) for name, split in splits.items()},
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "seconds": sum(row["seconds"] for row in training.history),
    }
    write_json(folder.result_file, result)
    if not quiet:
        if task.baseline:
            print(f"{task.metric} of {task.baseline}: {_listed(scores['baseline'], names)}")
        lacking = "" if "test" in splits else " (there is no test set)"
        print(f"{task.metric}: {_listed(result, names)}{lacking}; saved in {folder.path}")


def _listed(scores: dict[str, Any], names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {scores[name]:{'.3g' if 0 < scores[name] < 0.01 else '.4f'}}" for name in names)
