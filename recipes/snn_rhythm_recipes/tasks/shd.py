"""Spiking Heidelberg Digits."""

import functools
from pathlib import Path

import h5py
import numpy as np
from pydantic import PositiveInt
from torch import nn

from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.data.events import frames_by_duration
from snn_rhythm_recipes.data.files import downloading, find, reading
from snn_rhythm_recipes.data.splits import Split, Streamed, hold_out
from snn_rhythm_recipes.task import Task

_UNITS, _CLASSES = 700, 20
_SECOND = 1_000_000
_SETTLING_STEPS = 11


class SpikingDigits(Task):
    """Spoken digits in English and German, as spikes from a model of the inner ear."""

    layout = (
        "The folder must hold shd_train.h5 and shd_test.h5. To fetch them: snn-rhythm train shd --data DIR --download"
    )

    class Options(Section):
        steps: PositiveInt = 1000
        """Frames in a sample's first second."""

    def download(self, folder: Path) -> None:
        import tonic

        with downloading("SHD"):
            for train in (True, False):
                tonic.datasets.SHD(str(folder), train=train)

    def load(self, folder: Path) -> dict[str, Split]:
        samples, test = (_read_samples(find(folder, f"shd_{part}.h5")) for part in ("train", "test"))
        train, validation = ([samples[index] for index in part] for part in hold_out(len(samples), 0.1))
        read = functools.partial(_binned, self.options.steps)
        return {"train": Streamed(train, read), "validation": Streamed(validation, read), "test": Streamed(test, read)}

    def build_model(self) -> nn.Module:
        config = self.config
        layers = models.hidden_layers(config, _UNITS) + models.readout(config, config.model.widths[-1], _CLASSES)
        return models.Classifier(layers, config, skip=_SETTLING_STEPS)


Sample = tuple[np.ndarray, np.ndarray, int]
"""Spike times in seconds, their units, and the label."""


def _read_samples(path: Path) -> list[Sample]:
    with reading(path), h5py.File(path) as file:
        samples = list(zip(file["spikes/times"][:], file["spikes/units"][:], map(int, file["labels"][:]), strict=True))
        for index, (times, units, label) in enumerate(samples):
            valid_spikes = len(times) == len(units) and (times >= 0).all() and ((units >= 0) & (units < _UNITS)).all()
            if not (valid_spikes and np.isfinite(times).all() and 0 <= label < _CLASSES):
                raise ValueError(f"sample {index} has a time, a unit or a label out of range")
    return samples


def _binned(steps: int, sample: Sample, _: np.random.Generator) -> tuple[np.ndarray, int]:
    times, units, label = sample
    counts = np.zeros((steps, _UNITS), dtype=np.float32)
    np.add.at(
        counts, (frames_by_duration((times.astype(np.float64) * _SECOND).round(), steps, _SECOND), units), np.float32(1)
    )
    return counts, label
