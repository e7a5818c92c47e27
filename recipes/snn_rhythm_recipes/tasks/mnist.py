"""Sequential and permuted sequential MNIST."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Fraction, Section
from snn_rhythm_recipes.data.files import fetch, find, reading
from snn_rhythm_recipes.data.splits import Arrays, Batch, Split, hold_out
from snn_rhythm_recipes.task import Task

_SIDE = 28
_MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}


class SequentialMnist(Task):
    """Digits, one pixel per step."""

    has_pixels = True
    layout = (
        f"The folder must hold {', '.join(_MD5)}, packed or not. "
        "To fetch them: snn-rhythm train smnist --data DIR --download"
    )

    class Options(Section):
        shifted: Fraction = 0.0
        """The chance that a training image is moved by up to a pixel each way."""

    def download(self, folder: Path) -> None:
        download_mnist(folder)

    def load(self, folder: Path) -> dict[str, Split]:
        images, labels = read_mnist(folder, "train")
        train, validation = hold_out(len(images), 1 / 12)
        return {
            "train": _ShiftedDigits(images[train], labels[train], self.options.shifted),
            "validation": Arrays(images[validation], labels[validation], 1 / 255),
            "test": Arrays(*read_mnist(folder, "t10k"), 1 / 255),
        }

    def input_encoding(self) -> dict[str, Any]:
        return {"shape": [1], "description": "a pixel / 255, row by row, or in the `order` if there is one"}

    def build_model(self) -> nn.Module:
        layers = models.hidden_layers(self.config, 1) + models.readout(self.config, self.config.model.widths[-1], 10)
        return models.Classifier(layers, self.config, order=self.pixel_order())

    def pixel_order(self) -> Tensor | None:
        return None


class PermutedMnist(SequentialMnist):
    """Digits, one pixel per step, in a fixed random order."""

    layout = SequentialMnist.layout.replace("train smnist", "train psmnist")

    def pixel_order(self) -> Tensor:
        return torch.randperm(_SIDE**2, generator=torch.Generator().manual_seed(0))


class _ShiftedDigits(Arrays):
    def __init__(self, images: np.ndarray, labels: np.ndarray, chance: float) -> None:
        super().__init__(images, labels, 1 / 255)
        self.chance = chance

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        images = self.inputs[indices]
        if self.chance:
            padded = np.pad(images.reshape(-1, _SIDE, _SIDE), ((0, 0), (1, 1), (1, 1)))
            windows = np.lib.stride_tricks.sliding_window_view(padded, (_SIDE, _SIDE), axis=(1, 2))
            down, right = np.where(rng.random(len(images)) < self.chance, rng.integers(3, size=(2, len(images))), 1)
            images = windows[np.arange(len(images)), down, right].reshape(images.shape)
        return Arrays(images, self.targets[indices], self.scale).batch(np.arange(len(images)), rng)


def download_mnist(folder: Path) -> None:
    for name, md5 in _MD5.items():
        fetch(_MIRROR + name, md5, folder)


def read_mnist(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Images, uint8 [N, 784, 1], and labels [N] of the part "train" or "t10k"."""
    image_file, label_file = (
        find(folder, f"{part}-{kind}-ubyte.gz", f"{part}-{kind}-ubyte", f"{part}-{kind.replace('-', '.')}-ubyte")
        for kind in ("images-idx3", "labels-idx1")
    )
    images = _read_idx(image_file, (_SIDE, _SIDE))
    with reading(label_file):
        labels = _read_idx(label_file, ())
        if len(labels) != len(images) or labels.max() > 9:
            raise ValueError(f"expected a digit for each of {len(images)} images")
    return images.reshape(len(images), -1, 1), labels


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    with reading(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        magic, count, *shape = np.frombuffer(content, ">u4", 2 + len(item_shape))
        if magic != 0x801 + len(item_shape) or tuple(shape) != item_shape:
            raise ValueError("its header is not that of this MNIST file")
        return np.frombuffer(content, np.uint8, offset=8 + 4 * len(item_shape)).reshape(count, *item_shape).copy()
