"""A table of files and their labels, as spreadsheets save it."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from snn_rhythm_recipes.data.files import Locator, folded, read_text, reading, subfolders
from snn_rhythm_recipes.data.tables import HEAD_CHARACTERS
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import ENDINGS, Inventory, Sample, split_named

_HEADINGS: dict[str, tuple[str, ...]] = {
    "file": ("file", "files", "filename", "path", "filepath", "recording"),
    "label": ("label", "labels", "class", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "groupid", "speaker", "speakerid", "subject", "subjectid", "participant", "user", "session"),
}
_LARGEST_FILE, _TITLE_ROWS = 256 << 20, 50


class _Table(NamedTuple):
    header: list[str]
    columns: dict[str, int]
    rows: Iterator[tuple[int, list[str]]]
    """With their line numbers."""


def is_manifest(path: Path, options: DataOptions) -> bool:
    """By its first rows. Saved predictions have a file and a label too, and so has a log that names its recordings."""
    table = _table(path, read_text(path, HEAD_CHARACTERS), options)
    if table is None or "probability" in map(_plain, table.header):
        return False
    with reading(path):
        files = ["".join(row[table.columns["file"] :][:1]) for _, row in islice(table.rows, _TITLE_ROWS)]
    return 3 * len(set(files)) >= len(files)


def read_manifest(path: Path, options: DataOptions, split: str | None = None) -> Inventory:
    """`split` is that of all its rows, where each split has a table of its own."""
    with reading(path):
        if path.stat().st_size > _LARGEST_FILE:
            raise RecipeError(f"{path} is larger than a manifest can be (256 MiB)")
    if (table := _table(path, read_text(path), options)) is None:
        raise RecipeError(f"{path} has no header with the columns file and label")
    locate, beside, samples = Locator(path.parent), subfolders(path.parent), []
    targets, unlabelled = [role for role in table.columns if role.startswith("label")], []
    with reading(path):
        for line, row in table.rows:
            if row == table.header:  # Tables that were joined.
                continue
            where, cells = f"{path}, line {line},", {role: "".join(row[i : i + 1]) for role, i in table.columns.items()}
            if any(row[len(table.header) :]):
                raise RecipeError(
                    f"{where} has more cells than the header; put quotes round one that holds a separator"
                )
            if blank := [role for role, cell in cells.items() if not cell]:
                raise RecipeError(f"{where} has no {blank[0]}")
            if cells["label"].lower() in ("n/a", "#n/a", "nan"):
                unlabelled.append(f"{where} has the label {cells['label']!r}; give it a label, or take the row out")
            if "split" in cells and split_named(cells["split"]) is None:
                raise RecipeError(f"{where} has the split {cells['split']!r}; expected train, validation or test")
            file = locate(cells["file"]) or _in_one_of(beside, cells["file"], where)
            if file.suffix.lower() not in ENDINGS:
                raise RecipeError(f"{where} names {cells['file']}; the files that can be read are {' '.join(ENDINGS)}")
            own_split = split_named(cells["split"]) if "split" in cells else split
            group, further = folded(cells.get("group", "")) or None, [cells[role] for role in targets[1:]]
            samples.append(Sample(file, cells["label"], own_split, group, values=further))
    if not samples:
        raise RecipeError(f"{path} lists no file")
    used = ", ".join(f"{role} from {table.header[index]!r}" for role, index in table.columns.items())
    unused = [repr(name) for index, name in enumerate(table.header) if name and index not in table.columns.values()]
    notes = [f"{path.name}: {used}" + (f"; not used: {', '.join(unused)}" if unused else "")]
    headings = tuple(table.header[table.columns[role]] for role in targets)
    return Inventory(samples, notes, headings=headings, unlabelled=unlabelled)


def _in_one_of(folders: list[Path], name: str, where: str) -> Path:
    """Many datasets keep their table beside a folder such as audio/, and list bare names."""
    found = [folder / name for folder in folders if (folder / name).is_file()]
    if len(found) != 1:
        raise RecipeError(f"{where} names {name}, which is {'in several folders' if found else 'not in its folder'}")
    return found[0]


def _table(path: Path, text: str, options: DataOptions) -> _Table | None:
    with reading(path):
        for separator in ",;\t|":
            rows = _rows(text, separator)
            for _, header in islice(rows, _TITLE_ROWS):
                if {"file", "label"} <= (columns := _columns(header, options.target)).keys():
                    names = list(map(_plain, header))
                    if twice := [header[index] for index in columns.values() if names.count(names[index]) > 1]:
                        raise RecipeError(f"{path} has two columns named {twice[0]!r}")
                    return _Table(header, columns, rows)
    return None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _columns(header: list[str], targets: list[str] | None) -> dict[str, int]:
    """Targets after the first have the roles "label 2" and so on."""
    names, wanted = list(map(_plain, header)), dict(_HEADINGS)
    for number, name in enumerate(targets or [], 1):
        if _plain(name) not in names:
            return {}
        wanted["label" + f" {number}" * (number > 1)] = (_plain(name),)
    found = {role: [name for name in headings if name in names] for role, headings in wanted.items()}
    return {role: names.index(matches[0]) for role, matches in found.items() if matches}


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, folded(heading)))
