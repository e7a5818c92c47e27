"""A run's folder. Every file is replaced in one step, so a run can be killed at any moment."""

import csv
import io
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.data.files import reading
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.schemas import FORMAT, checked, leaves, upgraded
from snn_rhythm_recipes.support.yaml_text import as_yaml, read_yaml
from snn_rhythm_recipes.task import Task

# A run may be carried on with other values of these.
_CIRCUMSTANCES = ("data_dir", "device", "engine", "workers", "finish_if_diverged", "model.outputs")


def differences(stored: Config, wanted: Config) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting that would make them different runs."""
    a, b = (leaves(config.model_dump(mode="json")) for config in (stored, wanted))
    return {key: (a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key) and key not in _CIRCUMSTANCES}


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


def require_outside_runs(folder: Path) -> None:
    """Refuse a folder for several runs that is itself a run, or lies in one."""
    for path in (folder.resolve(), *folder.resolve().parents):
        if all((path / name).exists() for name in ("config.yaml", "metrics.csv", "checkpoints")):
            raise RecipeError(f"{path} holds a run, and nothing is written into it. Choose another --out.")


def holds_files(folder: Path) -> bool:
    return folder.is_file() or any(not file.name.startswith(".") for file in folder.glob("*"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise RecipeError(f"cannot write {path}: {error.strerror}. What was saved before is intact.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        path.parent.mkdir(exist_ok=True)
        draft.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # Writing for itself, PyTorch does not say that the disk is full.
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())


def read_tensors(path: Path) -> Any:
    """A checkpoint, without running any code that it might hold."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise RecipeError(f"{path} is damaged, or holds more than tensors and plain values") from error


def load_weights(task: Task, model: nn.Module, weights: dict[str, Tensor], prefix: str = "") -> None:
    """`prefix` leads from `model` to the task's network, where it wraps that."""
    try:
        if part := task.part_gated_by_weights:
            own = {key.removeprefix(f"{prefix}{part}."): value for key, value in weights.items()}
            sr.load_state_dict(model.get_submodule(prefix + part), own)
        else:
            model.load_state_dict(weights)
    except (RuntimeError, ValueError) as error:
        raise RecipeError(f"the run's weights do not fit this network. {error}") from error


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record_file(self) -> Path:
        """What the run was begun with: its settings, its data's fingerprints and the task's facts."""
        return self.path / "run.json"

    @property
    def labels_file(self) -> Path:
        return self.path / "labels.json"

    @property
    def module_file(self) -> Path:
        """A copy of the user's model, which is run only if the user names it."""
        return self.path / "model.py"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def history_file(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best_weights_file(self) -> Path:
        return self.path / "checkpoints" / "best.pt"

    @property
    def is_finished(self) -> bool:
        return self.result_file.exists()

    def has_finished(self, config: Config) -> bool:
        """Whether it holds the finished run of `config`."""
        return self.is_finished and not differences(self.read_config(), config)

    def obstacle_to(self, config: Config, extending: bool = False) -> str | None:
        """Why `config` can be neither started nor resumed here, or None."""
        if not self.config_file.exists():
            return "exists and is not a run" if holds_files(self.path) else None
        differing = list(differences(self.read_config(), config))
        if differing == ["epochs"] and not extending:
            return f"holds a run that differs in epochs (`resume {self.path} --epochs N` extends it)"
        if set(differing) - {"epochs"}:
            return f"holds a run that differs in {', '.join(differing)}"
        return "holds a finished run" if self.is_finished and not extending else None

    def other_classes(self, task: Task) -> str | None:
        """A message if the task's classes are not the run's."""
        if self.labels_file.exists() and self.read_labels() != task.labels:
            return f"the data's classes differ from those in {self.labels_file}"
        return None

    def other_inputs(self, task: Task, fingerprints: dict[str, str]) -> str | None:
        """How the task's data or code is not what the run was begun with, or None. Format 1 kept only the classes."""
        if problem := self.other_classes(task):
            return problem
        stored = self.read_record().get("data", fingerprints)
        if changed := [name for name in stored | fingerprints if stored.get(name) != fingerprints.get(name)]:
            return f"the data differs from what {self.path} was begun with, in: {', '.join(changed)}"
        source = task.supplied.module_file
        if source and self.module_file.exists() and source.read_bytes() != self.module_file.read_bytes():
            return f"{source} differs from the code that the run was begun with, which is in {self.module_file}"
        return None

    def begin(self, task: Task, fingerprints: dict[str, str]) -> None:
        """Write what describes the run, and take back the marks of a finished one."""
        self.result_file.unlink(missing_ok=True)
        self.best_weights_file.unlink(missing_ok=True)  # The last checkpoint holds them too.
        settings = task.config.model_dump(mode="json")
        write_bytes(self.config_file, as_yaml({"format": FORMAT} | settings).encode())
        write_json(
            self.record_file, {"format": FORMAT, "settings": settings, "data": fingerprints, "facts": task.facts}
        )
        if task.labels:
            write_json(self.labels_file, task.labels)
        if task.supplied.module_file:
            write_bytes(self.module_file, task.supplied.module_file.read_bytes())

    def task_name(self) -> str:
        return str(self._settings().get("task"))

    def read_config(self) -> Config:
        """Refuses one that was edited since the run began, in more than its epochs and circumstances."""
        settings = self._settings()
        config = checked(upgraded(settings, settings.pop("format", None), self.path))
        if record := self.read_record():
            edits = differences(checked(upgraded(record["settings"], record["format"], self.path)), config)
            if told := [f"{key} was {old} and is now {new}" for key, (old, new) in edits.items() if key != "epochs"]:
                raise RecipeError(
                    f"{self.config_file} was edited after the run began: {'; '.join(told)}. "
                    "Put it back, or start a new run with a copy of it as --config."
                )
        return config

    def read_record(self) -> dict[str, Any]:
        return read_json(self.record_file) if self.record_file.exists() else {}

    def read_facts(self) -> dict[str, Any]:
        """The task's facts. They describe the saved weights, so a run that has none yet starts afresh."""
        has_weights = self.last_checkpoint.exists() or self.best_weights_file.exists()
        return self.read_record().get("facts", {}) if has_weights else {}

    def read_labels(self) -> list[str]:
        return read_json(self.labels_file) if self.labels_file.exists() else []

    def read_result(self) -> dict[str, Any]:
        return read_json(self.result_file)

    def read_history(self) -> list[dict[str, float]]:
        with reading(self.history_file), self.history_file.open(newline="", encoding="utf-8") as file:
            return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]

    def write_history(self, history: list[dict[str, float]]) -> None:
        write_rows(self.history_file, history)

    def write_comparison(self, trial: sr.Comparison) -> None:
        """The table by which the run's rhythm was chosen."""
        rows = [each._asdict() | {"chosen": each is trial.winner} for each in trial.candidates]
        write_rows(self.path / "rhythms.csv", rows)

    def best_weights(self) -> dict[str, Tensor]:
        """Of the best epoch so far, by the validation metric."""
        if self.best_weights_file.exists():
            return read_tensors(self.best_weights_file)
        if not self.last_checkpoint.exists():
            raise RecipeError(f"{self.path} has no checkpoint yet")
        return read_tensors(self.last_checkpoint)["best_weights"]

    def _settings(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise RecipeError(f"{self.path} is not a run: it has no config.yaml")
        return read_yaml(self.config_file)
