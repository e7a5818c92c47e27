"""Audio files as mono at 16 kHz, and their mel spectrograms."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import librosa
import miniaudio
import numpy as np
import soundfile
import soxr

from snn_rhythm_recipes.data.files import reading
from snn_rhythm_recipes.errors import RecipeError

RATE = 16_000
AUDIO_FILES = ("*.wav", "*.flac", "*.ogg", "*.mp3", "*.aif", "*.aiff", "*.au", "*.opus", "*.gsm")


def read_audio(path: Path, samples: int | None = None, position: float = 0.5) -> np.ndarray:
    """A file as float32 [samples at 16 kHz], its channels averaged.

    With `samples`, only that many are read, at `position` from 0 (the start) to 1 (the end). Shorter audio is centred
    in silence.
    """
    with opened(path) as file, reading(path):
        wanted = file.frames if samples is None else min(file.frames, -(-samples * file.samplerate // RATE))
        first = int(position * (file.frames - wanted))
        if file.seekable():
            file.seek(first)
        else:  # Telephone codecs, such as GSM, are read from the start.
            file.read(first, dtype="int16")
        audio, rate = read_exactly(path, file, wanted).mean(axis=1), file.samplerate
    audio = audio if rate == RATE else soxr.resample(audio, rate, RATE)
    samples = samples or max(len(audio), 1)  # Resampling can leave nothing of a scrap.
    return librosa.util.pad_center(audio[:samples], size=samples)


@contextmanager
def opened(path: Path) -> Iterator[soundfile.SoundFile]:
    """An audio file that is neither empty nor cut off."""
    with reading(path):
        path.open("rb").close()  # libsndfile calls a missing file a "System error".
        file = soundfile.SoundFile(path)
        file = _whole_mp3(path, file) if file.format == "MP3" else file
    with file:
        # libsndfile reads a cut-off file without complaint, and notes it only in its log. Programs that write to a
        # pipe leave a length of 2 GiB or more in the header.
        cut = re.search(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be", file.extra_info, re.MULTILINE)
        is_cut_ogg = re.search(r"lacks an end-of-stream bit\.\s+Ogg ?: Junk", file.extra_info)
        if is_cut_ogg or (cut and int(cut[1]) < 0x7FFF0000):
            raise RecipeError(f"{path} is truncated: it ends within its audio")
        if not file.frames:
            raise RecipeError(f"{path} holds no samples")
        yield file


def _whole_mp3(path: Path, file: soundfile.SoundFile) -> soundfile.SoundFile:
    """Without the optional Xing frame, libsndfile guesses the length from the first bit rate, and stops there."""
    content, decoded = path.read_bytes(), io.BytesIO()
    if miniaudio.mp3_get_info(content).num_frames == file.frames:
        return file
    file.close()
    sound = miniaudio.mp3_read_f32(content)
    samples = np.asarray(sound.samples).reshape(-1, sound.nchannels)
    soundfile.write(decoded, samples, sound.sample_rate, "FLOAT", format="CAF")
    decoded.seek(0)
    return soundfile.SoundFile(decoded)


def read_exactly(path: Path, file: soundfile.SoundFile, frames: int) -> np.ndarray:
    """The next `frames` of an open file: float32 [frames, channels]."""
    with reading(path):
        audio = file.read(frames, dtype="float32", always_2d=True)
    if len(audio) < frames:
        raise RecipeError(f"{path} is truncated: it is shorter than its header says")
    if not np.isfinite(audio).all():
        raise RecipeError(f"{path} holds NaN or infinite samples")
    return audio


def peak_normalised(audio: np.ndarray) -> np.ndarray:
    """Along the last axis. Silence stays silence."""
    return librosa.util.normalize(audio, axis=-1)


def mel_options(window: str, length: int, highest: float) -> dict[str, Any]:
    """The arguments of librosa's `melspectrogram` for 40 bands, and a frame every 10 ms."""
    frames = {"sr": RATE, "n_fft": length, "hop_length": RATE // 100, "window": window}
    return frames | {"n_mels": 40, "fmin": 20, "fmax": highest}


def mel_power(audio: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """[..., samples] to [..., bands, frames], by `mel_options`."""
    audio = librosa.util.fix_length(audio, size=max(options["n_fft"], audio.shape[-1]))
    return librosa.feature.melspectrogram(y=audio, **options)
