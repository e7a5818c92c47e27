"""Reading and interrupting runs, for the recipes' tests."""

import csv
import json
from pathlib import Path

import torch

import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.training.loop import Training


def history(run):
    with Path(run, "metrics.csv").open() as file:
        return [{key: value for key, value in row.items() if key != "seconds"} for row in csv.DictReader(file)]


def result(run):
    return json.loads(Path(run, "result.json").read_text())


def last_weights(run):
    return torch.load(Path(run, "checkpoints/last.ckpt"), weights_only=True)["state_dict"]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def assert_same_run(run, other, code=None, device="cpu"):
    def record(each):
        scores = [{key: float(value) for key, value in row.items()} for row in history(each)]
        return scores, last_weights(each), recipes.load(each, code=code).state_dict()

    tolerance = 0 if device == "cpu" else 1e-3  # On CUDA, atomics add in no fixed order.
    torch.testing.assert_close(record(run), record(other), rtol=tolerance, atol=tolerance)


def stop_in_epoch(patch, epoch):
    """Raise MemoryError just after the first update of this epoch, counted from 0."""
    update = Training._update

    def failing_update(training, *arguments):
        loss = update(training, *arguments)
        if len(training.history) == epoch:
            raise MemoryError
        return loss

    patch.setattr(Training, "_update", failing_update)
