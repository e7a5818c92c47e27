"""Pairs of noisy and clean audio, from the Intel N-DNS layout or mixed on the spot. Both are [samples, B]."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn_rhythm_recipes.data.audio import AUDIO_FILES, RATE, read_audio
from snn_rhythm_recipes.data.files import MissingDataError, entries, files_below, find, search, unwrapped
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError

_SNR_DB = (-5, 20)
_LEVEL_DB = (-35, -15)
_NOISE_PARTS = {"train": (0.0, 0.55), "validation": (0.75, 0.8), "test": (1.0, 1.0)}
_HELD_OUT_MIXTURES = 64


def is_recorded_set(path: Path) -> bool:
    return any(inner.is_dir() for inner in entries(unwrapped(path), "noisy"))


def recorded_splits(folder: Path, test: Path | None, seconds: float, validation_clips: int | None) -> dict[str, Split]:
    """Random crops to train on, and whole clips otherwise. The `test` set is looked for, and may be absent."""
    train, validation = (_recorded_pairs(find(folder, name, wanted=is_recorded_set)) for name in ("train*", "valid*"))
    chosen = sorted(np.random.default_rng(0).permutation(len(validation))[:validation_clips])
    splits: dict[str, Split] = {
        "train": _Recorded(train, round(seconds * RATE)),
        "validation": _Recorded([validation[index] for index in chosen], None),
    }
    try:
        test = test or search(folder, "test*", wanted=is_recorded_set)
    except RecipeError as error:
        raise RecipeError(f"{str(error).partition(';')[0]}; name one as data.test") from None
    if test:
        tested = _recorded_pairs(test)
        if shared := {noisy.resolve() for noisy, _ in tested} & {noisy.resolve() for noisy, _ in train + validation}:
            raise RecipeError(f"{min(shared)} is in both the test set and another")
        splits["test"] = _Recorded(tested, None)
    return splits


def mixed_splits(clean: Path, noise: Path, seconds: float, mixtures: int) -> dict[str, Split]:
    """No speaker is in two splits, and each split takes its noise from its own part of the files."""
    speakers: dict[str, list[Path]] = {}
    for path in _audio_below(clean):
        speakers.setdefault(re.split("[-_]", path.relative_to(clean).parts[0])[0], []).append(path)
    if len(speakers) < 3:
        raise RecipeError(
            f"{clean} must hold at least 3 speakers, but has {list(speakers)}. "
            "A speaker is a subfolder or file name up to its first - or _."
        )
    order, held = np.random.default_rng(0).permutation(sorted(speakers)), max(1, round(0.15 * len(speakers)))
    names = {"train": order[2 * held :], "validation": order[held : 2 * held], "test": order[:held]}
    noises = _audio_below(noise)
    return {
        split: _Mixed(
            [path for name in chosen for path in speakers[name]],
            noises,
            _NOISE_PARTS[split],
            round(seconds * RATE),
            mixtures if split == "train" else _HELD_OUT_MIXTURES,
        )
        for split, chosen in names.items()
    }


def mix(speech: np.ndarray, noise: np.ndarray, snr_db: float, level_db: float) -> tuple[np.ndarray, np.ndarray]:
    """The mixture and its speech, the mixture's RMS being `level_db` below full scale."""
    noisy = speech + noise * (_rms(speech) / _rms(noise) * 10 ** (-snr_db / 20))
    gain = 10 ** (level_db / 20) / _rms(noisy)
    return noisy * gain, speech * gain


def _rms(audio: np.ndarray) -> float:
    return max(float(np.sqrt(np.mean(audio**2))), 1e-8)


def _audio_below(folder: Path) -> list[Path]:
    paths = [path for path in files_below(folder) if any(fnmatchcase(path.name.lower(), p) for p in AUDIO_FILES)]
    if not paths:
        raise MissingDataError(f"there is no audio in {folder}")
    return paths


def _recorded_pairs(folder: Path) -> list[tuple[Path, Path]]:
    def numbered(kind: str) -> dict[int, Path]:
        paths = entries(unwrapped(find(unwrapped(folder), kind, wanted=Path.is_dir)), *AUDIO_FILES)
        matches = ((re.search(r"fileid_(\d+)$", path.stem.lower()), path) for path in paths)
        return {int(match[1]): path for match, path in matches if match}

    noisy, clean = numbered("noisy"), numbered("clean")
    if lone := next((path for number, path in noisy.items() if number not in clean), None):
        raise RecipeError(f"{lone} has no clean file with the same fileid")
    return [(noisy[number], clean[number]) for number in sorted(noisy)]


def _batch(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Batch:
    return tuple(torch.from_numpy(np.stack(side, axis=1, dtype=np.float32)) for side in zip(*pairs, strict=True))


class _Recorded(Split):
    def __init__(self, pairs: list[tuple[Path, Path]], samples: int | None) -> None:
        self.pairs, self.samples = pairs, samples
        self.batch_size = None if samples else 1

    def __len__(self) -> int:
        return len(self.pairs)

    def identity(self) -> Sequence[Any]:
        return self.pairs

    contents = identity

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        pairs = []
        for index in indices:
            noisy, clean = map(read_audio, self.pairs[index])
            if len(noisy) != len(clean):
                raise RecipeError("{} and {} differ in length".format(*self.pairs[index]))
            pair = np.stack([noisy, clean])
            if self.samples:
                pair = np.pad(pair, ((0, 0), (0, max(0, self.samples - len(noisy)))))
                pair = pair[:, rng.integers(pair.shape[1] - self.samples + 1) :][:, : self.samples]
            pairs.append((pair[0], pair[1]))
        return _batch(pairs)


class _Mixed(Split):
    def __init__(
        self, speech: list[Path], noises: list[Path], part: tuple[float, float], samples: int, count: int
    ) -> None:
        self.speech, self.noises, self.part, self.samples, self.count = speech, noises, part, samples, count

    def __len__(self) -> int:
        return self.count

    def identity(self) -> Sequence[Any]:
        return self.speech + self.noises

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        pairs = []
        for _ in indices:
            speech = read_audio(self.speech[rng.integers(len(self.speech))], self.samples, rng.random())
            noise = read_audio(self.noises[rng.integers(len(self.noises))], self.samples, rng.uniform(*self.part))
            pairs.append(mix(speech, noise, rng.uniform(*_SNR_DB), rng.uniform(*_LEVEL_DB)))
        return _batch(pairs)
