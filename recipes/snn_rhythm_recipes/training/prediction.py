"""Labelling files with a run's network."""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.evaluation import open_model
from snn_rhythm_recipes.training.run_folder import RunFolder


class Prediction(NamedTuple):
    file: str
    label: str
    probability: float


def predict(run: str | Path, files: Iterable[str | Path] | str | Path, *, code: Any = None) -> list[Prediction]:
    """The likeliest class of each file. It needs only the run's folder; `code` is as for `load`."""
    task, model = open_model(RunFolder(Path(run)), code)
    return [_prediction(task, model, file) for file in ([files] if isinstance(files, str | Path) else files)]


def print_predictions(run: Path, files: list[str], code: Any) -> None:
    """As CSV. A file that cannot be read is named, and does not cost the others their rows."""
    (task, model), failures = open_model(RunFolder(run), code), 0
    if type(task).encode is Task.encode:
        task.encode(Path(files[0]))  # Refuses, before any output.
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(Prediction._fields)
    for file in files:
        try:
            _, label, probability = _prediction(task, model, file)
        except RecipeError as error:
            print(f"error: {error}", file=sys.stderr)
            failures += 1
        else:
            writer.writerow([_as_text(file), _as_text(label), f"{probability:.4f}"])
    if failures:
        raise RecipeError(f"{failures} of {len(files)} files could not be labelled")


@torch.no_grad()
def _prediction(task: Task, model: nn.Module, file: str | Path) -> Prediction:
    probabilities = model(torch.from_numpy(task.encode(Path(file)))[:, None])[0].softmax(dim=0)
    best, names = int(probabilities.argmax()), task.labels or task.classes
    return Prediction(str(file), names[best] if names else str(best), float(probabilities[best]))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, and begin a new row at a bare return."""
    cell = cell.replace("\r", "\\r")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith("\t") else cell
