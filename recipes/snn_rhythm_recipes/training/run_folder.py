"""A run's folder. Every file is replaced in one step, so a run can be killed at any moment."""

import csv
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings import read_yaml, validated

FORMAT = 1

# A run may be carried on with other values of these.
_CIRCUMSTANCES: Any = {"data_dir": True, "device": True, "workers": True, "model": {"outputs"}}


def identity_of(config: Config) -> dict[str, Any]:
    """The settings that make a run what it is."""
    return config.model_dump(mode="json", exclude=_CIRCUMSTANCES)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_tensors(path: Path) -> Any:
    """A checkpoint, without running any code that it might hold."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise RecipeError(f"{path} is damaged, or holds more than tensors and plain values") from error


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best_weights_file(self) -> Path:
        return self.path / "checkpoints" / "best.pt"

    @property
    def is_finished(self) -> bool:
        return self.result_file.exists()

    def obstacle_to(self, config: Config) -> str | None:
        """Why `config` can be neither started nor resumed here, or None."""
        if not self.config_file.exists():
            foreign = self.path.is_file() or any(not file.name.startswith(".") for file in self.path.glob("*"))
            return "exists and is not a run" if foreign else None
        if differing := self.differences_from(config):
            return f"holds a run that differs in {', '.join(differing)}"
        return "holds a finished run" if self.is_finished else None

    def differences_from(self, config: Config) -> list[str]:
        """The top-level settings in which the stored run differs."""
        stored, wanted = (identity_of(each) for each in (self.read_config(), config))
        return [key for key in wanted if stored[key] != wanted[key]]

    def write_config(self, config: Config) -> None:
        with replacing(self.config_file) as draft:
            settings = {"format": FORMAT} | config.model_dump(mode="json")
            draft.write_text(yaml.safe_dump(settings, sort_keys=False, default_flow_style=None), encoding="utf-8")

    def read_config(self) -> Config:
        if not self.config_file.is_file():
            raise RecipeError(f"{self.path} is not a run: it has no config.yaml")
        settings = read_yaml(self.config_file)
        if (version := settings.pop("format", None)) != FORMAT:
            raise RecipeError(f"{self.path} has format {version}, and this release reads format {FORMAT}")
        return validated(Config, settings)

    def read_result(self) -> dict[str, Any]:
        return json.loads(self.result_file.read_bytes())

    def check_labels(self, labels: list[str]) -> None:
        """Refuse data whose classes are not those that the run was begun with."""
        path = self.path / "labels.json"
        if path.exists() and json.loads(path.read_bytes()) != labels:
            raise RecipeError(f"the data's classes differ from those in {path}")

    def write_history(self, history: list[dict[str, float]]) -> None:
        with replacing(self.path / "metrics.csv") as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(history[0]))
            writer.writeheader()
            writer.writerows(history)

    def best_weights(self) -> dict[str, Tensor]:
        """Of the best epoch so far, by the validation metric."""
        if self.best_weights_file.exists():
            return read_tensors(self.best_weights_file)
        if not self.last_checkpoint.exists():
            raise RecipeError(f"{self.path} has no checkpoint yet")
        return read_tensors(self.last_checkpoint)["best_weights"]
