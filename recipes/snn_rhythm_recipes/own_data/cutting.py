"""From tables, and from arrays to forecast, to samples: windows that cross no split, no group and no gap in time."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from snn_rhythm_recipes.data.archives import read_archive
from snn_rhythm_recipes.data.cells import is_number
from snn_rhythm_recipes.data.digests import digest_of
from snn_rhythm_recipes.data.tables import Table
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.columns import Columns, choose_columns
from snn_rhythm_recipes.own_data.holdout import in_order, settle_target
from snn_rhythm_recipes.own_data.logs import LogReader
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import SPLITS, Inventory, Sample, Source
from snn_rhythm_recipes.own_data.series import TARGETS, TIME, RowWindow, Series, Store
from snn_rhythm_recipes.own_data.targets import Target
from snn_rhythm_recipes.support.progress import progress

_FORECAST_WINDOW, _TIMES_KEPT = 128, 100_000

Origins = dict[Series, Sample]
"""Each series, with the file or item that it comes from."""


def cases_of_archives(files: Inventory, options: DataOptions) -> Inventory:
    """A sample for each row of the UCR and UEA archives' files."""
    inventory, store, is_value = replace(files, samples=[]), Store(), False
    for file in files.samples:
        is_table_row = (path := Path(str(file.source))).suffix.lower() != ".ts"
        for case in progress(read_archive(path, options.decimal_mark), "reading", "row"):
            if not case.label:
                raise RecipeError(f"{file.source}, line {case.line}, has no label")
            if "." in case.label and is_number(case.label) and is_table_row and options.classes is None:
                raise RecipeError(
                    f"{file.source}, line {case.line}, begins with {case.label}, where the archive's form has a class; "
                    "if the first column holds values to estimate, give data.classes=false"
                )
            window, is_value = Series.of(store, str(file.source), case.x, line=case.line).whole(), case.is_value
            inventory.samples.append(Sample(window, case.label, file.split, digest=f"{file.digest}:{case.line}"))
    if not inventory.samples:
        raise RecipeError(f"{files.samples[0].source} holds no samples")
    names = " and ".join(Path(str(file.source)).name for file in files.samples)
    inventory.notes.append(f"{names}: each row is one sample with its label")
    inventory.headings = ("value" if is_value else "label",)
    settle_target(inventory, not is_value if options.classes is None else options.classes)
    return inventory


def windows_of_logs(files: Inventory, options: DataOptions, columns: Columns | None) -> Inventory:
    """`files` are logs, or recordings with a label each. The first sets the `columns`, if they are not given."""
    first = Table.open(Path(str(files.samples[0].source)), options.decimal_mark)
    is_labelled = bool(files.samples[0].label or files.samples[0].values) and not options.horizon
    if is_labelled and files.headings:
        options = options.model_copy(update={"target": None})  # It names a column of the manifest.
    is_guessed = columns is None and not options.features
    columns = columns or choose_columns(first, options, needs_target=not is_labelled)
    if not (options.window or options.horizon or columns.recording or len(files.samples) > 1):
        raise RecipeError(f"{first.path} is one long log; say how many rows make a sample, as in data.window=200")
    reader = LogReader(columns, options)
    origins: Origins = {}
    for file in progress(files.samples, "reading", "table"):
        table = first if file is files.samples[0] else Table.open(Path(str(file.source)), options.decimal_mark)
        origins |= dict.fromkeys(reader.read(table), file)
    if is_guessed and (copies := reader.copies_of_the_label()):
        if not (features := tuple(name for name in columns.features if name not in copies)):
            raise RecipeError(f"{first.path} has no columns of signals, as {copies[0]!r} only repeats the label")
        return windows_of_logs(files, options, columns.model_copy(update={"features": features}))
    for series, file in origins.items():
        series.group, series.split = file.group or series.group, file.split or series.split
    files.column_splits = {series.split for series in origins}

    inventory = replace(files, samples=[], columns=columns, window=options.window)
    inventory.notes.append(f"{first.path.name}: {columns.described(first.names)}")
    for name, (count, place) in reader.missing.items():
        fate = "have no target" if name in columns.targets else "take the value before them"
        inventory.notes.append(f"{name!r} is missing in {count:,} rows, first in {place}; they {fate}")
    if options.horizon:
        _cut_forecasts(inventory, origins, options, columns.targets)
    else:
        _cut_logs(inventory, origins, options, reader)
    return inventory


def forecasts_of_arrays(
    arrays: Inventory, options: DataOptions, read: Callable[[Source], np.ndarray], features: int
) -> Inventory:
    """The `arrays` follow each other in time. `data.target` has places among their features, and by default all."""
    names = options.target or list(map(str, range(features)))
    if wrong := [name for name in names if not name.isdecimal() or int(name) >= features]:
        raise RecipeError(f"data.target: the arrays' features are numbered from 0 to {features - 1}, got {wrong[0]!r}")
    store, origins = Store(), {}
    for number, sample in enumerate(progress(arrays.samples, "reading")):
        x = read(sample.source)
        series = Series.of(store, str(sample.source), x, list(map(int, names)))
        series.split, origins[series] = sample.split, replace(sample, digest=digest_of([number, x]))
    inventory = replace(arrays, samples=[])
    _cut_forecasts(inventory, origins, options, tuple(names))
    return inventory


def _cut_logs(inventory: Inventory, origins: Origins, options: DataOptions, reader: LogReader) -> None:
    columns, size = reader.columns, options.window
    codes = reader.classes() if columns.targets else None

    def stretches(by_target: bool) -> list[RowWindow]:
        if not (size or columns.recording or by_target):
            return [series.whole() for series in origins]
        gap = options.gap if size or columns.recording else np.inf
        return [part for series in origins for part in series.stretches(size or 2, gap, by_target=by_target)]

    parts, per_step = stretches(by_target=False), False
    if columns.targets:
        steady = stretches(by_target=True)
        is_unsteady = _are_few(steady, reader, codes) or (not size and len(steady) > 1.5 * len(parts))
        per_step = is_unsteady if options.per_step is None else options.per_step
        parts = parts if per_step else steady
        kind, names = ("values", columns.targets) if codes is None else ("classes", ())
        inventory.target = Target(kind=kind, per_step=per_step, names=names)  # type: ignore[arg-type]

    used = 0
    for part in parts:
        file = origins[part.series]
        label, values = ("", ()) if columns.targets else (file.label, file.values)
        if columns.targets and not per_step:
            found = part.first_row()[TARGETS : TARGETS + len(columns.targets)]
            label, values = ("", found) if codes is None else (codes[found[0]], ())
        for window in part.cut(size or len(part), to_the_end=per_step):
            if not per_step or not np.isnan(window.pair().y[window.warm_up :]).all():
                inventory.samples.append(_sample(window, file, label, values))
                used += len(window) - window.warm_up
    if not inventory.samples:
        raise RecipeError(
            f"no {size or 2} rows in a row have a target and are free of gaps in time; "
            "give a smaller data.window, or a larger data.gap"
        )
    if used < reader.rows:
        inventory.notes.append(f"{reader.rows - used:,} of {reader.rows:,} rows fill no sample")
    if codes is not None and per_step:
        inventory.codes, inventory.classes = codes, in_order(codes.values())
    elif codes and (lost := set(codes.values()) - {sample.label for sample in inventory.samples}):
        inventory.notes.append(f"{len(lost)} classes never last for a whole sample, such as {min(lost)!r}")
    _keep_apart(inventory, options)


def _are_few(steady: list[RowWindow], reader: LogReader, codes: dict[float, str] | None) -> bool:
    """Whether windows of one target each would lose most of the rows, or of the classes."""
    labelled = reader.rows - reader.missing.get(reader.columns.targets[0], [0])[0]
    kept = {part.first_row()[TARGETS] for part in steady}
    return 2 * sum(map(len, steady)) < labelled or len(kept) < max(2, len(codes or ()) / 2)


def _sample(window: RowWindow, file: Sample, label: str = "", values: object = ()) -> Sample:
    series = window.series
    digest = f"{file.digest}:{series.first_line}:{window.start}"
    return Sample(window, label, series.split, series.group, digest, values)


def _keep_apart(inventory: Inventory, options: DataOptions) -> None:
    """Neighbouring windows are alike. So groups are held out, or else recordings, or else each class's last windows."""
    pool = [sample for sample in inventory.samples if sample.split in (None, "train")]
    if len({sample.group for sample in pool}) > 1:
        return
    by_label: dict[str, list[Sample]] = defaultdict(list)
    for sample in pool:
        by_label[sample.label].append(sample)
    numbers = {series: str(at) for at, series in enumerate(dict.fromkeys(map(_series_of, inventory.samples)))}
    has_enough = all(len(set(map(_series_of, own))) >= 3 for own in by_label.values())
    for sample in inventory.samples:
        sample.group = numbers[_series_of(sample)] if has_enough else None
    if has_enough:
        return
    shares = _shares({sample.split for sample in inventory.samples}, options)
    for own in by_label.values():
        left = len(own)
        for sample in own:
            sample.split = "train"
        for name, share in reversed(shares.items()):
            held = min(max(1, round(share * len(own))), left - 1 - (name == "test"))
            for sample in own[left - max(held, 0) : left]:
                sample.split = name
            left -= max(held, 0)
    if shares:
        inventory.notes.append("the log has no groups to hold out, so its later rows validate and test")


def _series_of(sample: Sample) -> Series:
    assert isinstance(sample.source, RowWindow)
    return sample.source.series


def _shares(given: set[str | None], options: DataOptions) -> dict[str, float]:
    """Of the splits that are to be taken from the end of the training rows, in order of time."""
    shares = {"validation": options.validation, "test": options.test * (given <= {None, "train"})}
    return {name: share for name, share in shares.items() if share and name not in given}


def _cut_forecasts(inventory: Inventory, origins: Origins, options: DataOptions, names: tuple[str, ...]) -> None:
    """All series are cut at the same times, so no training row is later than one that validates or tests."""
    horizon, shares = options.horizon or 0, _shares({series.split for series in origins}, options)
    pool = [series for series in origins if series.split in (None, "train")]
    if not pool:
        raise RecipeError("there are no rows to train on")
    stride = -(-sum(map(len, pool)) // _TIMES_KEPT)
    times = np.concatenate([rows[::stride, TIME].copy() for series in pool for _, rows in series.blocks()])
    cuts = np.quantile(times, 1 - np.cumsum([*shares.values()][::-1])[::-1]).tolist()
    parts: list[tuple[str, RowWindow]] = []
    for series in origins:
        is_cut = series.split in (None, "train")
        for part in series.stretches(horizon + 2, options.gap, cuts * is_cut):
            place = int(np.searchsorted(cuts, part.first_row()[TIME], "right"))
            parts.append((["train", *shares][place] if is_cut else str(series.split), part))
    longest: Counter = Counter()
    for name, part in parts:
        longest[name] = max(longest[name], len(part))
    if short := [name for name in SPLITS if name in ("train", *shares) and not longest[name]]:
        raise RecipeError(
            f"the {short[0]} set has no {horizon + 2} rows in a row that are free of gaps in time, "
            f"which a forecast of {horizon} steps needs"
        )
    size = options.window or max(2, min(_FORECAST_WINDOW, min(longest.values()) - horizon))
    for name, part in parts:
        for window in part.cut(size, min(size, len(part) - horizon) // 2, horizon, to_the_end=True):
            inventory.samples.append(replace(_sample(window, origins[part.series]), split=name, group=None))
    inventory.target = Target(kind="values", per_step=True, horizon=horizon, names=names)
    inventory.window, inventory.classes = size, []
    if shares:
        inventory.notes.append("a forecast is split by time: the earliest rows train, and later ones validate and test")
