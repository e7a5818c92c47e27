"""Hashes of contents, by which data is known wherever it lies."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from snn_rhythm_recipes.data.files import folded, reading
from snn_rhythm_recipes.errors import RecipeError

_OPENED_ITEMS, _READ_BYTES, _GLANCE = 2000, 1 << 20, 1 << 12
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
        for part in _parts(item, 0 if index % stride else _READ_BYTES):
            digest.update(part)
    return digest.hexdigest()[:32]


def copies(known: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """Those of `others` that have the content of a `known` sample. Few files are read beyond their first bytes."""
    alike = defaultdict(list)
    for item in known:
        alike[_digest(item, _GLANCE)].append(item)
    whole = functools.cache(lambda glance: {_digest(item, _READ_BYTES) for item in alike[glance]})
    return [
        item
        for item in others
        if (glance := _digest(item, _GLANCE)) in alike and _digest(item, _READ_BYTES) in whole(glance)
    ]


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


def _digest(item: Any, limit: int) -> bytes:
    """An item of which nothing is understood equals no other."""
    return hashlib.sha256(b"".join(_parts(item, limit)) or str(id(item)).encode()).digest()


def _parts(item: Any, limit: int) -> Iterator[Any]:
    if isinstance(item, tuple | list):
        for part in item:
            yield from _parts(part, limit)
    elif isinstance(item, Path):
        with reading(item):
            yield str(item.stat().st_size).encode()
            if limit:
                with item.open("rb") as file:
                    yield file.read(limit)
    elif isinstance(item, np.ndarray):
        yield np.ascontiguousarray(item)
    elif isinstance(item, str | int | float | np.number):
        yield f"{item},".encode()
