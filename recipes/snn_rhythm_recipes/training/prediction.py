"""A run's answers for new files."""

import csv
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.evaluation import open_model
from snn_rhythm_recipes.training.run_folder import RunFolder


def predict(run: str | Path, files: Iterable[str | Path] | str | Path, *, code: Any = None) -> list[Any]:
    """A named tuple for each row that `snn-rhythm predict` prints. It needs only the run's folder.

    A class comes as `label` and `probability`, and values as `values`, by name. Where a file gets several answers,
    each has its `row`, and in a forecast the steps `ahead`. `code` is as for `load`.
    """
    task, model = open_model(RunFolder(Path(run)), code)
    files = [files] if isinstance(files, str | Path) else files
    return [answer for file in files for answer in task.predictions(model, str(file))]


def print_predictions(run: Path, files: list[str], code: Any) -> None:
    """As CSV. A file that cannot be read is named, and does not cost the others their rows."""
    (task, model), failures, has_header = open_model(RunFolder(run), code), 0, False
    if type(task).encode is Task.encode:
        task.encode(Path(files[0]))  # Refuses once, and not for each file.
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for file in files:
        try:
            for answer in task.predictions(model, file):
                names, cells = zip(*_cells(answer), strict=True)
                writer.writerows([cells] if has_header else [map(_as_text, names), cells])
                has_header = True
        except RecipeError as error:
            print(f"error: {error}", file=sys.stderr)
            failures += 1
    if failures:
        raise RecipeError(f"{failures} of {len(files)} files could not be labelled")


def _cells(answer: Any) -> Iterable[tuple[str, str]]:
    for name, value in answer._asdict().items():
        if isinstance(value, dict):
            yield from ((own, f"{number:.13g}") for own, number in value.items())
        elif value is not None:
            yield name, f"{value:.4f}" if name == "probability" else _as_text(str(value))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, and begin a new row at a bare return."""
    cell = cell.replace("\r", "\\r")
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula or cell.startswith("\t") else cell
