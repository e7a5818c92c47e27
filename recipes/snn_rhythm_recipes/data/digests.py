"""Hashes of contents, by which data is known wherever it lies."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from snn_rhythm_recipes.data.files import folded, reading
from snn_rhythm_recipes.errors import RecipeError

_OPENED_ITEMS, _READ_BYTES = 2000, 1 << 20
# What file managers and people add to the name of a duplicate.
_COPY = re.compile(r"copy of (.+)|(.+?)(?:[ _.-]+\(?(?:copy|kopie|copie|copia|backup|bak)\)?(?: \(?\d+\)?)?| ?\(\d+\))")


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def digest_of(items: Sequence[Any]) -> str:
    """Of samples that are paths, arrays, numbers, words, or tuples of these. A path counts by its content.

    So that a large corpus opens quickly, every file's size counts, and the first MiB of at most 2,000 of them.
    """
    digest, stride = hashlib.sha256(), -(-len(items) // _OPENED_ITEMS)
    for index, item in enumerate(items):
        for part in _parts(item, index % stride == 0):
            digest.update(part)
    return digest.hexdigest()[:32]


def refuse_copied_folders(contents: Mapping[Path, set[str]]) -> None:
    """Stop at a folder that duplicates one beside it, by its name or by most of the digests of its files."""
    names = {folded(folder.name): folder for folder in contents}
    pairs = [
        (names[match[1] or match[2]], folder)
        for name, folder in names.items()
        if (match := _COPY.fullmatch(name)) and (match[1] or match[2]) in names
    ]
    owners: dict[str, list[Path]] = {}
    for folder, digests in contents.items():
        for digest in digests:
            owners.setdefault(digest, []).append(folder)
    for a, b in sorted({pair for folders in owners.values() if len(folders) == 2 for pair in combinations(folders, 2)}):
        if len(contents[a] & contents[b]) > max(1, min(len(contents[a]), len(contents[b])) / 2):
            pairs.append((a, b))
    if pairs:
        raise RecipeError("{1} looks like a copy of {0}; move it out of the data".format(*pairs[0]))


def _parts(item: Any, is_opened: bool) -> Iterator[Any]:
    if isinstance(item, tuple | list):
        for part in item:
            yield from _parts(part, is_opened)
    elif isinstance(item, Path):
        with reading(item):
            yield str(item.stat().st_size).encode()
            if is_opened:
                with item.open("rb") as file:
                    yield file.read(_READ_BYTES)
    elif isinstance(item, np.ndarray):
        yield np.ascontiguousarray(item)
    elif isinstance(item, str | int | float | np.number):
        yield f"{item},".encode()
