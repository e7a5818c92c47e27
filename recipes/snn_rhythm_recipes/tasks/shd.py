"""Spiking Heidelberg Digits."""

import functools
import gzip
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from pydantic import PositiveInt
from torch import nn

from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.data.events import frames_by_duration
from snn_rhythm_recipes.data.files import fetch, find, reading
from snn_rhythm_recipes.data.splits import Split, Streamed, hold_out
from snn_rhythm_recipes.families import DhSfnn
from snn_rhythm_recipes.task import Task

_UNITS, _CLASSES = 700, 20
_SECOND = 1_000_000
_SETTLING_STEPS = 11
_SOURCE = "https://zenkelab.org/datasets/"
_MD5 = {"shd_train.h5.zip": "f3252aeb598ac776c1b526422d90eecb", "shd_test.h5.zip": "1503a5064faa34311c398fb0a1ed0a6f"}


class SpikingDigits(Task):
    """Spoken digits in English and German, as spikes from a model of the inner ear."""

    layout = (
        "The folder must hold shd_train.h5 and shd_test.h5, plain or as .gz or .zip. "
        "To fetch them: snn-rhythm train shd --data DIR --download"
    )

    class Options(Section):
        steps: PositiveInt = 1000
        """Frames in a sample's first second."""

    def download(self, folder: Path) -> None:
        for name, md5 in _MD5.items():
            fetch(_SOURCE + name, md5, folder / "SHD", unpack=True)

    def load(self, folder: Path) -> dict[str, Split]:
        samples, test = (
            _read_samples(
                find(folder, *(f"shd_{part}.h5{packing}" for packing in ("", ".gz", ".zip")), wanted=_has_content)
            )
            for part in ("train", "test")
        )
        train, validation = ([samples[index] for index in part] for part in hold_out(len(samples), 0.1))
        read = functools.partial(_binned, self.options.steps)
        return {"train": Streamed(train, read), "validation": Streamed(validation, read), "test": Streamed(test, read)}

    def input_encoding(self) -> dict[str, Any]:
        description = f"each unit's spikes, in {self.options.steps} frames of the first second"
        return {"shape": [_UNITS], "description": description}

    def build_model(self) -> nn.Module:
        config = self.config
        layers = models.hidden_layers(config, _UNITS)
        readout: list[Any] = models.readout(config, config.model.widths[-1], _CLASSES)
        if isinstance(config.model, DhSfnn):
            nn.init.xavier_normal_(readout[0].weight)
            nn.init.zeros_(readout[0].bias)
        return models.Classifier(layers + readout, config, skip=_SETTLING_STEPS)


Sample = tuple[np.ndarray, np.ndarray, int]
"""Spike times in seconds, their units, and the label."""


def _has_content(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".h5" or path.stat().st_size > 0)  # tonic accepts an empty .zip.


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    """HDF5 jumps about in its file, which a packed stream does too slowly."""
    if path.suffix.lower() == ".h5":
        yield path
        return
    with ExitStack() as stack:
        packed: IO[bytes] | gzip.GzipFile
        if path.suffix.lower() == ".gz":
            packed = stack.enter_context(gzip.open(path))
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            packed = stack.enter_context(archive.open(max(archive.infolist(), key=lambda member: member.file_size)))
        plain = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(packed, plain)
        yield plain


def _read_samples(path: Path) -> list[Sample]:
    with reading(path), _unpacked(path) as plain, h5py.File(plain, "r") as file:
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
