"""DVS128 Gesture."""

import hashlib
import re
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import platformdirs
import snntorch as snn
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.data import events
from snn_rhythm_recipes.data.files import MissingDataError, downloading, entries, find, lines, reading, search
from snn_rhythm_recipes.data.splits import Split, Streamed
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task

_CLASSES, _POOL = 11, 4
_SIDE = events.SENSOR_SIDE // _POOL


class Gesture(NamedTuple):
    recording: str
    path: Path
    label: int
    span: tuple[int, int] | None = None
    """Where in an AEDAT file it lies, in microseconds."""


class DvsGesture(Task):
    """Hand and arm gestures, seen by an event camera."""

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
        convolutional: bool = False
        validation: tuple[str, ...] = ("user21_*", "user22_*", "user23_*")
        """Patterns for the training recordings to validate on."""
        test: tuple[str, ...] = ()
        """Patterns for training recordings to test on, in place of the official test set."""

    def download(self, folder: Path) -> None:
        import tonic

        with downloading("DVS128 Gesture"):
            for train in (True, False):
                tonic.datasets.DVSGesture(str(folder), train=train)

    def load(self, folder: Path) -> dict[str, Split]:
        parts = {"train": _gestures(folder, "train")}
        for name in ("test", "validation"):
            patterns = [pattern.lower() for pattern in getattr(self.options, name)]
            chosen = [each for each in parts["train"] if any(fnmatchcase(each.recording, p) for p in patterns)]
            parts["train"] = [each for each in parts["train"] if each not in chosen]
            parts[name] = _gestures(folder, "test") if name == "test" and not patterns else chosen
            if not parts[name]:
                raise RecipeError(f"no recording in {folder} matches data.{name}={patterns}")
        frames = _FrameCache(self.options)
        frames.fill([gesture for gestures in parts.values() for gesture in gestures])
        return {name: Streamed(gestures, frames.read) for name, gestures in parts.items()}

    def build_model(self) -> nn.Module:
        """Frames [T, B, 2, 32, 32] to logits [B, 11]."""
        config, widths = self.config, self.config.model.widths
        if self.options.convolutional:
            layers, inputs = self._convolutions()
            layers += models.hidden_layer(config, len(widths) - 1, inputs, widths[-1])
        else:
            layers = [nn.Flatten(), *models.hidden_layers(config, 2 * _SIDE**2)]
            if isinstance(layers[1], nn.Linear) and widths[0] % 2 == 0:
                layers[1] = sr.FoldTime(_PerPolarity(layers[1]))
        return models.Classifier(layers + models.readout(config, widths[-1], _CLASSES), config)

    def _convolutions(self) -> tuple[list[nn.Module], int]:
        """Two layers of leaky neurons with a rhythm per channel, and the number of their outputs."""
        model, layers, channels = self.config.model, [], (2, 8, 16)
        for index in range(2):
            neuron = snn.Leaky(model.leaky.beta, model.leaky.threshold, model.surrogate.build(), reset_mechanism="zero")
            gated = models.gated(self.config, len(model.widths) + index, neuron, (channels[index + 1], 1, 1))
            layers += [nn.Conv2d(channels[index], channels[index + 1], 4, stride=2, padding=1), gated]
        return [*layers, nn.Flatten()], channels[-1] * (_SIDE // 4) ** 2


class _PerPolarity(nn.Module):
    """The two diagonal blocks of `linear`: each polarity feeds its own half of the layer."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.halves = nn.ModuleList(nn.Linear(linear.in_features // 2, linear.out_features // 2) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([half(part) for half, part in zip(self.halves, x.chunk(2, dim=1), strict=True)], dim=1)


def _gestures(folder: Path, part: str) -> list[Gesture]:
    if root := search(folder, f"ibmGesture{part}"):
        files = [path for recording in entries(root, "user*") for path in entries(recording, "*.npy")]
        if stray := next((path for path in files if not re.fullmatch("[0-9]|10", path.stem)), None):
            raise RecipeError(f"{stray} is not named after a class, 0 to 10")
        return [Gesture(path.parent.name.lower(), path, int(path.stem)) for path in files]
    if (trials := search(folder, f"trials_to_{part}.txt")) is None:
        raise MissingDataError(f"there is no {part} set in {folder}")
    gestures = []
    for name in lines(trials):
        path = find(trials.parent, name)
        labels = events.read_gesture_labels(find(trials.parent, f"{path.stem}_labels.csv"))
        gestures += [Gesture(path.stem.lower(), path, label, (start, end)) for label, start, end in labels]
    return gestures


class _FrameCache:
    """Binned gestures on disk, each named by a hash of the settings and of its source's path, size and age."""

    def __init__(self, options: Any) -> None:
        self.settings = options.steps, options.frames, options.duration_ms, options.pool
        self.folder = platformdirs.user_cache_path("snn_rhythm") / "dvs_gesture"

    def fill(self, gestures: list[Gesture]) -> None:
        missing = [gesture for gesture in gestures if not self._file(gesture).exists()]
        for path in dict.fromkeys(gesture.path for gesture in missing):
            recording = events.read_npy_events(path) if path.suffix.lower() == ".npy" else events.read_aedat(path)
            for gesture in (each for each in missing if each.path == path):
                if gesture.span and gesture.span[0] > recording.t.max(initial=0):
                    raise RecipeError(f"{path} ends before its last labelled gesture begins; is it truncated?")
                self._store(gesture, recording.between(*gesture.span) if gesture.span else recording)

    def read(self, gesture: Gesture, _: np.random.Generator) -> tuple[np.ndarray, int]:
        frames = np.zeros((self.settings[0], 2, _SIDE, _SIDE), dtype=np.float32)
        with reading(self._file(gesture)), np.load(self._file(gesture)) as cached:
            frames.ravel()[cached["places"]] = cached["counts"]
        return frames, gesture.label

    def _store(self, gesture: Gesture, sample: events.Events) -> None:
        steps, kind, duration_ms, pool = self.settings
        by_count = kind == "count"
        frame = (
            events.frames_by_count(sample.t, steps)
            if by_count
            else events.frames_by_duration(sample.t, steps, 1000 * duration_ms)
        )
        frames = events.pooled_frames(sample, frame, steps, _POOL, pool == "max").ravel()
        places = np.flatnonzero(frames).astype(np.uint32)
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as draft:
            np.savez(draft, places=places, counts=frames[places])
        Path(draft.name).replace(self._file(gesture))

    def _file(self, gesture: Gesture) -> Path:
        status = gesture.path.stat()
        key = self.settings, str(gesture.path.resolve()), gesture.span, status.st_size, status.st_mtime_ns
        return self.folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npz"
