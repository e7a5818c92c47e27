"""Keyword spotting on Google's Speech Commands."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import librosa
import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import nn

from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Fraction, Section
from snn_rhythm_recipes.data.audio import AUDIO_FILES, RATE, mel_options, mel_power, peak_normalised, read_audio
from snn_rhythm_recipes.data.cache import SampleCache
from snn_rhythm_recipes.data.digests import file_digest, refuse_copied_folders
from snn_rhythm_recipes.data.files import MissingDataError, entries, fetch, find, lines, subfolders, unwrapped
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Task

CLASSES = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go", "silence", "unknown")
_SILENCE, _UNKNOWN = 10, 11
_COMPARED_CLIPS, _FRAME_MS, _CACHE_VERSION = 20, 10, 1
_MEL = mel_options("hann", 480, 4000)
_BANDS = _MEL["n_mels"]
_ARCHIVE = "https://storage.googleapis.com/download.tensorflow.org/data/speech_commands_v0.02.tar.gz"
_ARCHIVE_MD5 = "6b74f3901214cb2c2934e98196829835"
# Each split cuts its silence from its own part of the noise files.
_NOISE_PARTS = {"train": (0.0, 0.75), "validation": (0.8, 0.85), "test": (0.9, 1.0)}


class SpeechCommands(Task):
    """Ten spoken commands, silence and other words."""

    classes = CLASSES
    layout = (
        "The folder must hold a folder of clips per word, _background_noise_/, validation_list.txt and "
        "testing_list.txt. To fetch them: snn-rhythm train gsc --data DIR --download"
    )

    class Options(Section):
        compression: Literal["log1p", "log"] = "log1p"
        """log(1 + M / max M), as in the authors' code, or the logarithm over a range of 60 dB."""
        shift_ms: NonNegativeFloat = 0
        """Training clips are moved in time by up to this much, in whole frames of 10 ms."""
        stretch: Fraction = 0.0
        """Their features are made slower or faster by up to this share."""
        band_shift: Annotated[int, Field(ge=0, lt=_BANDS)] = 0
        """And moved by up to this many mel bands, as another voice would move them."""

    def download(self, folder: Path) -> None:
        fetch(_ARCHIVE, _ARCHIVE_MD5, folder, unpack=True)

    def load(self, folder: Path) -> dict[str, Split]:
        lists = {"validation": find(folder, "validation_list.txt"), "test": find(folder, "testing_list.txt")}
        root = lists["test"].parent
        noises = entries(unwrapped(find(root, "_background_noise_", wanted=Path.is_dir)), *AUDIO_FILES)
        if not noises:
            raise MissingDataError(f"there is no audio in {root / '_background_noise_'}")
        words = {word: entries(word, *AUDIO_FILES) for word in subfolders(root) if not word.name.startswith("_")}
        refuse_copied_folders({word: set(map(file_digest, paths[:_COMPARED_CLIPS])) for word, paths in words.items()})
        remaining = {_key(f"{word.name}/{path.name}"): path for word, paths in words.items() for path in paths}
        files = {}
        for split, listing in lists.items():
            keys = list(dict.fromkeys(map(_key, lines(listing))))
            if absent := next((key for key in keys if key not in remaining), None):
                raise RecipeError(f"{listing} names {absent}, which is not in {root} or is in both lists")
            files[split] = [remaining.pop(key) for key in keys]
        files["train"] = list(remaining.values())
        return {
            split: _Clips(_with_silence(paths, noises, split), self.options, split == "train")
            for split, paths in files.items()
        }

    def encode(self, path: Path) -> np.ndarray:
        """The central second."""
        return features(read_audio(path, RATE)[None], self.options.compression)[:, 0]

    def input_encoding(self) -> dict[str, Any]:
        bands = "log1p(M)" if self.options.compression == "log1p" else "log(M + 1e-6)"
        description = (
            f"{bands} and its librosa deltas of order 1 and 2, where M is librosa's `mel` spectrogram of the central "
            "second over its own maximum. Over time, each is "
            + "centred and " * (self.options.compression == "log")
            + "divided by its deviation + 1e-4."
        )
        return {"shape": [120], "description": description, "mel": _MEL}

    def build_model(self) -> nn.Module:
        """Features [101, B, 120] to logits [B, 12]."""
        config = self.config
        layers = models.hidden_layers(config, 120) + models.readout(config, config.model.widths[-1], len(CLASSES))
        return models.Classifier(layers, config)


def features(audio: np.ndarray, compression: str) -> np.ndarray:
    """[B, 16000] to [101, B, 120]: log-mel bands and two orders of deltas. Each clip is scaled on its own."""
    return _with_deltas(_bands(audio, compression), compression)


def _bands(audio: np.ndarray, compression: str) -> np.ndarray:
    """[B, 16000] to [101, B, 40]."""
    power = mel_power(peak_normalised(audio), _MEL)
    power = power / power.max(axis=(1, 2), keepdims=True).clip(min=1e-20)
    return (np.log1p(power) if compression == "log1p" else np.log(power + 1e-6)).transpose(2, 0, 1)


def _with_deltas(bands: np.ndarray, compression: str) -> np.ndarray:
    """[101, B, 40] to [101, B, 120]."""
    centred = bands - bands.mean(axis=0)  # Deltas ignore the mean, and would only be rounded more coarsely with it.
    deltas = np.tensordot(_delta_filters(len(bands)), centred, axes=1)
    stacked = np.concatenate([bands, *deltas], axis=2, dtype=np.float32)
    if compression == "log":
        stacked -= stacked.mean(axis=0)
    return stacked / (stacked.std(axis=0) + 1e-4)


@functools.cache
def _delta_filters(steps: int) -> np.ndarray:
    """librosa's deltas of order 1 and 2 as matrices [2, steps, steps], which are quicker to apply."""
    return np.stack([librosa.feature.delta(np.eye(steps), order=order, axis=0) for order in (1, 2)], dtype=np.float32)


def warped(clips: np.ndarray, speeds: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Features [T, B, 120], played at `speeds` [B] about their middle and raised by `shifts` [B]. Edges repeat."""
    steps, batch = clips.shape[:2]
    middle = (steps - 1) / 2
    times = np.rint((np.arange(steps)[:, None] - middle) * speeds + middle).clip(0, steps - 1).astype(int)
    bands = (np.arange(_BANDS) - shifts[:, None]).clip(0, _BANDS - 1)
    played = clips[times, np.arange(batch)].reshape(steps, -1)
    # One index for all steps is twice as quick as `take_along_axis`.
    starts = np.arange(0, played.shape[1], _BANDS).reshape(batch, -1, 1)
    return played.take((starts + bands[:, None]).ravel(), axis=1).reshape(clips.shape)


class _Clip(NamedTuple):
    path: Path
    label: int
    position: float = 0.5


def _key(relative: str) -> str:
    """A clip's name whatever its slashes, leading folders, letter case and audio format."""
    return "/".join(Path(relative.replace("\\", "/").lower()).parts[-2:]).rpartition(".")[0]


def _with_silence(paths: list[Path], noises: list[Path], split: str) -> list[_Clip]:
    """The clips, and as much silence as the average command has clips."""
    labels = {word: label for label, word in enumerate(CLASSES[:_SILENCE])}
    clips = [_Clip(path, labels.get(path.parent.name.lower(), _UNKNOWN)) for path in paths]
    count = -(-sum(clip.label != _UNKNOWN for clip in clips) // _SILENCE)
    positions = np.linspace(*_NOISE_PARTS[split], count)
    return clips + [_Clip(noises[index % len(noises)], _SILENCE, position) for index, position in enumerate(positions)]


class _Clips(Split):
    def __init__(self, clips: list[_Clip], options: SpeechCommands.Options, training: bool) -> None:
        self.clips, self.compression = clips, options.compression
        self.shift = round(options.shift_ms / _FRAME_MS) * training
        self.stretch, self.band_shift = options.stretch * training, options.band_shift * training
        self.cache = SampleCache(("gsc", _CACHE_VERSION, self.compression, _MEL))
        self.digests: dict[Path, str] = {}

    def __len__(self) -> int:
        return len(self.clips)

    def identity(self) -> Sequence[Any]:
        return self.clips

    contents = identity

    def training_order(self, rng: np.random.Generator) -> np.ndarray:
        """Every class equally often, though most of the full set is unknown words."""
        labels = np.array([clip.label for clip in self.clips])
        classes = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
        share = -(-len(self) // len(classes))
        return rng.permutation(np.concatenate([np.resize(members, share) for members in classes]))[: len(self)]

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        clips = [self.clips[index] for index in indices]
        moved = [np.roll(self._read(clip), rng.integers(-self.shift, self.shift + 1), axis=0) for clip in clips]
        speeds = 1 + self.stretch * rng.uniform(-1, 1, len(clips))
        shifts = rng.integers(-self.band_shift, self.band_shift + 1, len(clips))
        x = warped(_with_deltas(np.stack(moved, axis=1), self.compression), speeds, shifts)
        return torch.from_numpy(x), torch.tensor([clip.label for clip in clips])

    def _read(self, clip: _Clip) -> np.ndarray:
        """Its bands, [101, 40]. A clip is decoded only once."""
        if clip.path not in self.digests:
            self.digests[clip.path] = file_digest(clip.path)
        if (key := (self.digests[clip.path], float(clip.position))) not in self.cache:
            self.cache[key] = _bands(read_audio(clip.path, RATE, clip.position)[None], self.compression)[:, 0]
        return self.cache[key]
