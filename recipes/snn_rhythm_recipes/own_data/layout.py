"""Finds the samples in a folder: by its manifest, or by its class folders."""

from pathlib import Path

from snn_rhythm_recipes.data.digests import file_digest, refuse_copied_folders
from snn_rhythm_recipes.data.files import MissingDataError, entries, files_below, folded, reading, subfolders
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.manifest import TABLES, is_manifest, read_manifest
from snn_rhythm_recipes.own_data.samples import ENDINGS, Inventory, Sample, split_named
from snn_rhythm_recipes.support.progress import progress

LARGEST_FILE = 1 << 30
_NO_CLASS = "_background_noise_"


def list_files(place: Path) -> Inventory:
    """`place` is a folder or a manifest. The samples come in an order that does not depend on how they were listed."""
    if not place.exists():
        raise MissingDataError(f"{place} is no folder")
    if place.is_file() and _is_recording(place):
        raise MissingDataError(f"{place} is a single recording")
    inventory, classes = (read_manifest(place), {}) if place.is_file() else _list_folder(place)
    inventory.samples = _once_each(inventory.samples)
    for sample in progress(inventory.samples, "listing"):
        assert isinstance(sample.source, Path)
        require_small(sample.source)
        sample.digest = file_digest(sample.source)
    for siblings in classes.values():
        refuse_copied_folders({folder: {sample.digest for sample in own} for folder, own in siblings.items()})
    return inventory


def require_small(path: Path) -> None:
    with reading(path):
        if path.stat().st_size > LARGEST_FILE:
            raise RecipeError(f"{path} is larger than a recording can be (1 GiB)")


ClassFolders = dict[str | None, dict[Path, list[Sample]]]
"""For each split, the samples in each of its folders."""


def _list_folder(folder: Path) -> tuple[Inventory, ClassFolders]:
    if inventory := _from_manifests(folder):
        return inventory, {}
    inner = _with_recordings(folder)
    if len(inner) == 1 and _with_recordings(inner[0]) + entries(inner[0], *TABLES):  # An archive's own folder.
        inventory, classes = _list_folder(inner[0])
        return Inventory(inventory.samples, inventory.notes + _passed_over(folder, set(files_below(inner[0])))), classes
    # A class may be called "train" too, but then it holds recordings itself.
    splits = {path: split_named(path.name) for path in inner if split_named(path.name) and not _recordings_in(path)}
    if splits and len(splits) < len(inner):
        raise RecipeError(
            f"{next(path for path in inner if path not in splits)} lies beside the splits' folders; move it"
        )
    if len(set(splits.values())) < len(splits):
        raise RecipeError(f"two of the folders {[path.name for path in splits]} in {folder} are the same split")
    if not inner:
        raise MissingDataError(f"{folder} has neither a manifest nor class folders of {' '.join(ENDINGS)} files")
    if not splits and all(split_named(path.name) for path in inner):
        raise MissingDataError(f"the splits in {folder} hold recordings outside class folders, which have no label")
    classes = {
        split: {path: _samples(path, split) for path in _with_recordings(_past_wrappers(parent) if split else parent)}
        for parent, split in (splits or {folder: None}).items()
    }
    samples = [sample for siblings in classes.values() for own in siblings.values() for sample in own]
    notes = _passed_over(folder, {sample.source for sample in samples})
    if any(sample.group for sample in samples):
        notes.append("speakers are taken from names such as SPEAKER_nohash_0.wav")
    return Inventory(samples, notes), classes


def _from_manifests(folder: Path) -> Inventory | None:
    tables = [path for path in entries(folder, *TABLES) if path.is_file() and is_manifest(path)]
    if len(tables) < 2:
        return read_manifest(tables[0]) if tables else None
    if not all(split_named(path.stem) for path in tables):
        raise RecipeError(f"both {tables[0]} and {tables[1]} could be the manifest; point --data at one")
    parts = [read_manifest(path, split_named(path.stem)) for path in tables]
    return Inventory([sample for part in parts for sample in part.samples], [part.notes[0] for part in parts])


def _past_wrappers(split: Path) -> Path:
    inner = _with_recordings(split)
    return (
        _past_wrappers(inner[0]) if len(inner) == 1 and split_named(inner[0].name) == split_named(split.name) else split
    )


def _samples(folder: Path, split: str | None) -> list[Sample]:
    samples = []
    for path in filter(_is_recording, files_below(folder)):
        # Speech Commands' way to name a speaker. Where the user has split the files, that split stands.
        speaker, marked, _ = folded(path.name).partition("_nohash_")
        samples.append(Sample(path, folder.name, split, speaker if marked and not split else None))
    return samples


def _is_recording(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS


def _recordings_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder, "*") if _is_recording(path)]


def _with_recordings(folder: Path) -> list[Path]:
    inner = (path for path in subfolders(folder) if folded(path.name) != _NO_CLASS)
    return [path for path in inner if any(map(_is_recording, files_below(path)))]


def _passed_over(folder: Path, used: set) -> list[str]:
    left = [path for path in files_below(folder) if path not in used]
    left.sort(key=lambda path: not (_is_recording(path) or f"*{path.suffix.lower()}" in TABLES))
    named = ", ".join(str(path.relative_to(folder)) for path in left[:3]) + ", ..." * (len(left) > 3)
    return [
        f"passed over {len(left)} other files, which are no manifest and no recording in a class folder: {named}"
    ] * bool(left)


def _once_each(samples: list[Sample]) -> list[Sample]:
    kept: dict[Path, Sample] = {}
    for sample in sorted(samples, key=lambda sample: folded(Path(str(sample.source)).as_posix())):
        first = kept.setdefault(Path(str(sample.source)).resolve(), sample)
        for role in ("split", "label", "group"):
            a, b = getattr(first, role), getattr(sample, role)
            if folded(a or "") != folded(b or ""):
                raise RecipeError(f"{sample.source} is listed twice, with both the {role} {a} and the {role} {b}")
    return list(kept.values())
