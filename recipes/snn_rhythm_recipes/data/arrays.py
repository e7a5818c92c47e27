"""NumPy's files, read without pickle."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from snn_rhythm_recipes.data.files import LARGEST_RECORDING, ContentError, reading
from snn_rhythm_recipes.errors import RecipeError

ARRAY_ENDINGS = (".npy", ".npz")
_FEW, _WIDE = 3, 4
"""No signal has so few steps, and few have so many times more features than steps."""


def read_array(path: Path) -> np.ndarray:
    """A .npy file, or the one array in a .npz file. Several columns of one length become the fields of one array."""
    with reading(path), path.open("rb") as file:
        if path.suffix.lower() != ".npz":
            return np.lib.format.read_array(file, allow_pickle=False)
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        if archive.zip and sum(each.file_size for each in archive.zip.infolist()) > LARGEST_RECORDING:
            raise ContentError("it unpacks to more than a recording can be (1 GiB)")
        arrays = {name: array for name, array in archive.items() if array.ndim}
        if len(arrays) == 1:
            return arrays.popitem()[1]
        if len({array.shape for array in arrays.values()}) != 1 or any(each.ndim > 1 for each in arrays.values()):
            raise ContentError(f"expected one array, or the columns t, x, y and p of events, got {list(archive)}")
        return np.rec.fromarrays(arrays.values(), [(name, array.dtype) for name, array in arrays.items()])


def time_axis_of(arrays: Iterable[np.ndarray]) -> int:
    """0 for samples of [steps, ...], and 1 for [channels, steps]. It raises where they may well be either."""
    some = list(islice(arrays, 20))
    if not some or any(x.ndim != 2 or x.dtype.kind not in "biuf" or not x.size or len(x) != len(some[0]) for x in some):
        return 0
    rows, columns = some[0].shape
    if len({x.shape[1] for x in some}) > 2 or (rows <= _FEW and columns >= _WIDE * _FEW):
        return 1
    # Spikes, and a still input that is shown again and again, often have more features than steps.
    is_signal = any(2 * np.count_nonzero(x) > x.size and (x != x[0]).any() and len(np.unique(x)) > 2 for x in some)
    if is_signal and columns >= _WIDE * rows:
        raise RecipeError(
            f"the arrays have the shape [{rows}, {columns}], which looks like [channels, steps]. "
            "Give data.time_axis=1 if it is, and data.time_axis=0 if time comes first."
        )
    return 0
