"""What a task provides, and where tasks are found."""

import inspect
from abc import ABC, abstractmethod
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from snn_rhythm_recipes.config import Config, Section
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError, unknown

ENTRY_POINT_GROUP = "snn_rhythm.tasks"

Scores = dict[str, tuple[Tensor | float, Tensor | float]]
"""For each measure, a sum and the count by which it is to be divided."""


class Task(ABC):
    """Data, model, loss and metric. The defaults suit a classifier whose batches are ([T, B, ...], [B] labels).

    Its presets are in `<name>.yaml`, beside the module that defines it.
    """

    metric: ClassVar[str] = "accuracy"
    higher_is_better: ClassVar[bool] = True
    families: ClassVar[tuple[str, ...]] = ("ffsnn", "srnn", "lsnn", "asrnn", "dh-sfnn", "dh-srnn")
    layout: ClassVar[str] = ""
    """What the data folder must hold, and how to get it. Empty for a task that needs no files."""
    Options: ClassVar[type[Section]] = Section
    """The settings under `data`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: Any = self.Options.model_validate(config.data)
        self.labels: list[str] = []
        """The names of the classes, where `load` finds them in the data."""

    @classmethod
    def presets_file(cls, name: str) -> Path:
        return Path(inspect.getfile(cls)).with_name(f"{name}.yaml")

    @abstractmethod
    def load(self, folder: Path) -> dict[str, Split]:
        """The splits "train", "validation" and "test"."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The untrained network, from the config alone."""

    def download(self, folder: Path) -> None:
        """Fetch the dataset into `folder`, checking its checksums."""
        raise RecipeError(f"{self.config.task} cannot be downloaded. {self.layout}")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=self.config.optim.label_smoothing)

    def score(self, model: nn.Module, batch: Batch) -> Scores:
        logits, labels = model(batch[0]), batch[1]
        return {
            "accuracy": ((logits.argmax(dim=1) == labels).sum(), len(labels)),
            "loss": (F.cross_entropy(logits, labels, reduction="sum"), len(labels)),
        }

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """The reported measures, from the means of `score` over a split."""
        return means

    def save_figures(self, model: nn.Module, splits: dict[str, Split], folder: Path) -> None:  # noqa: B027
        """Draw anything particular to the task into the run's folder."""

    def is_better(self, value: float, than: float) -> bool:
        return value > than if self.higher_is_better else value < than


_registered: dict[str, type[Task]] = {}


def register_task(name: str, task: type[Task]) -> None:
    """Make a task known in this process. Packages use the `snn_rhythm.tasks` entry points instead."""
    if name in task_names():
        raise ValueError(f"there is already a task named {name!r}")
    _registered[name] = task


def task_names() -> list[str]:
    return sorted({*metadata.entry_points(group=ENTRY_POINT_GROUP).names, *_registered})


def task_class(name: str) -> type[Task]:
    if name not in task_names():
        raise RecipeError(unknown("task", name, task_names()))
    return _registered.get(name) or metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
