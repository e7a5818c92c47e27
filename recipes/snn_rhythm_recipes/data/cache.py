"""Encoded samples on disk, so that a file is decoded once and memory holds only a batch."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import platformdirs

from snn_rhythm_recipes.data.files import reading

_DENSE = -1


class SampleCache:
    """float32 arrays by key, for one value of `settings`. Mostly empty ones are stored sparsely."""

    def __init__(self, settings: object) -> None:
        self.folder = platformdirs.user_cache_path("snn_rhythm") / "samples" / _hashed(settings)

    def __contains__(self, key: object) -> bool:
        return self._file(key).exists()

    def __setitem__(self, key: object, sample: np.ndarray) -> None:
        values = sample.astype(np.float32).ravel()
        places = np.flatnonzero(values)
        is_sparse = 3 * len(places) < len(values)
        header = np.array([len(places) if is_sparse else _DENSE, sample.ndim, *sample.shape], np.int64)
        parts: list[np.ndarray] = [header, places, values[places]] if is_sparse else [header, values]
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            draft = Path(scratch, "draft")
            draft.write_bytes(b"".join(part.tobytes() for part in parts))
            draft.replace(self._file(key))

    def __getitem__(self, key: object) -> np.ndarray:
        path = self._file(key)
        with reading(f"{path} (a cache, which can be deleted)"):
            content = path.read_bytes()
            count, axes = np.frombuffer(content, np.int64, 2).tolist()
            shape, start = np.frombuffer(content, np.int64, axes, 16), 16 + 8 * axes
            if count == _DENSE:
                return np.frombuffer(content, np.float32, offset=start).reshape(shape).copy()
            sample = np.zeros(shape, np.float32)
            places = np.frombuffer(content, np.int64, count, start)
            sample.ravel()[places] = np.frombuffer(content, np.float32, count, start + 8 * count)
            return sample

    def _file(self, key: object) -> Path:
        return self.folder / _hashed(key)


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
