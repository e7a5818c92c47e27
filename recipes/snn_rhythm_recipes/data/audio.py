"""Audio files as mono at 16 kHz, and their mel spectrograms."""

import re
from pathlib import Path

import librosa
import numpy as np
import soundfile
import soxr

from snn_rhythm_recipes.data.files import reading
from snn_rhythm_recipes.errors import RecipeError

RATE = 16_000
AUDIO_FILES = ("*.wav", "*.flac", "*.ogg", "*.mp3")


def read_audio(path: Path, samples: int | None = None, position: float = 0.5) -> np.ndarray:
    """A file as float32 [samples at 16 kHz], its channels averaged.

    With `samples`, only that many are read, at `position` from 0 (the start) to 1 (the end). Shorter audio is centred
    in silence.
    """
    with reading(path), soundfile.SoundFile(path) as file:
        _require_whole(path, file)
        wanted = file.frames if samples is None else min(file.frames, -(-samples * file.samplerate // RATE))
        file.seek(int(position * (file.frames - wanted)))
        audio, rate = file.read(wanted, dtype="float32", always_2d=True).mean(axis=1), file.samplerate
    require_sound(path, audio)
    audio = audio if rate == RATE else soxr.resample(audio, rate, RATE)
    samples = samples or max(len(audio), 1)  # Resampling can leave nothing of a scrap.
    return librosa.util.pad_center(audio[:samples], size=samples)


def _require_whole(path: Path, file: soundfile.SoundFile) -> None:
    # libsndfile reads a cut-off WAV without complaint, and notes it only in its log. Programs that write to a pipe
    # leave a length of 2 GiB or more in the header.
    if (cut := re.search(r"^data : (\d+) \(should be", file.extra_info, re.MULTILINE)) and int(cut[1]) < 0x7FFF0000:
        raise RecipeError(f"{path} is truncated: it is shorter than its header says")


def require_sound(path: Path, audio: np.ndarray) -> None:
    if not audio.size:
        raise RecipeError(f"{path} holds no samples")
    if not np.isfinite(audio).all():
        raise RecipeError(f"{path} holds NaN or infinite samples")


def peak_normalised(audio: np.ndarray) -> np.ndarray:
    """Along the last axis. Silence stays silence."""
    return librosa.util.normalize(audio, axis=-1)


def mel_power(audio: np.ndarray, window: str, length: int, highest: float) -> np.ndarray:
    """[..., samples] to [..., 40 bands, frames], a frame every 10 ms."""
    audio = librosa.util.fix_length(audio, size=max(length, audio.shape[-1]))
    return librosa.feature.melspectrogram(
        y=audio, sr=RATE, n_fft=length, hop_length=RATE // 100, window=window, n_mels=40, fmin=20, fmax=highest
    )
