"""Finds the files in a folder: by its manifest, by its class folders, or as tables of signals."""

import re
from contextlib import suppress
from pathlib import Path

from snn_rhythm_recipes.data.arrays import ARRAY_ENDINGS
from snn_rhythm_recipes.data.digests import file_digest, refuse_copied_folders
from snn_rhythm_recipes.data.files import (
    LARGEST_RECORDING,
    MissingDataError,
    entries,
    files_below,
    folded,
    reading,
    subfolders,
)
from snn_rhythm_recipes.data.tables import TABLE_ENDINGS, Table, require_table_size
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.manifest import is_manifest, read_manifest
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import AUDIO_ENDINGS, ENDINGS, Inventory, Sample, split_named
from snn_rhythm_recipes.support.progress import progress

_NO_CLASS = "_background_noise_"
_TEXT_ENDINGS = (".ts", ".tsv", ".csv", ".txt")
_FAMILIES = ((*AUDIO_ENDINGS, ".bin", ".aedat", ".npy"), (".aedat4", ".raw", ".dat", ".npz"), (*TABLE_ENDINGS, ".ts"))
"""Files of the later ones often lie beside recordings, as notes. So only one of these is read in a folder."""

ClassFolders = dict[str | None, dict[Path, list[Sample]]]
"""For each split, the samples in each of its folders."""


def list_files(place: Path, options: DataOptions) -> Inventory:
    """`place` is a folder or a file. The samples come in an order that does not depend on how they were listed.

    A table that holds its own targets is listed as one sample without a label.
    """
    if not place.exists():
        raise MissingDataError(f"{place} is no folder and no file")
    inventory, classes = (
        (_list_file(place, options), {}) if place.is_file() else _Folders(place, options).inventory(place)
    )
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
        if is_table(path):
            require_table_size(path)
        elif path.stat().st_size > LARGEST_RECORDING:
            raise RecipeError(f"{path} is larger than a recording can be (1 GiB)")


def is_table(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in _TEXT_ENDINGS


def is_archive(path: Path, options: DataOptions) -> bool:
    """Whether it has a sample in each row: a .ts file, or one without a header that is named as the archives' are."""
    if path.suffix.lower() == ".ts":
        return True
    is_named_so = is_table(path) and re.search(r"[_-](train|test)$", path.stem, re.IGNORECASE)
    is_log = options.window or options.horizon or options.target
    return bool(is_named_so and not is_log and Table.open(path, options.decimal_mark).header is None)


def _list_file(path: Path, options: DataOptions) -> Inventory:
    if options.horizon and path.suffix.lower() in ARRAY_ENDINGS:
        return Inventory([Sample(path, "")])
    if path.suffix.lower() in ENDINGS and not is_table(path):
        raise MissingDataError(f"{path} is a single recording")
    if not is_table(path):
        is_listed = False
        with suppress(RecipeError):  # It may be no text at all.
            is_listed = is_manifest(path, options)
        if not is_listed:
            raise MissingDataError(f"{path} is no table that can be read; those end in {' '.join(_TEXT_ENDINGS)}")
    if is_archive(path, options):
        pair = [each for each in entries(path.parent, f"*{path.suffix}") if _dataset_of(each) == _dataset_of(path)]
        return _unlabelled(pair or [path])
    return read_manifest(path, options) if is_manifest(path, options) else Inventory([Sample(path, "")])


def _dataset_of(path: Path) -> str:
    """FordA for FordA_TRAIN.tsv."""
    return folded(re.sub(r"[_-](train|test)$", "", path.stem, flags=re.IGNORECASE))


def _unlabelled(paths: list[Path]) -> Inventory:
    """Files such as train.csv and FordA_TEST.tsv, or those in a split's folder, keep their split."""
    splits = [split_named(re.split(r"[_-]", path.stem)[-1]) or split_named(path.stem) for path in paths]
    if "train" not in splits or not all(splits):
        splits = [split_named(path.parent.name) for path in paths]
    are_given = "train" in splits and all(splits) and len(set(splits)) > 1
    return Inventory(
        [Sample(path, "", split if are_given else None) for path, split in zip(paths, splits, strict=True)]
    )


class _Folders:
    """Lists the folders at and below `root`."""

    def __init__(self, root: Path, options: DataOptions) -> None:
        files = list(files_below(root))
        homes = [len({path.parent for path in files if path.suffix.lower() in family}) for family in _FAMILIES]
        self.endings = _FAMILIES[max(range(len(homes)), key=lambda at: min(homes[at], 2))]
        self.options = options
        self.needs_no_label = self.endings == _FAMILIES[-1] or bool(options.horizon)

    def inventory(self, folder: Path) -> tuple[Inventory, ClassFolders]:
        if inventory := self._from_manifests(folder):
            return inventory, {}
        inner = self._with_recordings(folder)
        if self.needs_no_label and (inventory := self._without_class_folders(folder, inner)):
            inventory.notes += _passed_over(folder, {sample.source for sample in inventory.samples})
            return inventory, {}
        if len(inner) == 1 and self._with_recordings(inner[0]) + _tables_in(inner[0]):  # An archive's own folder.
            inventory, classes = self.inventory(inner[0])
            inventory.notes += _passed_over(folder, set(files_below(inner[0])))
            return inventory, classes
        # A class may be called "train" too, but then it holds recordings itself.
        splits = {path: split for path in inner if (split := split_named(path.name)) and not self._recordings_in(path)}
        if splits and len(splits) < len(inner):
            stray = next(path for path in inner if path not in splits)
            raise RecipeError(f"{stray} lies beside the splits' folders; move it")
        if len(set(splits.values())) < len(splits):
            raise RecipeError(f"two of the folders {[path.name for path in splits]} in {folder} are the same split")
        if not inner:
            found = sorted({path.suffix.lower() for path in files_below(folder)} - {"", *ENDINGS})
            unread = f"; its {' '.join(found[:8])} files are not read" * bool(found)
            raise MissingDataError(f"{folder} has no table, and no class folders of {' '.join(ENDINGS)} files{unread}")
        if not splits and all(split_named(path.name) for path in inner):
            raise MissingDataError(f"the splits in {folder} hold recordings outside class folders, which have no label")
        parents: dict[str | None, Path] = {split: self._past_wrappers(path) for path, split in splits.items()}
        classes = {
            split: {path: self._samples(path, split) for path in self._with_recordings(parent)}
            for split, parent in (parents or {None: folder}).items()
        }
        samples = [sample for siblings in classes.values() for own in siblings.values() for sample in own]
        notes = _passed_over(folder, {sample.source for sample in samples})
        if any(sample.group for sample in samples):
            notes.append("speakers are taken from names such as SPEAKER_nohash_0.wav")
        return Inventory(samples, notes), classes

    def _from_manifests(self, folder: Path) -> Inventory | None:
        tables = [path for path in _tables_in(folder) if path.suffix != ".ts" and is_manifest(path, self.options)]
        if len(tables) < 2:
            return read_manifest(tables[0], self.options) if tables else None
        if not all(split_named(path.stem) for path in tables):
            raise RecipeError(f"both {tables[0]} and {tables[1]} could be the manifest; point --data at one")
        parts = [read_manifest(path, self.options, split_named(path.stem)) for path in tables]
        for part in parts[1:]:
            parts[0].samples += part.samples
            parts[0].notes += part.notes
            parts[0].unlabelled += part.unlabelled
        return parts[0]

    def _without_class_folders(self, folder: Path, inner: list[Path]) -> Inventory | None:
        """An archive's files, or logs. These are all the files where the settings name the target in them."""
        own, below = self._recordings_in(folder), [path for path in files_below(folder) if self._is_recording(path)]
        if archives := [path for path in below if is_archive(path, self.options)]:
            if others := [path for path in archives if _dataset_of(path) != _dataset_of(archives[0])]:
                raise RecipeError(f"both {archives[0]} and {others[0]} could be meant; point --data at just one")
            return _list_file(max(archives, key=lambda path: path.suffix == ".ts"), self.options)
        are_splits = bool(inner) and all(split_named(path.name) and self._recordings_in(path) for path in inner)
        if self.options.target or self.options.horizon or are_splits:
            return _unlabelled(below) if below else None
        return _unlabelled(own) if own and not inner else None

    def _past_wrappers(self, split: Path) -> Path:
        inner = self._with_recordings(split)
        is_wrapped = len(inner) == 1 and split_named(inner[0].name) == split_named(split.name)
        return self._past_wrappers(inner[0]) if is_wrapped else split

    def _samples(self, folder: Path, split: str | None) -> list[Sample]:
        samples = []
        for path in filter(self._is_recording, files_below(folder)):
            # Speech Commands' way to name a speaker. Where the user has split the files, that split stands.
            speaker, marked, _ = folded(path.name).partition("_nohash_")
            samples.append(Sample(path, folder.name, split, speaker if marked and not split else None))
        return samples

    def _is_recording(self, path: Path) -> bool:
        return path.suffix.lower() in self.endings

    def _recordings_in(self, folder: Path) -> list[Path]:
        return [path for path in entries(folder, "*") if self._is_recording(path)]

    def _with_recordings(self, folder: Path) -> list[Path]:
        inner = (path for path in subfolders(folder) if folded(path.name) != _NO_CLASS)
        return [path for path in inner if any(map(self._is_recording, files_below(path)))]


def _tables_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder, *(f"*{ending}" for ending in _FAMILIES[-1])) if path.is_file()]


def _passed_over(folder: Path, used: set) -> list[str]:
    left = [path for path in files_below(folder) if path not in used]
    left.sort(key=lambda path: path.suffix.lower() not in ENDINGS)
    named = ", ".join(str(path.relative_to(folder)) for path in left[:3]) + ", ..." * (len(left) > 3)
    return [f"passed over {len(left)} other files, which are not of this data's kind or place: {named}"] * bool(left)


def _once_each(samples: list[Sample]) -> list[Sample]:
    kept: dict[Path, Sample] = {}
    for sample in sorted(samples, key=lambda sample: folded(Path(str(sample.source)).as_posix())):
        first = kept.setdefault(Path(str(sample.source)).resolve(), sample)
        for role in ("split", "label", "group"):
            a, b = getattr(first, role), getattr(sample, role)
            if folded(a or "") != folded(b or ""):
                raise RecipeError(f"{sample.source} is listed twice, with both the {role} {a} and the {role} {b}")
    return list(kept.values())
