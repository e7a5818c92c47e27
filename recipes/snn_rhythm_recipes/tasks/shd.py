"""Spiking Heidelberg Digits."""

import functools
import gzip
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

import h5py
import numpy as np
from pydantic import Field, PositiveInt
from torch import nn

from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Fraction, Section
from snn_rhythm_recipes.data.events import frames_by_duration
from snn_rhythm_recipes.data.files import fetch, find, reading
from snn_rhythm_recipes.data.splits import Split, Streamed, hold_out
from snn_rhythm_recipes.models.families import DhSfnn
from snn_rhythm_recipes.task import Task

_UNITS, _CLASSES = 700, 20
_SECOND = 1_000_000
_SETTLING_STEPS = 11
_FEWEST_SPEAKERS = 5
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
        pool: Annotated[int, Field(ge=1, le=_UNITS)] = 1
        """So many neighbouring units count as one input."""
        shift: Annotated[int, Field(ge=0, lt=_UNITS)] = 0
        """Training samples are moved by up to this many units, as another voice would move them."""
        stretch: Fraction = 0.0
        """Training samples are made slower or faster by up to this share."""
        by_speaker: bool = False
        """Validate on a fifth of the speakers, if the file names five or more. Otherwise a random tenth validates."""

    def download(self, folder: Path) -> None:
        for name, md5 in _MD5.items():
            fetch(_SOURCE + name, md5, folder / "SHD", unpack=True)

    def load(self, folder: Path) -> dict[str, Split]:
        (samples, speakers), (test, _) = (
            _read_samples(
                find(folder, *(f"shd_{part}.h5{packing}" for packing in ("", ".gz", ".zip")), wanted=_has_content)
            )
            for part in ("train", "test")
        )
        parts, names = hold_out(len(samples), 0.1), np.unique(speakers)
        self._validation = "a random tenth of the training set"
        if self.options.by_speaker and len(names) >= _FEWEST_SPEAKERS:
            held = np.sort(names[hold_out(len(names), 1 / _FEWEST_SPEAKERS)[1]])
            parts = np.flatnonzero(~np.isin(speakers, held)), np.flatnonzero(np.isin(speakers, held))
            self._validation = f"the speakers {held.tolist()}"
        train, validation = ([samples[index] for index in part] for part in parts)
        read, varied = (functools.partial(reader, self.options) for reader in (_binned, _varied))
        return {
            "train": Streamed(train, varied),
            "validation": Streamed(validation, read),
            "test": Streamed(test, read),
        }

    def describe(self, model: nn.Module, splits: dict[str, Split]) -> str:
        return f"Validation: {self._validation}"

    def input_encoding(self) -> dict[str, Any]:
        units = "each unit" if self.options.pool == 1 else f"each {self.options.pool} neighbouring units"
        description = f"the spikes of {units}, in {self.options.steps} frames of the first second"
        return {"shape": [_inputs(self.options)], "description": description}

    def build_model(self) -> nn.Module:
        config = self.config
        layers = models.hidden_layers(config, _inputs(self.options))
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


def _read_samples(path: Path) -> tuple[list[Sample], np.ndarray]:
    """And each one's speaker."""
    with reading(path), _unpacked(path) as plain, h5py.File(plain, "r") as file:
        samples = list(zip(file["spikes/times"][:], file["spikes/units"][:], map(int, file["labels"][:]), strict=True))
        for index, (times, units, label) in enumerate(samples):
            valid_spikes = len(times) == len(units) and (times >= 0).all() and ((units >= 0) & (units < _UNITS)).all()
            if not (valid_spikes and np.isfinite(times).all() and 0 <= label < _CLASSES):
                raise ValueError(f"sample {index} has a time, a unit or a label out of range")
        speakers = np.broadcast_to(file.get("extra/speaker", 0), len(samples)).copy()
    return samples, speakers


def _inputs(options: Any) -> int:
    return -(-_UNITS // options.pool)


def _binned(options: Any, sample: Sample, _: np.random.Generator) -> tuple[np.ndarray, int]:
    (times, units, label), steps, inputs = sample, options.steps, _inputs(options)
    frames = frames_by_duration((times.astype(np.float64, copy=False) * _SECOND).round(), steps, _SECOND)
    counts = np.bincount(frames * inputs + units.astype(np.int32, copy=False) // options.pool, minlength=steps * inputs)
    return counts.reshape(steps, inputs).astype(np.float32), label


def _varied(options: Any, sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    times, units, label = sample
    units = units.astype(np.int32) + int(rng.integers(-options.shift, options.shift + 1))
    times, kept = times.astype(np.float64) * (1 + options.stretch * rng.uniform(-1, 1)), (units >= 0) & (units < _UNITS)
    return _binned(options, (times[kept], units[kept], label), rng)
