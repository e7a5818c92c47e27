"""Cleaning an audio file of any length, a few seconds at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch

from snn_rhythm_recipes.data.audio import RATE, require_sound
from snn_rhythm_recipes.data.files import reading
from snn_rhythm_recipes.enhancement.network import DELAY, HOP, Denoiser
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.training.evaluation import load
from snn_rhythm_recipes.training.run_folder import replacing

Blocks = Iterable[np.ndarray]
"""Each float32 [samples, channels]."""


def denoise_file(run: Path, noisy: Path, clean: Path, block_seconds: float = 8.0) -> None:
    """Write `noisy`, cleaned, to the new file `clean`, with the same rate, channels and length."""
    model, kind = load(run), clean.suffix[1:].upper()
    if not isinstance(model, Denoiser):
        raise RecipeError(f"{run} is not a run of the ndns task")
    if clean.exists():
        raise RecipeError(f"{clean} exists, and is not overwritten")
    if kind not in soundfile.available_formats() or not clean.parent.is_dir():
        raise RecipeError(f"cannot write {clean}: it needs an existing folder and an ending such as .wav or .flac")
    with reading(noisy):
        info = soundfile.info(noisy)
    if not info.frames:
        raise RecipeError(f"{noisy} holds no samples")
    subtype = info.subtype if soundfile.check_format(kind, info.subtype) and info.format == kind else None

    blocks = _resampled(_read(noisy, round(block_seconds * info.samplerate)), info.samplerate, RATE, info.channels)
    blocks = _resampled(_denoised(model, blocks, info.channels), RATE, info.samplerate, info.channels)
    with replacing(clean) as draft, soundfile.SoundFile(draft, "w", info.samplerate, info.channels, subtype) as file:
        for block in blocks:
            file.write(block[: info.frames - file.frames])
        # Resampling twice can lose a sample to rounding.
        file.write(np.zeros((info.frames - file.frames, info.channels), np.float32))


def _read(path: Path, size: int) -> Iterator[np.ndarray]:
    with reading(path):
        for block in soundfile.blocks(path, size, dtype="float32", always_2d=True):
            require_sound(path, block)
            yield block


def _resampled(blocks: Blocks, source: int, target: int, channels: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(source, target, channels)
    yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in blocks)
    yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


@torch.no_grad()
def _denoised(model: Denoiser, blocks: Blocks, channels: int) -> Iterator[np.ndarray]:
    """With the model's delay taken off. Channels are cleaned independently."""
    state, lag = None, DELAY
    for chunk in _in_hops(blocks, channels):
        clean, state = model.stream(torch.from_numpy(chunk), state)
        yield clean[lag:].numpy()
        lag = max(0, lag - len(clean))


def _in_hops(blocks: Blocks, channels: int) -> Iterator[np.ndarray]:
    """Regrouped into multiples of `HOP`, with enough silence after to flush the model."""
    waiting = np.zeros((0, channels), np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        if ready := len(waiting) // HOP * HOP:
            yield waiting[:ready]
            waiting = waiting[ready:]
    yield np.pad(waiting, ((0, DELAY + -len(waiting) % HOP), (0, 0)))
