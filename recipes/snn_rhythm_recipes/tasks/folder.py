"""The user's own recordings, events or arrays."""

import math
import statistics
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import AutoRule, Config, LayerRule, Section
from snn_rhythm_recipes.data.events import TimeUnit
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.models.families import OwnModule
from snn_rhythm_recipes.own_data import encodings
from snn_rhythm_recipes.own_data.batches import Moments, Recordings
from snn_rhythm_recipes.own_data.holdout import divide, settle_classes
from snn_rhythm_recipes.own_data.layout import list_files
from snn_rhythm_recipes.own_data.own_module import OwnClassifier, construct
from snn_rhythm_recipes.own_data.samples import Inventory, list_datasets
from snn_rhythm_recipes.settings.user_code import failure
from snn_rhythm_recipes.support.progress import progress
from snn_rhythm_recipes.task import Task

_EXAMPLES = 8


class OwnData(Task):
    """Your own audio, events or arrays, in class folders or listed in a manifest."""

    families = (*Task.families, "plif", "adlif", "module")
    fits_rhythm = True
    layout = (
        "The folder must hold a folder of recordings for each class, possibly within train/, validation/ and test/; "
        "or a CSV file with the columns file and label, and possibly split and group."
    )

    class Options(Section):
        kind: encodings.Kind | None = None
        """What the recordings are, if the guess is wrong."""
        validation: Annotated[float, Field(gt=0, le=0.45)] = 0.15
        test: Annotated[float, Field(ge=0, le=0.45)] = 0.15
        """The shares to hold out, where the data does not say."""
        step_ms: PositiveFloat | None = None
        """The duration of a frame of events."""
        time_unit: TimeUnit | None = None
        """That of the times in arrays of events, where it is not tonic's."""
        max_steps: PositiveInt = 6000
        """A longer recording is refused."""
        standardize: bool | None = None
        """Give each feature zero mean and unit deviation. By default that is done to all but spikes and events."""
        augment: bool = True
        """Vary audio and event frames at random in training."""
        allow_copies: bool = False
        """Whether equal files may lie in different splits, as synthetic ones can by chance."""
        match_case: bool = False
        """Whether labels that differ only in letter case are different classes."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._notes: list[str] = []
        self._steps = (0, 0)
        self._example: Tensor | None = None

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if isinstance(config.model, OwnModule):
            config.refuse("rhythm.layer_periods", "your module's layers have no numbers")
            if config.rhythm.rule not in ("auto", "sample"):
                raise RecipeError("rhythm.rule: your own module takes auto or sample")

    @property
    def encoding(self) -> encodings.Encoding:
        return encodings.restored(self.facts["encoding"])

    def load(self, folder: Path) -> dict[str, Split]:
        options, datasets = self.options, self.supplied.datasets
        inventory = list_files(folder) if datasets is None else list_datasets(datasets)
        self.labels, self._notes = settle_classes(inventory, options.match_case), inventory.notes
        if len(self.labels) < 2:
            raise RecipeError(f"at least two classes are needed, and the data has {self.labels}. {self.layout}")
        parts = divide(inventory, options.validation, options.test, options.allow_copies)
        is_new = "encoding" not in self.facts
        sources = [sample.source for sample in inventory.samples]
        encoding = (
            encodings.choose(sources, options.kind, options.step_ms, options.max_steps, options.time_unit)
            if is_new
            else self.encoding
        )
        self._refuse_idle_options(inventory, encoding)
        # A user's module may take one length only, or run each length apart.
        may_stretch = not isinstance(self.config.model, OwnModule)
        splits = {
            name: Recordings(part, self.labels, encoding, options.augment and name == "train", may_stretch)
            for name, part in parts.items()
        }
        lengths = self._read_all(splits, encoding, is_new)
        self.facts["encoding"] = encoding.model_dump(mode="json")
        self._steps = min(lengths), max(lengths)
        # The rhythm is fitted to a few training samples of the usual length.
        usual, train = statistics.median_low(lengths), splits["train"]
        nearest = np.argsort(np.abs(np.subtract(lengths, usual)), kind="stable")[:_EXAMPLES]
        plain = Recordings(train.samples, self.labels, encoding)
        self._example = plain.batch(nearest, np.random.default_rng(0))[0][:usual]
        return dict(splits)

    def encode(self, path: Path) -> np.ndarray:
        return self.encoding(path)

    def input_encoding(self) -> dict[str, Any]:
        return self.encoding.exported()

    def build_model(self) -> nn.Module:
        """[T, B, ...] and optionally lengths [B], to logits [B, classes]. It carries `labels` and `encode`."""
        config, shape = self.config, self.encoding.shape
        model: Any
        if isinstance(config.model, OwnModule):
            model = self._own_classifier(config.model, shape)
        else:
            layers, inputs = [nn.Flatten()] * (len(shape) > 1), math.prod(shape)
            if encodings.has_frames(shape):
                layers, inputs = models.convolutions(config, shape)  # type: ignore[assignment]
            readout = models.readout(config, config.model.widths[-1], len(self.labels))
            model = models.Classifier([*layers, *models.hidden_layers(config, inputs), *readout], config)
            if isinstance(config.rhythm, AutoRule):
                self._gate(model.net, self._example)
        model.labels, model.encode = self.labels, self.encoding
        return model

    def unpadded(self, batch: Batch) -> Batch:
        """The longer half of the samples, cut to the median length."""
        (x, labels, lengths), usual = batch, int(batch[2].median())
        kept = lengths >= usual
        return x[:usual, kept], labels[kept], lengths[kept].clamp(max=usual)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch[0], batch[2])

    def describe(self, model: Any, splits: dict[str, Split]) -> str:
        names = ", ".join(self.labels[:12]) + ", ..." * (len(self.labels) > 12)
        settings, weights = self.config.model, sum(weight.numel() for weight in model.parameters())
        front = "two convolutions and " * encodings.has_frames(self.encoding.shape)
        network = settings.name if isinstance(settings, OwnModule) else f"{front}{settings.family} {settings.widths}"
        notes, is_apart = (
            [*self._notes],
            isinstance(model, OwnClassifier) and not (model.takes_lengths or model.is_causal),
        )
        if is_apart and self._steps[0] < self._steps[1]:
            notes.append(
                f"{network} runs each length apart, which is slow; outputs for each step, or `lengths`, avoid that"
            )
        if not self.config.control and all(
            part.is_always_on for part in model.modules() if isinstance(part, sr.Rhythm)
        ):
            notes.append("no layer has a rhythm; a further layer would get one, and rhythm.duty=0.5 gates these")
        return "\n".join(
            [
                *(f"Note: {note}" for note in notes),
                f"Classes: {len(self.labels)} ({names})",
                "Samples: " + ", ".join(f"{len(split)} {name}" for name, split in splits.items()),
                f"Encoding: {self.encoding}{', standardised' * bool(self.encoding.mean)}",
                "Steps: {} to {}".format(*self._steps),
                f"Network: {network}, {weights:,} parameters",
                f"Rhythm:\n{sr.summary(model)}",
            ]
        )

    def _refuse_idle_options(self, inventory: Inventory, encoding: encodings.Encoding) -> None:
        config, given = self.config, {sample.split for sample in inventory.samples}
        if self.supplied.datasets is not None:
            for key in ("data_dir", "data.match_case", "data.allow_copies"):
                config.refuse(key, "the data is a dataset")
        if "validation" in given:
            config.refuse("data.validation", "the data has a validation set")
        if given & {"validation", "test"}:
            config.refuse("data.test", "the data comes split")
        if encoding.kind != "events":
            for key in ("data.step_ms", "data.time_unit"):
                config.refuse(key, f"it is for events, and these are {encoding.kind}")
        is_varied = encoding.kind == "audio" or (encoding.kind == "events" and encodings.has_frames(encoding.shape))
        if self.options.augment and not is_varied:
            config.refuse("data.augment", "only audio and a camera's events are varied")

    def _read_all(self, splits: dict[str, Recordings], encoding: encodings.Encoding, is_new: bool) -> list[int]:
        """Meets any bad file before training does, and measures the training set. Gives that set's lengths."""
        wanted, moments, lengths = self.options.standardize, Moments(), []
        is_measured = is_new and (encoding.kind != "events" if wanted is None else wanted)
        for name, split in splits.items():
            for sample in progress(split.samples, f"reading {name}"):
                x = split.read(sample)
                if name == "train":
                    lengths.append(len(x))
                    if is_measured:
                        moments.add(x)
        if max(lengths) == 1:
            raise RecipeError(f"every sample has a single step, of {encoding}; the first axis must be time")
        if is_measured and (wanted or not moments.are_spikes):
            encoding.mean, encoding.deviation = tuple(moments.mean.tolist()), tuple(moments.deviation.tolist())
        return lengths

    def _own_classifier(self, settings: OwnModule, shape: tuple[int, ...]) -> nn.Module:
        if self.supplied.module is None:
            name = settings.name or "CLASS"
            raise RecipeError(
                f"this needs your own code, which is run only if you name it: --model FILE.py:{name}, "
                "or code= in Python. A run that was begun from a file keeps a copy of it as model.py."
            )
        model = OwnClassifier(
            construct(self.supplied.module, settings, shape, len(self.labels)), settings, len(self.labels)
        )
        if self._example is not None:
            self._try_out(model, self._example)
        model.is_causal = self.facts["causal"]
        if any(isinstance(part, sr.Gated) for part in model.modules()) and not self.config.control:
            if self.config.rhythm.rule != "auto":
                raise RecipeError(f"rhythm.rule would have no effect: {settings.name} has rhythms of its own")
            self.config.refuse("rhythm", f"{settings.name} has rhythms of its own")
        else:
            self._gate(sr.ungate(model.module), None if self._example is None else model.arguments(self._example))
        sr.reset(model)
        model.module = sr.compile(model.module, engine=self.config.engine)
        return model

    def _try_out(self, model: OwnClassifier, example: Tensor) -> None:
        try:
            with torch.no_grad():
                y = model.eval().outputs(example)
        except RecipeError:
            raise
        except Exception as error:
            axes = "batch, steps" if model.settings.batch_first else "steps, batch"
            raise RecipeError(
                f"{model.settings.name} failed on an input of [{axes}, ...] = {list(model.arranged(example).shape)}, "
                f"with {failure(error)}"
            ) from error
        if y.ndim == 2:
            self.config.refuse("model.pooling", f"{model.settings.name} gives logits, not outputs for each step")
        sr.reset(model.train())
        self.facts["causal"] = model.proves_causal(example)

    def _gate(self, net: nn.Module, example: Any) -> None:
        """A run that is reopened gates the layers that it had, and takes their rhythms from its weights."""
        rule = self.config.rhythm
        options: dict[str, Any] = {"reset_on_wake": rule.reset_on_wake}
        try:
            if "gated" not in self.facts:
                given = rule.model_dump(include={"period", "duty", "phase"}, exclude_none=True)
                if isinstance(rule, LayerRule):
                    given["phase"] = (0, given["phase"])
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "every layer was left")  # `describe` says so, in our terms.
                    sr.gate_model(net, example, seed=self.config.seed, **given, **options)
                self.facts["gated"] = [name for name, part in net.named_modules() if isinstance(part, sr.Gated)]
                if not self.config.control:
                    return
                sr.ungate(net)
            for name in self.facts["gated"]:
                sr.gate(net.get_submodule(name), sr.Rhythm.always_on(), **options)
        except (ValueError, AttributeError, sr.UnsupportedNeuronError) as error:
            raise RecipeError(f"cannot give the network a rhythm: {error}") from error
