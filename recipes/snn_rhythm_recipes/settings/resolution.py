"""Builds a `Config` from a task's preset, a user's file and overrides, in that order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.settings.schemas import VARIANTS, applicable, checked, leaves, merged, upgraded, variant
from snn_rhythm_recipes.support.yaml_text import Settings, read_yaml
from snn_rhythm_recipes.task import task_class

DEFAULT_PRESET = "tuned"


def resolve(task: str, overrides: Mapping[str, Any], file: Path | None = None) -> Config:
    """The full, checked config. Keys of `overrides` may be dotted, as in `optim.lr`."""
    cls, written, typed = task_class(task), _nested(read_yaml(file) if file else {}), _nested(overrides)
    # A run's own config.yaml lists every setting, so only its changes to the preset count as asked for.
    version = written.pop("format", None)
    recorded, written = ({}, written) if version is None else (upgraded(written, version, file), {})
    user = merged([written, typed])
    choices = merged([recorded, user])
    if choices.get("task", task) != task:
        raise RecipeError(f"the settings are for the task {choices['task']!r}, not {task!r}")

    preset, chosen = _preset(task, choices)
    as_written = recorded
    if any(variant(recorded, section) != variant(chosen, section) for section in VARIANTS):
        recorded = applicable(recorded, chosen)

    config = checked(merged([preset, _no_layer_tables(recorded), recorded, user, chosen]))
    asked = leaves(user)
    if version not in (None, 1):
        presets = _preset(task, as_written)[0], merged([preset, user, chosen])
        usual = [leaves(checked(each).model_dump(mode="json")) for each in presets]
        asked |= {key: value for key, value in leaves(recorded).items() if all(own.get(key) != value for own in usual)}
    config._given = frozenset(key for key, value in asked.items() if value is not None)
    cls.check_settings(config)
    if config.data_dir is not None:
        config.data_dir = config.data_dir.expanduser().resolve()
    return config


def _preset(task: str, choices: Settings) -> tuple[Settings, Settings]:
    """The preset's settings for what `choices` pick, and those picks: the task, the preset, the family and the rule."""
    presets = read_yaml(task_class(task).presets_file(task))
    name = str(choices.get("preset", DEFAULT_PRESET if DEFAULT_PRESET in presets else next(iter(presets))))
    lineage = _lineage(presets, name)
    picks = merged([*lineage, choices])
    family = variant(picks, "model")
    task_class(task).check_family(task, family)
    layers = [part for each in lineage for part in _parts(each, family, picks.get("control"))]
    preset = {key: value for key, value in merged(layers).items() if key not in ("families", "as_control", "extends")}
    rule = variant(merged([preset, choices]), "rhythm")
    chosen = {"task": task, "preset": name, "model": {"family": family}, "rhythm": {"rule": rule}}
    return merged([applicable(preset, chosen), chosen]), chosen


def _lineage(presets: Settings, name: str) -> list[Settings]:
    """The preset `name`, after those that it extends."""
    first, names = next(iter(presets)), []
    current: Any = name
    while current is not None:
        if current not in list(presets):
            raise RecipeError(unknown("preset", str(current), list(presets)))
        if current in names:
            raise RecipeError(f"the preset {current!r} extends itself")
        names.append(current)
        current = (presets[current] or {}).get("extends", None if current == first else first)
    return [presets[each] or {} for each in reversed(names)]


def _parts(preset: Settings, family: str, control: Any) -> list[Settings]:
    """A preset, and then what it changes for this family and for a control."""
    parts = [preset, preset.get("families", {}).get(family, {})]
    return parts + [part.get("as_control") or {} for part in parts if control is True]


def _no_layer_tables(settings: Settings) -> Settings:
    """Clears each table by layer that `settings` have. A stored one is whole, and a preset's must not add to it."""
    sections = {key: value for key, value in settings.items() if isinstance(value, dict)}
    return {key: None if str(key).startswith("layer_") else _no_layer_tables(value) for key, value in sections.items()}


def _nested(settings: Mapping[Any, Any]) -> Settings:
    layers = []
    for key, value in settings.items():
        for part in reversed(str(key).split(".")):
            value = {part: value}
        layers.append(value)
    return merged(layers)
