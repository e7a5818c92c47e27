"""Speaker identification on VoxCeleb1."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import nn

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.data.audio import RATE, mel_power, peak_normalised, read_audio
from snn_rhythm_recipes.data.files import MissingDataError, entries, find, lines
from snn_rhythm_recipes.data.splits import Split, Streamed
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task

_SPLITS = {"1": "train", "2": "validation", "3": "test"}
_BANDS = 40


class VoxCeleb(Task):
    """Who is speaking."""

    families = ("adlif", "lif", "plif")
    layout = (
        "The folder must hold iden_split.txt and wav/<speaker>/<video>/<utterance>.wav. "
        "VoxCeleb1 is given out on request: https://www.robots.ox.ac.uk/~vgg/data/voxceleb/vox1.html"
    )

    def load(self, folder: Path) -> dict[str, Split]:
        listing = find(folder, "iden_split.txt")
        root = next(iter(entries(listing.parent, "wav")), listing.parent)
        files: dict[str, list[tuple[Path, str]]] = {split: [] for split in _SPLITS.values()}
        for line in lines(listing):
            number, *name = line.replace("\\", "/").split(maxsplit=1)
            if number not in _SPLITS or not name:
                raise RecipeError(f"{listing} has the line {line!r}; expected 1, 2 or 3 and then a file")
            if not (root / name[0]).is_file():
                raise MissingDataError(f"{listing} names {name[0]}, which is not in {root}")
            files[_SPLITS[number]].append((root / name[0], name[0].partition("/")[0]))
        self.labels = sorted({speaker for part in files.values() for _, speaker in part})
        numbers = {speaker: number for number, speaker in enumerate(self.labels)}
        splits: dict[str, Split] = {
            split: Streamed([(path, numbers[speaker]) for path, speaker in part], functools.partial(_utterance, split))
            for split, part in files.items()
        }
        splits["test"].batch_size = 1
        return splits

    def build_model(self) -> nn.Module:
        """Features [T, B, 40], for any T, to logits [B, speakers]."""
        config, speakers = self.config, self.config.model.outputs
        assert speakers is not None
        decay = torch.exp(-1 / torch.empty(speakers).uniform_(5, 25))
        readout = [
            *models.synapses(config, config.model.widths[-1], speakers),
            sr.neurons.Integrator(speakers, beta=decay),
        ]
        return models.Classifier(models.hidden_layers(config, _BANDS) + readout, config)


def features(audio: np.ndarray) -> np.ndarray:
    """[samples] to log-mel bands [frames, 40], from Hamming windows of 25 ms."""
    return np.log(mel_power(peak_normalised(audio), "hamming", 400, RATE / 2) + 1e-6).T


def _utterance(split: str, item: tuple[Path, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """A random noisy second to train on, the central second to validate on, and the whole to test on."""
    path, speaker = item
    if split != "train":
        return features(read_audio(path, RATE if split == "validation" else None)), speaker
    gain, noise = 10 ** (rng.uniform(-18, 6) / 20), rng.uniform(0.001, 0.015) * rng.standard_normal(RATE, np.float32)
    return features(gain * read_audio(path, RATE, rng.random()) + noise * (rng.random() < 0.5)), speaker
