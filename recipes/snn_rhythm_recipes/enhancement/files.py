"""Cleaning an audio file of any length, a few seconds at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch

from snn_rhythm_recipes.data.audio import RATE, opened, read_exactly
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
    with opened(noisy) as source, replacing(clean) as draft:
        rate, channels, missing = source.samplerate, source.channels, source.frames
        subtype = source.subtype if soundfile.check_format(kind, source.subtype) and source.format == kind else None
        size = round(block_seconds * rate)
        blocks: Blocks = (read_exactly(noisy, source, min(size, left)) for left in range(source.frames, 0, -size))
        blocks = _denoised(model, _resampled(blocks, rate, RATE, channels), channels)
        with soundfile.SoundFile(draft, "w", rate, channels, subtype) as file:
            for block in _resampled(blocks, RATE, rate, channels):
                file.write(block[:missing])
                missing -= len(block[:missing])
            # Resampling twice can lose a sample to rounding.
            file.write(np.zeros((missing, channels), np.float32))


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
