"""Speaker identification on VoxCeleb1."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.data.audio import RATE, mel_options, mel_power, peak_normalised, read_audio
from snn_rhythm_recipes.data.files import Locator, MissingDataError, find, lines, subfolders
from snn_rhythm_recipes.data.splits import Split, Streamed
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task

_SPLITS = {"1": "train", "2": "validation", "3": "test"}
_BANDS = 40
_MEL = mel_options("hamming", 400, RATE / 2)


class VoxCeleb(Task):
    """Who is speaking."""

    families = ("adlif", "lif", "plif")
    layout = (
        "The folder must hold iden_split.txt and wav/<speaker>/<video>/<utterance>.wav. "
        "VoxCeleb1 is given out on request: https://www.robots.ox.ac.uk/~vgg/data/voxceleb/vox1.html"
    )

    def load(self, folder: Path) -> dict[str, Split]:
        listing = find(folder, "iden_split.txt")
        locate = Locator(*_audio_roots(listing.parent), *_audio_roots(folder), listing.parent)
        listed: dict[Path, tuple[str, Path]] = {}
        for line in lines(listing):
            number, *name = line.split(maxsplit=1)
            if number not in _SPLITS or not name:
                raise RecipeError(f"{listing} has the line {line!r}; expected 1, 2 or 3 and then a file")
            if (path := locate(name[0])) is None:
                raise MissingDataError(f"{listing} names {name[0]}, which is not in {folder}")
            if (earlier := listed.setdefault(path.resolve(), (_SPLITS[number], path))[0]) != _SPLITS[number]:
                raise RecipeError(f"{listing} puts {name[0]} in both the {earlier} and the {_SPLITS[number]} set")
        files: dict[str, list[tuple[Path, str]]] = {split: [] for split in _SPLITS.values()}
        for split, path in listed.values():
            files[split].append((path, _speaker(path, locate.roots)))
        self.labels = sorted({speaker for part in files.values() for _, speaker in part})
        numbers = {speaker: number for number, speaker in enumerate(self.labels)}
        splits: dict[str, Split] = {
            split: Streamed([(path, numbers[speaker]) for path, speaker in part], functools.partial(_utterance, split))
            for split, part in files.items()
        }
        splits["test"].batch_size = 1
        return splits

    def encode(self, path: Path) -> np.ndarray:
        return np.ascontiguousarray(features(read_audio(path)), np.float32)

    def input_encoding(self) -> dict[str, Any]:
        description = "log(M + 1e-6), where M is librosa's `mel` spectrogram of mono audio with a peak of 1"
        return {"shape": [_BANDS], "description": description, "mel": _MEL}

    def build_model(self) -> nn.Module:
        """Features [T, B, 40], for any T, to logits [B, speakers]."""
        config, speakers = self.config, self.config.model.outputs
        assert speakers is not None
        decay = torch.exp(-1 / torch.empty(speakers).uniform_(5, 25))
        linear, *norm = config.model.synapses(config.model.widths[-1], speakers)
        readout = [models.amplified(linear, config, "readout_gain"), *norm, sr.neurons.Integrator(speakers, beta=decay)]
        return models.Classifier(models.hidden_layers(config, _BANDS) + readout, config)


def features(audio: np.ndarray) -> np.ndarray:
    """[samples] to log-mel bands [frames, 40], from Hamming windows of 25 ms."""
    return np.log(mel_power(peak_normalised(audio), _MEL) + 1e-6).T


def _audio_roots(folder: Path, depth: int = 3) -> list[Path]:
    """The `wav` folders, deepest first. VoxCeleb1 comes as two archives, each with its own."""
    inner = [path for path in subfolders(folder) if not re.fullmatch(r"id\d+", path.name.lower())]
    deeper = [root for path in inner for root in _audio_roots(path, depth - 1)] if depth else []
    return deeper + [folder] * (folder.name.lower() == "wav")


def _speaker(path: Path, roots: tuple[Path, ...]) -> str:
    """From <speaker>/<video>/<utterance>, whatever stands before it."""
    path = Path(os.path.normpath(path))
    root = next((root for root in roots if path.is_relative_to(root)), path.anchor)
    return path.relative_to(root).parts[-3:][0]


def _utterance(split: str, item: tuple[Path, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """A random noisy second to train on, the central second to validate on, and the whole to test on."""
    path, speaker = item
    if split != "train":
        return features(read_audio(path, RATE if split == "validation" else None)), speaker
    gain, noise = 10 ** (rng.uniform(-18, 6) / 20), rng.uniform(0.001, 0.015) * rng.standard_normal(RATE, np.float32)
    return features(gain * read_audio(path, RATE, rng.random()) + noise * (rng.random() < 0.5)), speaker
