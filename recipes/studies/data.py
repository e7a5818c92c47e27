"""Training and validation sets for the studies. No test set is read."""

import functools
import gzip
from pathlib import Path
from typing import NamedTuple

import librosa
import numpy as np
import torch
from torch import Tensor

KEYWORDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
_RATE = 16_000


class Data(NamedTuple):
    x: Tensor
    labels: Tensor
    held_out: Tensor
    """bool [samples]: those that validate."""


@functools.cache
def mnist(root: Path) -> Data:
    """Images [60000, 1, 28, 28], of which the last 5,000 validate."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((root / "mnist" / name).read_bytes()), np.uint8, -1, header))

    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return Data(images, labels, torch.arange(len(labels)) >= 55_000)


def permuted_mnist(root: Path) -> Data:
    """[60000, 784, 1]."""
    images, order = mnist(root), torch.randperm(784, generator=torch.Generator().manual_seed(0))
    return images._replace(x=images.x.flatten(1)[:, order, None])


@functools.cache
def keywords(root: Path) -> Data:
    """The ten commands of Speech Commands, [clips, 101, 40]."""
    folder = root / "speech_commands_v0.02"
    validation, test = (set((folder / f"{part}_list.txt").read_text().split()) for part in ("validation", "testing"))
    names = [f"{word}/{path.name}" for word in KEYWORDS for path in sorted((folder / word).glob("*.wav"))]
    names = [name for name in names if name not in test]
    labels = [KEYWORDS.index(name.split("/")[0]) for name in names]
    return _audio([folder / name for name in names], labels, [name in validation for name in names])


@functools.cache
def heidelberg_digits(root: Path) -> Data:
    """English and German digits, [clips, 101, 40]. Speakers 2 and 9 validate."""
    folder = root / "hd_audio"
    names = sorted((folder / "train_filenames.txt").read_text().split())
    labels = [int(Path(name).stem[-1]) + 10 * ("german" in name) for name in names]
    held_out = ["speaker-02" in name or "speaker-09" in name for name in names]
    return _audio([folder / "audio" / name for name in names], labels, held_out)


def _audio(paths: list[Path], labels: list[int], held_out: list[bool]) -> Data:
    """A second of log-mel frames per clip, standardised on the training clips."""

    def frames(path: Path) -> np.ndarray:
        sound = librosa.util.fix_length(librosa.load(path, sr=_RATE)[0], size=_RATE)
        power = librosa.feature.melspectrogram(y=sound, sr=_RATE, n_fft=400, hop_length=160, n_mels=40)
        return librosa.power_to_db(power, ref=np.max, top_db=60).T

    x, validates = torch.tensor(np.stack([frames(path) for path in paths])), torch.tensor(held_out)
    deviation, mean = torch.std_mean(x[~validates], dim=(0, 1))
    return Data((x - mean) / deviation, torch.tensor(labels), validates)
