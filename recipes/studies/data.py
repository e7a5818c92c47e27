"""Training and validation sets for the studies. No test set is read."""

import functools
import gzip
from pathlib import Path
from typing import NamedTuple

import librosa
import numpy as np
import scipy.io
import torch
from torch import Tensor

KEYWORDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
_RATE = 16_000


class Data(NamedTuple):
    x: Tensor
    labels: Tensor
    """Classes, or the real values of a forecast."""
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


@functools.cache
def wrist(root: Path) -> Data:
    """WISDM's watch gyroscope in windows of one activity, [windows, 160, 3]. Every fifth person validates."""
    with np.load(root / "series" / "wisdm_watch_gyro.npz") as file:
        columns = file["x"] * file["scale"], file["y"], file["subject"]
    x, labels, people = (torch.tensor(each[: len(each) // 160 * 160]).unflatten(0, (-1, 160)) for each in columns)
    is_pure = (labels == labels[:, :1]).all(1) & (people == people[:, :1]).all(1)
    person = people[is_pure, 0].unique(return_inverse=True)[1]
    return _standardised(x[is_pure].float(), labels[is_pure, 0].unique(return_inverse=True)[1], person % 5 == 0)


@functools.cache
def engine_noise(root: Path) -> Data:
    """FordA's training set, [3601, 500, 1], of which every fourth validates."""
    with np.load(root / "series" / "FordA.npz") as file:
        x, labels = torch.tensor(file["x_train"] * file["scale"]).float(), torch.tensor(file["y_train"] > 0).long()
    return Data(x.view(len(x), -1, 1), labels, torch.arange(len(x)) % 4 == 0)


@functools.cache
def ucr(root: Path, name: str) -> Data:
    """A training set of the UCR archive, [series, T, 1], of which every third validates."""
    rows = torch.tensor(np.loadtxt(root / "ucr" / f"{name}_TRAIN.tsv", dtype=np.float32))
    labels = rows[:, 0].unique(return_inverse=True)[1]
    return _standardised(rows[:, 1:, None].nan_to_num(), labels, torch.arange(len(rows)) % 3 == 0)


@functools.cache
def ecg_waves(root: Path) -> Data:
    """The QT database as spikes, [618, 1300, 4], with the wave of each step as its label. Every fifth validates."""
    file = scipy.io.loadmat(root / "ecg" / "QTDB_train.mat")
    x, labels = torch.tensor(file["x"][:, :1300]).float(), torch.tensor(file["y"][:, :1300]).argmax(2)
    return Data(x, labels, torch.arange(len(x)) % 5 == 0)


@functools.cache
def mackey_glass(root: Path) -> Data:
    """A synthetic series in windows, [1000, 240, 1], with targets 5 steps ahead. The last fifth validates."""
    values = [1.2] * 18
    for _ in range(20_745):
        values.append(0.9 * values[-1] + 0.2 * values[-18] / (1 + values[-18] ** 10))
    series = torch.tensor(values[500:])
    windows = ((series - series.mean()) / series.std()).unfold(0, 245, 20)[:1000, :, None]
    return Data(windows[:, :-5], windows[:, 5:], torch.arange(1000) >= 800)


def _standardised(x: Tensor, labels: Tensor, held_out: Tensor) -> Data:
    deviation, mean = torch.std_mean(x[~held_out], dim=(0, 1))
    return Data((x - mean) / deviation, labels, held_out)


def _audio(paths: list[Path], labels: list[int], held_out: list[bool]) -> Data:
    """A second of log-mel frames per clip, standardised on the training clips."""

    def frames(path: Path) -> np.ndarray:
        sound = librosa.util.fix_length(librosa.load(path, sr=_RATE)[0], size=_RATE)
        power = librosa.feature.melspectrogram(y=sound, sr=_RATE, n_fft=400, hop_length=160, n_mels=40)
        return librosa.power_to_db(power, ref=np.max, top_db=60).T

    x = torch.tensor(np.stack([frames(path) for path in paths]))
    return _standardised(x, torch.tensor(labels), torch.tensor(held_out))
