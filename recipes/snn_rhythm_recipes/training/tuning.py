"""`snn-rhythm tune`: searches the rhythm and the learning rate, for the validation metric against operations."""

import hashlib
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from matplotlib.figure import Figure
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from snn_rhythm import analysis
from snn_rhythm.gating.gates import layer_seed
from snn_rhythm.support.text import table
from snn_rhythm_recipes.config import Config, SampleRule
from snn_rhythm_recipes.data.splits import fingerprints
from snn_rhythm_recipes.errors import DivergedError, RecipeError
from snn_rhythm_recipes.settings.schemas import FORMAT, checked, upgraded
from snn_rhythm_recipes.task import Supplied, Task
from snn_rhythm_recipes.training.evaluation import load, open_task
from snn_rhythm_recipes.training.run_folder import RunFolder, claimed, differences, holds_files, require_outside_runs
from snn_rhythm_recipes.training.trainer import fit

_COUNTED_SAMPLES = 32
_DECIDED = (
    "test",
    "rhythm.rule",
    "rhythm.period",
    "rhythm.layer_periods",
    "rhythm.duty",
    "rhythm.phase",
    "rhythm.rounding",
)


def refuse_searched(keys: Iterable[str]) -> None:
    if taken := [key for key in keys if f"{key}.".startswith(tuple(f"{name}." for name in _DECIDED))]:
        raise RecipeError(f"{taken[0]} would have no effect: tune chooses it for each trial")


def tune(config: Config, trials: int, out: Path | None, supplied: Supplied) -> None:
    """Run trials until `out` holds `trials` of them. The test set is never scored."""
    if config.control or config.devices * config.nodes > 1:
        raise RecipeError("tune searches rhythms on one device: leave out control, devices and nodes")
    out, config = out or Path("runs") / f"{config.task}-tune", config.model_copy(update={"test": False})
    require_outside_runs(out)
    if holds_files(out) and not (out / "study.log").exists():
        raise RecipeError(f"{out} exists and is not a search. Choose another --out.")
    print("Each trial has a sampled rhythm of its own, in place of the preset's or the config file's.")
    task, splits = open_task(config, supplied=supplied)
    count = min(splits["validation"].batch_size or _COUNTED_SAMPLES, len(splits["validation"]))
    x = task.unpadded(splits["validation"].batch(np.arange(count), np.random.default_rng(0)))[0]

    def objective(trial: Trial) -> tuple[float, float]:
        trial_config = _suggest(trial, config)
        # Named by its settings, so that a trial which was cut short finds its checkpoint again.
        folder = RunFolder(out / f"trial-{hashlib.sha256(repr(trial.params).encode()).hexdigest()[:8]}")
        trial.set_user_attr("run", folder.path.name)
        if not folder.is_finished:
            fit(trial_config, folder.path, quiet=True, supplied=supplied)
        values = (
            folder.read_result()["validation"],
            analysis.activity(load(folder.path, code=supplied.module), x).synaptic_operations,
        )
        print(
            f"trial {trial.number}: {task.metric} {values[0]:.4f}, {values[1]:,.0f} operations; {_settings(trial)}",
            flush=True,
        )
        return values

    with claimed(out):
        study = _open_study(out, task, fingerprints(splits))
        while len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])) < trials:
            # Seeded by the trial's number, so that a resumed search does not draw its first trials again.
            study.sampler = optuna.samplers.TPESampler(
                seed=layer_seed(config.seed, len(study.trials)), n_startup_trials=6
            )
            trial = study.ask()
            try:
                study.tell(trial, objective(trial))
            except DivergedError as error:
                print(f"trial {trial.number}: {error}")
                study.tell(trial, state=TrialState.PRUNED)
        _report(study, task, out)


class _NoLock:
    """The search's folder is already claimed. Optuna's own lock needs symbolic links, and outlives a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _open_study(out: Path, task: Task, data: dict[str, str]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with (out / "study.log").open("ab+") as journal:  # A full disk leaves half a line, which would spoil the next.
        journal.seek(0)
        journal.truncate(journal.read().rfind(b"\n") + 1)
    no_lock: Any = _NoLock()
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(out / "study.log"), no_lock))
    directions = [
        StudyDirection.MAXIMIZE if task.higher_is_better else StudyDirection.MINIMIZE,
        StudyDirection.MINIMIZE,
    ]
    study = optuna.create_study(storage=storage, study_name="rhythm", directions=directions, load_if_exists=True)
    begun = study.user_attrs.get("begun") or {"format": 1, "settings": study.user_attrs.get("settings"), "data": data}
    if begun["settings"]:
        stored = checked(upgraded(begun["settings"], begun["format"], out))
        if differing := [*differences(stored, task.config), *["the data"] * (begun["data"] != data)]:
            raise RecipeError(
                f"{out} holds a search with other settings: {', '.join(differing)}. Choose another --out."
            )
    study.set_user_attr("begun", {"format": FORMAT, "settings": task.config.model_dump(mode="json"), "data": data})
    for stopped in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(stopped.number, state=TrialState.FAIL)
        study.enqueue_trial(stopped.params)
    return study


def _suggest(trial: Trial, config: Config) -> Config:
    shortest = trial.suggest_int("shortest_period", 2, 30, log=True)
    longest = round(shortest * trial.suggest_float("period_ratio", 1.5, 10, log=True))
    duty = round(trial.suggest_float("duty", 0.02, 0.9, log=True), 3)
    lr = float(f"{config.optim.lr * trial.suggest_float('lr_factor', 0.2, 5, log=True):.2g}")
    rhythm = {
        "rule": "sample",
        "period": (shortest, longest),
        "layer_periods": None,
        "duty": (duty, duty),
        "phase": 1.0,
    }
    changes = {f"rhythm.{key}": value for key, value in rhythm.items() if value != getattr(config.rhythm, key, None)}
    if config.rhythm.rule == "auto":  # Its default is not the sample rule's.
        changes["rhythm.reset_on_wake"] = config.rhythm.reset_on_wake
    overrides = [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changes.items()]
    trial.set_user_attr("settings", shlex.join([*overrides, f"optim.lr={lr}"]))
    kept = config.rhythm.model_dump(include=set(SampleRule.model_fields))
    updates = {
        "rhythm": SampleRule.model_validate(kept | rhythm),
        "optim": config.optim.model_copy(update={"lr": lr}),
    }
    return config.model_copy(update=updates, deep=True)


def _settings(trial: Trial | FrozenTrial) -> str:
    return trial.user_attrs["settings"]


def _report(study: optuna.Study, task: Task, out: Path) -> None:
    front = sorted(study.best_trials, key=lambda trial: trial.values[1])
    rows = [(f"{t.values[0]:.4f}", f"{t.values[1]:,.0f}", t.user_attrs["run"], _settings(t)) for t in front]
    print("\nThe best trials for their cost:\n" + table([(task.metric, "operations", "run", "settings"), *rows]))
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = figure.subplots()
    for trials, style, label in (
        (study.get_trials(states=[TrialState.COMPLETE]), ".", "trials"),
        (front, "o-", "best"),
    ):
        ax.semilogx([trial.values[1] for trial in trials], [trial.values[0] for trial in trials], style, label=label)
    ax.set(xlabel="synaptic operations per sample", ylabel=f"validation {task.metric}")
    ax.legend(frameon=False)
    figure.savefig(out / "tuning.png", dpi=120)
    print(f"Saved tuning.png in {out}")
