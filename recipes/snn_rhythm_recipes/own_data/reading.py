"""From the user's folder, file or datasets to samples, their target and their encoding."""

from pathlib import Path
from typing import Any

from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data import cutting, encodings
from snn_rhythm_recipes.own_data.datasets import list_datasets
from snn_rhythm_recipes.own_data.encodings import ArrayEncoding, Encoding, TableEncoding
from snn_rhythm_recipes.own_data.holdout import settle_target
from snn_rhythm_recipes.own_data.layout import is_archive, is_table, list_files
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.samples import Inventory


def list_data(place: Path, datasets: Any, options: DataOptions) -> Inventory:
    """The files at `place`, or the items of `datasets` if there are any."""
    return list_files(place, options) if datasets is None else list_datasets(datasets, options)


def as_samples(found: Inventory, options: DataOptions, known: Encoding | None) -> tuple[Inventory, Encoding]:
    """Reads tables and cuts their windows. A run that is reopened has its encoding `known` already."""
    sources = [sample.source for sample in found.samples]
    if known is None and found.unlabelled:
        raise RecipeError(found.unlabelled[0])
    if not sources:
        raise RecipeError("the data holds no samples")
    if any(sample.label for sample in found.samples) and found.classes is None and not options.horizon:
        settle_target(found, options.classes)
    if any(map(is_table, sources)):
        return _from_tables(found, options, known)
    encoding = known or encodings.choose(
        sources, options.kind, options.step_ms, options.max_steps, options.time_unit, options.time_axis
    )
    if not options.horizon:
        return found, encoding
    if not isinstance(encoding, ArrayEncoding) or len(encoding.shape) > 1:
        raise RecipeError(f"data.horizon is for tables, and arrays of [steps, features]; these are {encoding}")
    inventory = cutting.forecasts_of_arrays(found, options, encoding.whole, encoding.shape[0])
    return inventory, encoding.model_copy(update={"window": inventory.window})


def _from_tables(found: Inventory, options: DataOptions, known: Encoding | None) -> tuple[Inventory, Encoding]:
    first = Path(str(found.samples[0].source))
    if odd := next((sample.source for sample in found.samples if is_table(sample.source) != is_table(first)), None):
        raise RecipeError(f"{first} and {odd} are different kinds of recording")
    if not isinstance(known, TableEncoding | None):
        raise RecipeError(f"{first} is a table, and the run reads {known}")
    if is_archive(first, options):
        inventory = cutting.cases_of_archives(found, options)
    else:
        inventory = cutting.windows_of_logs(found, options, known.columns if known else None)
    return inventory, known or TableEncoding(
        max_steps=options.max_steps,
        features=inventory.samples[0].source.pair().x.shape[1:],  # type: ignore[union-attr]
        columns=inventory.columns,
        window=inventory.window,
        decimal=options.decimal,
    )
