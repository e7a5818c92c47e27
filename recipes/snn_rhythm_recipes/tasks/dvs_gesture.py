"""DVS128 Gesture."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Config, RampRule, Section
from snn_rhythm_recipes.data import events
from snn_rhythm_recipes.data.cache import SampleCache
from snn_rhythm_recipes.data.digests import refuse_copied_folders
from snn_rhythm_recipes.data.files import MissingDataError, entries, fetch, find, lines, search, subfolders, unwrapped
from snn_rhythm_recipes.data.splits import Split, Streamed
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.models.families import Adaptive
from snn_rhythm_recipes.support.progress import progress
from snn_rhythm_recipes.task import Task

_CLASSES, _POOL = 11, 4
_SIDE = events.GESTURE_SENSOR[0] // _POOL
_SOURCE = "https://api.figshare.com/v2/file/download/"
_ARCHIVES = {
    "ibmGestureTrain.tar.gz": ("38022171", "3a8f0d4120a166bac7591f77409cb105"),
    "ibmGestureTest.tar.gz": ("38020584", "56070e45dadaa85fff82e0fbfbc06de5"),
}


class Gesture(NamedTuple):
    recording: str
    path: Path
    label: int
    span: tuple[int, int] | None = None
    """Where in an AEDAT file it lies, in microseconds."""


class DvsGesture(Task):
    """Hand and arm gestures, seen by an event camera."""

    classes = tuple(map(str, range(_CLASSES)))
    layout = (
        "The folder must hold tonic's ibmGestureTrain/ and ibmGestureTest/, or IBM's *.aedat and *_labels.csv files "
        "with trials_to_train.txt and trials_to_test.txt. To fetch the former: "
        "snn-rhythm train dvs-gesture --data DIR --download"
    )

    class Options(Section):
        steps: PositiveInt = 500
        frames: Literal["duration", "count"] = "duration"
        """Frames of equal duration, as in the paper, or with equal numbers of events, as in the authors' code."""
        duration_ms: PositiveInt = 7500
        """What frames of equal duration span together. A longer gesture is squeezed to fit."""
        pool: Literal["sum", "max"] = "sum"
        logarithmic: bool = False
        """Whether the network gets log(1 + count), which evens out bright and dim scenes."""
        augment: bool = False
        """Whether each training gesture is moved at random, by up to two blocks each way."""
        convolutional: bool = False
        """Whether two convolutions come before one hidden layer."""
        validation: tuple[str, ...] = ("user21_*", "user22_*", "user23_*")
        """Patterns for the training recordings to validate on."""
        test: tuple[str, ...] = ()
        """Patterns for training recordings to test on, in place of the official test set."""

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.data["frames"] == "count":
            config.refuse("data.duration_ms", "data.frames is count")
        if config.data["convolutional"] and len(config.model.widths) > 1:
            config.refuse("model.widths", "one layer follows the convolutions; data.convolutional=false allows more")

    @classmethod
    def hidden_layers(cls, config: Config) -> Sequence[int]:
        return range(len(config.model.widths))[-1 if config.data["convolutional"] else 0 :]

    @classmethod
    def gated_layers(cls, config: Config) -> Sequence[int]:
        return range(cls.hidden_layers(config)[0], len(config.model.widths) + 2 * config.data["convolutional"])

    def download(self, folder: Path) -> None:
        download_gestures(folder)

    def load(self, folder: Path) -> dict[str, Split]:
        parts = {"train": _gestures(folder, "train")}
        for name in ("test", "validation"):
            patterns = [pattern.lower() for pattern in getattr(self.options, name)]
            chosen = [each for each in parts["train"] if any(fnmatchcase(each.recording, p) for p in patterns)]
            parts["train"] = [each for each in parts["train"] if each not in chosen]
            parts[name] = _gestures(folder, "test") if name == "test" and not patterns else chosen
            if not parts[name]:
                raise RecipeError(f"no recording in {folder} matches data.{name}={patterns}")
        tested, others = (
            {each.recording for name in names for each in parts[name]} for names in (["test"], ["train", "validation"])
        )
        if shared := tested & others:
            raise RecipeError(f"the recording {min(shared)} is in both the training and the test set of {folder}")
        # tonic's copy has 1,077 and 264 gestures, and IBM's 1,176 and 288, so their scores cannot be compared.
        self.facts["dataset"] = "IBM's AEDAT files" if parts["test"][0].span else "tonic's copy"
        frames = _FrameCache(self.options)
        frames.fill([gesture for gestures in parts.values() for gesture in gestures])
        varied = {"train": frames.read_shifted} if self.options.augment else {}
        return {name: Streamed(gestures, varied.get(name, frames.read)) for name, gestures in parts.items()}

    def encode(self, path: Path) -> np.ndarray:
        return _frames(_read_recording(path), self.options)

    def describe(self, model: nn.Module, splits: dict[str, Split]) -> str:
        return f"{self.facts['dataset']}: " + ", ".join(f"{len(split)} {name}" for name, split in splits.items())

    def input_encoding(self) -> dict[str, Any]:
        description = f"events of each polarity, in blocks of {_POOL} × {_POOL} pixels, binned by the `options`"
        return {"shape": [2, _SIDE, _SIDE], "description": description, "options": self.options.model_dump()}

    def build_model(self) -> nn.Module:
        """Frames [T, B, 2, 32, 32] to logits [B, 11]."""
        config, widths = self.config, self.config.model.widths
        if self.options.convolutional:
            layers, inputs = models.convolutions(config, (2, _SIDE, _SIDE))
            layers += models.hidden_layer(config, len(widths) - 1, inputs, widths[-1])
        else:
            layers = [nn.Flatten(), *models.hidden_layers(config, 2 * _SIDE**2)]
            if isinstance(layers[1], nn.Linear) and widths[0] % 2 == 0:
                self._split_by_polarity(layers)
        readout: list[Any] = models.readout(config, widths[-1], _CLASSES)
        if isinstance(config.model, Adaptive):
            nn.init.xavier_uniform_(readout[0].weight)
        return models.Classifier(layers + readout, config)

    def _split_by_polarity(self, layers: list[nn.Module]) -> None:
        """Make the first layer two, as the authors have: each with its own weights and its own ramp."""
        config, half = self.config, self.config.model.widths[0] // 2
        halves = [nn.Linear(_SIDE**2, half) for _ in range(2)]
        if isinstance(config.model, Adaptive):
            for linear in halves:
                nn.init.xavier_uniform_(linear.weight)
                nn.init.zeros_(linear.bias)
        layers[1] = sr.FoldTime(_PerPolarity(halves))
        if isinstance(config.rhythm, RampRule) and not config.control:
            ramp, neurons = config.rhythm.build(0, half, 0, None), next(n for n in layers if isinstance(n, sr.Gated))
            neurons.rhythm = sr.Rhythm.from_steps(*(steps.repeat(2) for steps in (ramp.period, ramp.on, ramp.shift)))


def download_gestures(folder: Path) -> None:
    """Fetch tonic's copy, to where `tonic.datasets.DVSGesture(folder)` looks for it."""
    for name, (number, md5) in _ARCHIVES.items():
        fetch(_SOURCE + number, md5, folder / "DVSGesture", unpack=True, name=name)


class _PerPolarity(nn.Module):
    """Each polarity feeds its own half of the layer."""

    def __init__(self, halves: list[nn.Linear]) -> None:
        super().__init__()
        self.halves = nn.ModuleList(halves)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([half(part) for half, part in zip(self.halves, x.chunk(2, dim=1), strict=True)], dim=1)


def _gestures(folder: Path, part: str) -> list[Gesture]:
    if root := search(folder, f"ibmGesture{part}", wanted=Path.is_dir):
        recordings = [path for path in subfolders(unwrapped(root)) if path.name.lower().startswith("user")]
        refuse_copied_folders({recording: set() for recording in recordings})
        files = [path for recording in recordings for path in entries(recording, "*.npy")]
        if stray := next((path for path in files if not re.fullmatch("[0-9]|10", path.stem)), None):
            raise RecipeError(f"{stray} is not named after a class, 0 to 10")
        return [Gesture(path.parent.name.lower(), path, int(path.stem)) for path in files]
    if (trials := search(folder, f"trials_to_{part}.txt")) is None:
        raise MissingDataError(f"there is no {part} set in {folder}")
    gestures = []
    for name in dict.fromkeys(line.replace("\\", "/").rpartition("/")[2].lower() for line in lines(trials)):
        path = find(trials.parent, name)
        labels = events.read_gesture_labels(find(trials.parent, f"{path.stem}_labels.csv"))
        gestures += [Gesture(path.stem.lower(), path, label, (start, end)) for label, start, end in labels]
    return gestures


def _read_recording(path: Path) -> events.Events:
    recording = events.read_events(path)
    if not recording.within(events.GESTURE_SENSOR).all():
        raise RecipeError(f"{path} has events outside the 128 × 128 sensor")
    return recording


def _frames(sample: events.Events, options: Any) -> np.ndarray:
    if options.frames == "count":
        frame = events.frames_by_count(sample.t, options.steps)
    else:
        frame = events.frames_by_duration(sample.t, options.steps, 1000 * options.duration_ms)
    counts = events.pooled_frames(sample, frame, options.steps, _POOL, options.pool == "max")
    return np.log1p(counts) if options.logarithmic else counts


class _FrameCache:
    """Binned gestures, each known by the settings and by its source's path, size and age."""

    def __init__(self, options: Any) -> None:
        self.options = options
        binning = options.model_dump(include={"steps", "frames", "duration_ms", "pool", "logarithmic"})
        self.cache = SampleCache(("dvs-gesture", binning))

    def fill(self, gestures: list[Gesture]) -> None:
        missing = [gesture for gesture in gestures if self._key(gesture) not in self.cache]
        for path in progress(dict.fromkeys(gesture.path for gesture in missing), "binning", "file"):
            recording = _read_recording(path)
            for gesture in (each for each in missing if each.path == path):
                if gesture.span and gesture.span[0] > recording.t.max(initial=0):
                    raise RecipeError(f"{path} ends before its last labelled gesture begins; is it truncated?")
                sample = recording.between(*gesture.span) if gesture.span else recording
                self.cache[self._key(gesture)] = _frames(sample, self.options)

    def read(self, gesture: Gesture, _: np.random.Generator) -> tuple[np.ndarray, int]:
        return self.cache[self._key(gesture)], gesture.label

    def read_shifted(self, gesture: Gesture, rng: np.random.Generator) -> tuple[np.ndarray, int]:
        return events.shifted(self.read(gesture, rng)[0], rng), gesture.label

    def _key(self, gesture: Gesture) -> object:
        status = gesture.path.stat()
        return str(gesture.path.resolve()), gesture.span, status.st_size, status.st_mtime_ns
