"""The role of each column in a table of signals, from its heading and its first rows."""

import re
from collections import Counter

import numpy as np

from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.data.cells import CLOCK, DATE, as_number, is_missing, is_number
from snn_rhythm_recipes.data.files import folded
from snn_rhythm_recipes.data.tables import Table
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import split_named

_CLASS_HEADINGS = ("label", "labels", "class", "classlabel", "category", "activity", "activitylabel", "gesture")
_HEADINGS = {
    "label": (*_CLASS_HEADINGS, "target", "annotation", "groundtruth"),
    "group": ("subject", "subj", "participant", "person", "patient", "user", "speaker", "volunteer", "group"),
    "recording": ("recording", "session", "trial", "series", "sequence", "take", "run", "file", "device", "machine"),
    "split": ("split", "set", "subset", "partition"),
    "time": ("time", "timestamp", "datetime", "date"),
    "index": ("", "index", "idx", "row", "unnamed"),
    "calendar": ("year", "quarter", "month", "week", "weekday", "day", "hour", "minute"),
}
_SUFFIXES = ("id", "no", "nr", "num", "number", "name", "code", "index", "idx")
_ROLES = {heading: role for role, headings in _HEADINGS.items() for heading in headings}
_TIME_WORDS = {*_HEADINGS["time"], "sec", "secs", "seconds", "millis", "elapsed"}
_COUNTING_WORDS = {"t", "ts", "s", "ms", "us", "ns", "step", "timestep", "frame"}
"""These may also name a temperature or a unit, so such a column is a time only if it rises at most rows."""
_MEASURE = re.compile(r"[^\w\s]{0,2} ?[-+(]?\d[\d.,' ]*\)?\s?[^\d\s]{0,5}|true|false", re.IGNORECASE)
"""A number, perhaps with a unit. Such a column is a feature, so that a cell which cannot be read is named."""


class Columns(Section):
    """The headings of the columns that have each role."""

    features: tuple[str, ...]
    targets: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    """A time, or a date and a time of day."""
    group: tuple[str, ...] = ()
    """Whose rows they are. A group stays in one split."""
    recording: tuple[str, ...] = ()
    """Which of the log's recordings they belong to."""
    split: tuple[str, ...] = ()

    def described(self, names: list[str]) -> str:
        """Every one of the table's `names` under its role."""
        roles = {role.removesuffix("s" * (role == "targets")): own for role, own in self if own}
        roles["not used"] = [name for name in names if not any(name in own for own in roles.values())]
        return "; ".join(f"{role}: {_listed(own)}" for role, own in roles.items() if own)


def place_of(name: str, table: Table) -> int | None:
    """The column with this heading, whatever its letter case."""
    for form in (str, lambda text: "".join(folded(text).split())):
        if places := [place for place, own in enumerate(table.names) if form(own) == form(name)]:
            if len(places) > 1:
                raise RecipeError(f"{table.path} has two columns named {name!r}")
            return places[0]
    return None


def is_class_heading(name: str) -> bool:
    return _stem(name) in _CLASS_HEADINGS


def choose_columns(table: Table, options: DataOptions, needs_target: bool) -> Columns:
    """The user's settings come first. An index, a time or a label is a feature only if `data.features` names it."""
    given = {
        key: _named(table, key, getattr(options, key)) for key in ("target", "features", "time", "group", "ignore")
    }
    taken = {name for own in given.values() for name in own}
    if twice := [name for name, count in Counter(table.names).items() if count > 1]:
        raise RecipeError(f"{table.path} has two columns named {twice[0]!r}")
    cells = {name: [row[place] for row in table.head] for place, name in enumerate(table.names)}
    headings = dict(zip(table.names, table.header or [], strict=False))
    roles = {name: _role(headings.get(name), own, table.decimal) for name, own in cells.items() if name not in taken}

    def having(role: str) -> list[str]:
        return [name for name, own in roles.items() if own == role]

    time = given["time"] or _time_among(having("time") or having("ramp"), cells)
    group, recording = given["group"] or having("group")[:1], having("recording")
    if time and not (group or recording):
        recording = [name for name in having("text") if _parts_equal_times(cells[name], cells[time[-1]])][:1]
    targets, features = given["target"], given["features"] or having("feature")
    if options.horizon:
        targets = targets or features
        features = [name for name in table.names if name in {*features, *targets}]
    elif leaked := set(targets) & set(features):
        raise RecipeError(f"{min(leaked)!r} is both a feature and the target, which needs a data.horizon")
    elif needs_target and not targets:
        texts = [name for name in having("text") if name not in recording]
        labels = sorted(having("label"), key=lambda name: _is_measured(cells[name]))  # Names are better than codes.
        targets = labels[:1] or texts * (len(texts) == 1)
    if not features:
        raise RecipeError(f"{table.path} has no columns of signals, and no header with the columns file and label")
    if needs_target and not targets:
        raise RecipeError(
            f"{table.path} has no column named label. Name the one to predict as data.target=COLUMN, and for a "
            f"forecast give data.horizon too. Its columns are {_listed(table.names)}."
        )
    found = {"features": features, "targets": targets, "time": time, "group": group, "recording": recording}
    return Columns.model_validate(found | {"split": having("split")[:1]})


def _named(table: Table, key: str, names: list[str] | None) -> list[str]:
    found = []
    for name in names or []:
        if (place := place_of(name, table)) is None:
            place = int(name) if name.isdecimal() else len(table.names)
        if place >= len(table.names):
            raise RecipeError(f"data.{key}: {table.path} has an {unknown('column', name, table.names)}")
        found.append(table.names[place])
    return found


def _role(heading: str | None, cells: list[str], decimal: str) -> str:
    """`heading` is None in a table without a header."""
    filled, words = [cell for cell in cells if not is_missing(cell)], _words(heading or "")
    named = None if heading is None else _ROLES.get(_stem(heading))
    if named == "label":
        return named
    if not filled:
        return "empty"
    steps = np.diff(np.array([as_number(cell, decimal) for cell in filled], np.float64))
    steps = -steps if (steps < 0).sum() > (steps > 0).sum() else steps
    rising = (steps > 0).sum() / max(len(steps), 1)
    if named in (None, "index") and (words[-1:] == ["id"] or words == ["sample"]):
        return "index" if len(set(cells)) == len(cells) or rising > 0.9 else "recording"
    if named:
        return "recording" if named == "split" and not all(map(split_named, filled)) else named
    if 2 * sum(bool(DATE.fullmatch(cell) or CLOCK.fullmatch(cell)) for cell in filled) > len(filled):
        return "time"
    if not _is_measured(filled):
        return "text"
    is_clock = _TIME_WORDS & set(words) and rising > 0 and (steps >= 0).mean() > 0.95
    if is_clock or (_COUNTING_WORDS & set(words) and rising > 0.8):
        return "time"
    if len(steps) >= 5 and (usual := np.median(steps)) > 0 and (np.abs(steps / usual - 1) < 0.5).mean() > 0.95:
        # A smooth signal can rise steadily for a while too, but its steps drift.
        first, last = np.median(steps[: len(steps) // 3]), np.median(steps[-len(steps) // 3 :])
        if abs(first - last) <= 0.01 * usual:
            return "index" if usual == 1 else "ramp"
    return "feature"


def _is_measured(cells: list[str]) -> bool:
    return 2 * sum(bool(_MEASURE.fullmatch(cell)) or is_number(cell) for cell in cells) > len(cells)


def _time_among(names: list[str], cells: dict[str, list[str]]) -> list[str]:
    """The finest of several, or a date and a time of day."""
    names = sorted(names, key=lambda name: -len(set(cells[name])))
    days = [name for name in names if DATE.fullmatch(cells[name][0]) and ":" not in cells[name][0]]
    return days[:1] * bool(names and CLOCK.fullmatch(cells[names[0]][0])) + names[:1]


def _parts_equal_times(cells: list[str], times: list[str]) -> bool:
    """Whether these cells tell apart rows of the same time, as the names of several stations do."""
    return 3 * len(set(times)) < 2 * len(times) and len(set(zip(cells, times, strict=True))) == len(times)


def _words(heading: str) -> list[str]:
    """Without a unit in brackets, or the number that pandas gives a nameless column."""
    heading = re.sub(r"[(\[].*[)\]]|(?<=^Unnamed:).*", "", heading)
    return re.findall(r"[^\W_]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)))


def _stem(heading: str) -> str:
    """`subject` for "Subject ID" and for "subjectid"."""
    stem = "".join(_words(heading))
    return next((stem.removesuffix(end) for end in _SUFFIXES if stem.removesuffix(end) in _ROLES), stem)


def _listed(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(map(repr, names[:20])) + f" and {len(names) - 20} more" * (len(names) > 20)
