"""What a task provides, and where tasks are found."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm_recipes.config import AutoRule, Config, Section
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.models.families import BUNDLED, FAMILIES
from snn_rhythm_recipes.support.registry import Registry

Scores = dict[str, tuple[Tensor | float, Tensor | float]]
"""For each measure, a sum and the count by which it is to be divided."""


class Prediction(NamedTuple):
    """The likeliest class of a file."""

    file: str
    label: str
    probability: float


class Answers(NamedTuple):
    """What a network gave beside the truth, as two arrays of one length, for a report to draw."""

    given: np.ndarray
    truth: np.ndarray
    name: str | None = None
    """That of the value. None for the numbers of classes."""
    are_steps: bool = False
    """Whether they follow each other in time."""


class Supplied(NamedTuple):
    """What the user hands over beside the settings, which a run folder cannot hold."""

    module: Any = None
    """A module, or what makes one."""
    module_file: Path | None = None
    datasets: Any = None
    """A `Dataset`, or a mapping from the splits' names to them."""


class Task(ABC):
    """Data, model, loss and metric. The defaults suit a classifier whose batches are ([T, B, ...], [B] labels).

    Its presets are in `<name>.yaml`, beside the module that defines it.
    """

    metric: ClassVar[str] = "accuracy"
    higher_is_better: ClassVar[bool] = True
    families: ClassVar[tuple[str, ...]] = ("ffsnn", "srnn", "lsnn", "asrnn", "dh-sfnn", "dh-srnn")
    """The bundled model families that suit it. Those that users register suit every task."""
    classes: ClassVar[tuple[str, ...]] = ()
    """The names of the classes, where they do not depend on the data."""
    layout: ClassVar[str] = ""
    """What the data folder must hold, and how to get it. Empty for a task that needs no files."""
    fits_rhythm: ClassVar[bool] = False
    """Whether `build_model` knows the `auto` rule."""
    has_pixels: ClassVar[bool] = False
    """Whether the input is an image's brightness from 0 to 1, so that a report sizes noise and attacks in 255ths."""
    Options: ClassVar[type[Section]] = Section
    """The settings under `data`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: Any = self.Options.model_validate(config.data)
        self.labels: list[str] = []
        """The names of the classes, where `load` finds them in the data."""
        self.facts: dict[str, Any] = {}
        """What else `load` finds out, as JSON. A run keeps it, and gives it back before `load` and `build_model`."""
        self.supplied = Supplied()

    @property
    def is_share(self) -> bool:
        """Whether the metric is a share of the samples, from 0 to 1."""
        return self.metric == "accuracy"

    @property
    def baseline(self) -> str | None:
        """The name of the trivial answer that `score_baseline` scores, if the task has one."""
        return None

    @property
    def part_gated_by_weights(self) -> str | None:
        """The name of the model's child that holds all its weights, if they say which rhythms and gains it has."""
        return None

    @classmethod
    def presets_file(cls, name: str) -> Path:
        return Path(inspect.getfile(cls)).with_name(f"{name}.yaml")

    @classmethod
    def check_family(cls, task: str, family: str) -> None:
        suited = [*cls.families, *(name for name in FAMILIES.names() if name not in BUNDLED)]
        if family == "module" and family not in suited:
            raise RecipeError(f"your own module trains on the folder task, or on a Dataset, and not on {task}")
        if family not in suited:
            raise RecipeError(f"model.family: {unknown(f'family for {task}', family, suited)}")

    @classmethod
    def check_settings(cls, config: Config) -> None:
        """Refuse, by `config.refuse`, each setting that this task would not use."""
        if isinstance(config.rhythm, AutoRule) and not cls.fits_rhythm:
            raise RecipeError(f"rhythm.rule: {config.task} takes sample, ramp or pulse")
        config.model.check(config, cls.hidden_layers(config))
        config.rhythm.check(config, cls.gated_layers(config))
        config.optim.check(config)

    @classmethod
    def hidden_layers(cls, config: Config) -> Sequence[int]:
        """The numbers of the layers that have the family's neurons."""
        return range(len(config.model.widths))

    @classmethod
    def gated_layers(cls, config: Config) -> Sequence[int]:
        """The numbers of the layers that have rhythms."""
        return cls.hidden_layers(config)

    @abstractmethod
    def load(self, folder: Path) -> dict[str, Split]:
        """The splits "train", "validation" and, if there is one, "test"."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The untrained network, from the config, the labels and the facts."""

    def download(self, folder: Path) -> None:
        """Fetch the dataset into `folder`, checking its checksums."""
        raise RecipeError(f"{self.config.task} cannot be downloaded. {self.layout or 'It needs no files.'}")

    def encode(self, path: Path) -> np.ndarray:
        """A file as the network's input, float32 [T, ...]. A classifier that defines this can `predict`."""
        raise RecipeError(f"{self.config.task} does not label single files")

    def predictions(self, model: nn.Module, file: str) -> Iterator[Any]:
        """The named tuples that `predict` gives for a file."""
        with torch.no_grad():
            probabilities = model(torch.from_numpy(self.encode(Path(file)))[:, None])[0].softmax(dim=0)
        best, names = int(probabilities.argmax()), self.labels or self.classes
        yield Prediction(file, names[best] if names else str(best), float(probabilities[best]))

    def input_encoding(self) -> dict[str, Any]:
        """For an exported file, as JSON: the "shape" of one step of one sample, and a "description" of its making."""
        raise RecipeError(f"{self.config.task} cannot be exported step by step: its task defines no input_encoding")

    def output_encoding(self) -> dict[str, Any] | None:
        """For an exported file, as JSON: what its output means, where the labels do not say it all."""
        return None

    def compare_rhythms(self, model: Any, score: Callable[[nn.Module], float], quiet: bool) -> sr.Comparison | None:
        """Gate the untrained `model` as `sr.compare` finds best by `score`, if the task leaves its rhythm open."""
        return None

    def describe(self, model: nn.Module, splits: dict[str, Split]) -> str:
        """What to tell the user before training starts."""
        return ""

    def unpadded(self, batch: Batch) -> Batch:
        """A part of `batch` that has no padding, for measures that see every step."""
        return batch

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch[0])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(self.logits(model, batch), batch[1], label_smoothing=self.config.optim.label_smoothing)

    def score(self, model: nn.Module, batch: Batch) -> Scores:
        logits, labels = self.logits(model, batch), batch[1]
        return {
            "accuracy": ((logits.argmax(dim=1) == labels).sum(), len(labels)),
            "loss": (F.cross_entropy(logits, labels, reduction="sum"), len(labels)),
        }

    def score_baseline(self, batch: Batch) -> Scores:
        """As `score`, for the trivial answer."""
        raise NotImplementedError

    def answers(self, model: nn.Module, batch: Batch) -> Answers | None:
        """For the report's confusion matrix, or its predictions against the truth."""
        return None

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """The reported measures, from the means of `score` over a split."""
        return means

    def save_figures(self, model: nn.Module, splits: dict[str, Split], folder: Path) -> None:  # noqa: B027
        """Draw anything particular to the task into the run's folder."""

    def is_better(self, value: float, than: float) -> bool:
        return value > than if self.higher_is_better else value < than

    def meets_target(self, value: float) -> bool:
        return self.config.stop_at is not None and not self.is_better(self.config.stop_at, value)


TASKS: Registry[Task] = Registry("task", "snn_rhythm.tasks")


def register_task(name: str, task: type[Task]) -> None:
    """Make a task known in this process. Packages use the `snn_rhythm.tasks` entry points instead."""
    TASKS.add(name, task)


def task_names() -> list[str]:
    return TASKS.names()


def task_class(name: str) -> type[Task]:
    return TASKS[name]
