"""Trains runs, one after another or side by side."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue

import torch

from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.reproduction.runs import Run
from snn_rhythm_recipes.training.trainer import fit

Environment = dict[str, str]


def worker_environments(device: torch.device, jobs: int | None, runs: int) -> list[Environment]:
    """One for each run that trains at a time: by default one for each GPU, or one with all of a CPU's threads."""
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    count = min(jobs or gpus or 1, runs)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return [
        {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
        | ({"CUDA_VISIBLE_DEVICES": visible[index % gpus]} if gpus else {})
        for index in range(count)
    ]


def train_all(runs: Sequence[Run], environments: Sequence[Environment]) -> Iterator[tuple[Run, str | None]]:
    """Each run as it ends, with the reason if it failed. A failure does not stop the others."""
    if len(environments) <= 1:
        yield from ((run, _train_here(run)) for run in runs)
        return
    free: SimpleQueue[Environment] = SimpleQueue()
    for environment in environments:
        free.put(environment)
    pool = ThreadPoolExecutor(len(environments))
    try:
        for future in as_completed([pool.submit(_train_apart, run, free) for run in runs]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _train_here(run: Run) -> str | None:
    try:
        fit(run.config, run.folder.path)
    except RecipeError as error:
        return str(error)
    return None


def _train_apart(run: Run, free: SimpleQueue[Environment]) -> tuple[Run, str | None]:
    words = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in run.settings.items()]
    command = [sys.executable, "-m", "snn_rhythm_recipes", "train", run.config.task, f"--out={run.folder.path}", *words]
    environment = free.get()
    try:
        ended = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, errors="replace")
    finally:
        free.put(environment)
    if not ended.returncode:
        return run, None
    last = ended.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
    return run, f"it was stopped by signal {-ended.returncode}" if ended.returncode < 0 else last
