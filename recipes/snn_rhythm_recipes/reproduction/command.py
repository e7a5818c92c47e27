"""Plans the runs, says what they will cost, trains them and writes the table."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from snn_rhythm.support.text import table
from snn_rhythm_recipes.data.files import MissingDataError
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.reproduction.outputs import markdown, write_outputs
from snn_rhythm_recipes.reproduction.paper import EXPERIMENTS
from snn_rhythm_recipes.reproduction.rows import finished_rows
from snn_rhythm_recipes.reproduction.runs import Request, Run, unfinished_runs
from snn_rhythm_recipes.reproduction.workers import Environment, train_all, worker_environments
from snn_rhythm_recipes.support.machine import device_name
from snn_rhythm_recipes.support.progress import progress
from snn_rhythm_recipes.training.evaluation import pick_device
from snn_rhythm_recipes.training.run_folder import holds_files, require_outside_runs

_DECIDED = {"preset", "model.family", "control", "seed", "test", "data_dir", "devices", "nodes"}


def reproduce(tasks: Sequence[str], families: Sequence[str], request: Request, jobs: int | None, dry_run: bool) -> None:
    """With no `tasks` or no `families`, it takes all of the paper's."""
    _check(request)
    runs = _plan(_chosen(tasks, families), request)
    environments = _announce(runs, jobs)
    if dry_run:
        return
    failures = []
    try:
        for done, (run, failure) in enumerate(train_all(runs, environments), 1):
            print(f"{done} of {len(runs)}: {run.folder.path} {f'failed: {failure}' if failure else 'is done'}")
            failures += [f"{run.folder.path}: {failure}"] * bool(failure)
    finally:
        _publish(request.out)
    if failures:
        raise RecipeError("the table lacks these runs, which the same command tries again:\n" + "\n".join(failures))


def _announce(runs: list[Run], jobs: int | None) -> list[Environment]:
    """Say what the runs will cost, and return their workers."""
    if not runs:
        print("Every run is finished.")
        return []
    device = pick_device(runs[0].config.device)
    environments = worker_environments(device, jobs, len(runs))
    print(_cost(runs, device_name(device.type), len(environments)), flush=True)
    return environments


def _check(request: Request) -> None:
    if taken := sorted(_DECIDED & request.settings.keys()):
        raise RecipeError(f"{taken[0]} would have no effect: reproduce chooses it for each run")
    if request.data and not request.data.is_dir():
        raise RecipeError(f"{request.data} is no folder")
    require_outside_runs(request.out)
    if holds_files(request.out) and not any(request.out.glob("*/*/*/seed-*")):
        raise RecipeError(f"{request.out} exists and is not a reproduction. Choose another --out.")


def _chosen(tasks: Sequence[str], families: Sequence[str]) -> dict[str, list[str]]:
    for task in tasks:
        if task not in EXPERIMENTS:
            raise RecipeError(unknown("task of the paper", task, list(EXPERIMENTS)))
    chosen = {task: list(EXPERIMENTS[task].families) for task in tasks or EXPERIMENTS}
    known = list(dict.fromkeys(itertools.chain(*chosen.values())))
    for family in families:
        if family not in known:
            raise RecipeError(f"the paper has no {family} on {', '.join(chosen)}; it has {', '.join(known)}")
    chosen = {task: [family for family in own if not families or family in families] for task, own in chosen.items()}
    return {task: own for task, own in chosen.items() if own}


def _plan(chosen: dict[str, list[str]], request: Request) -> list[Run]:
    """The quick runs of each seed come first, so that the table fills early."""
    runs: list[Run] = []
    skipped = []
    for task, families in chosen.items():
        try:
            for family in progress(families, f"timing {task}", "family"):
                runs += unfinished_runs(task, family, request)
        except MissingDataError as error:
            skipped.append(task)
            print(f"Skipping {task}: {error}", flush=True)
    if len(skipped) == len(chosen):
        raise RecipeError(f"there is no data for {', '.join(skipped)}")
    return sorted(runs, key=lambda run: (run.config.seed, run.seconds))


def _cost(runs: list[Run], device: str, workers: int) -> str:
    def kind(run: Run) -> tuple[str, ...]:
        return run.config.task, run.config.model.family, run.config.side, str(run.config.epochs)

    rows = [("task", "family", "gate", "epochs", "runs", "time")]
    for key, group in itertools.groupby(sorted(runs, key=kind), kind):
        seconds = [run.seconds for run in group]
        rows.append((*key, str(len(seconds)), tqdm.format_interval(sum(seconds))))  # type: ignore[arg-type]
    total = tqdm.format_interval(sum(run.seconds for run in runs))
    sharing = f" They will train {workers} at a time." * (workers > 1)
    return f"{table(rows)}\nOne after another, these {len(runs)} runs would take about {total} on {device}.{sharing}"


def _publish(out: Path) -> None:
    if not out.is_dir():
        return
    with FileLock(out / ".lock"):  # Commands for other tasks may share the folder.
        if rows := finished_rows(out):
            write_outputs(rows, out)
            print(f"\n{markdown(rows)}\nSaved table.md, table.csv and table.png in {out}")
