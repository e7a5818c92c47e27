"""Refuses the settings that would do nothing for this data and this target."""

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.encodings import Encoding, has_frames
from snn_rhythm_recipes.own_data.samples import DatasetItem, Inventory
from snn_rhythm_recipes.own_data.targets import Target


def refuse_idle_options(config: Config, found: Inventory, encoding: Encoding, target: Target) -> None:
    """`found` are the user's files or items, before any windows are cut."""
    given, kind = {sample.split for sample in found.samples} | found.column_splits, encoding.kind
    is_dataset = isinstance(found.samples[0].source, DatasetItem)
    is_log, is_forecast = getattr(encoding, "columns", None) is not None, bool(target.horizon)
    is_varied = kind == "audio" or (kind == "events" and has_frames(encoding.shape)) or bool(encoding.window)
    idle = [
        (is_dataset, "data_dir data.match_case data.allow_copies", "the data is a dataset"),
        ("validation" in given, "data.validation", "the data has a validation set"),
        (given & {"validation", "test"}, "data.test", "the data comes split"),
        (kind != "events", "data.step_ms data.time_unit", f"it is for events, and these are {kind}"),
        (kind != "arrays", "data.time_axis", f"it is for arrays, and these are {kind}"),
        (kind == "tables", "data.kind", "these are tables"),
        (kind != "tables", "data.decimal", f"it is for tables, and these are {kind}"),
        (not is_log, "data.features data.time data.group data.ignore data.gap", "the data is no log with columns"),
        (not (is_log or is_forecast), "data.window", "only logs, and arrays to forecast, are cut into windows"),
        (not (is_log or is_forecast or found.headings), "data.target", "the data has no columns to choose from"),
        (not (is_log or is_dataset), "data.per_step", "each of these samples has one target"),
        (is_forecast, "data.classes data.per_step", "a forecast gives values at each step"),
        (config.data["augment"] and not is_varied, "data.augment", "only audio, a camera's events and windows vary"),
        (target.per_step, "model.pooling", "every step has a target of its own"),
        (target.kind == "values", "optim.label_smoothing data.match_case", "the target is no class"),
    ]
    for applies, keys, reason in idle:
        for key in keys.split() if applies else ():
            config.refuse(key, reason)
    if target.kind == "values" and config.model.pooling == "softmax-sum":
        raise RecipeError("model.pooling: softmax-sum is for classes, and the target is values")
    if config.data["horizon"] and not is_forecast:
        raise RecipeError("data.horizon would have no effect: each row of these files is a labelled sample")
