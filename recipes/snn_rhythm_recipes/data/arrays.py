"""NumPy's files, read without pickle."""

from pathlib import Path

import numpy as np

from snn_rhythm_recipes.data.files import LARGEST_RECORDING, ContentError, reading

ARRAY_ENDINGS = (".npy", ".npz")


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
        return np.rec.fromarrays(list(arrays.values()), names=list(arrays))
