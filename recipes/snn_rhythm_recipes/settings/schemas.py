"""Checks plain settings against the schemas of their task, family and rule."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from snn_rhythm_recipes.config import RULES, Config
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.models.families import BUNDLED, FAMILIES
from snn_rhythm_recipes.support.yaml_text import Settings
from snn_rhythm_recipes.task import task_class

Schema = TypeVar("Schema", bound=BaseModel)

FORMAT = 3
"""Of run folders. A config of format 1 lists the settings of every family and rule, used or not. A run of format 2
on the user's data has a class for each sample, and no gains or lags."""
VARIANTS = {"model": ("family", "ffsnn"), "rhythm": ("rule", "sample")}
"""The sections whose schema depends on one of their settings: that setting, and its default."""
_IMPLIED_BY_FORMAT_1: dict[str, Settings] = {
    "dvs-gesture": {"logarithmic": False, "augment": False},
    "gsc": {"stretch": 0.0, "band_shift": 0},
    "ndns": {"validation_clips": None},
    "ptb": {"tied": False},
    "shd": {"shift": 0, "stretch": 0.0, "by_speaker": False},
}
"""Data settings that format 1 lacks, as its runs behaved. Today's defaults and presets would set them otherwise."""
_IMPLIED: Settings = {
    "model": {"leaky": {"layer_beta": None}},
    "rhythm": {"spacing": "linear", "hidden_gain": 1.0, "readout_gain": 1.0},
}
_IMPLIED_DATA: dict[str, Settings] = {"shd": {"pool": 1}}
"""The same for the settings that format 2 lacks too."""


def checked(settings: Settings) -> Config:
    """`settings` as a `Config`, or an error that names the faults."""
    sections = {}
    for section, (selector, _) in VARIANTS.items():
        name = variant(settings, section)
        own = {**(settings.get(section) or {}), selector: name}
        sections[section] = validated(_schema(section, name), own, f"{section}.", f"the {selector} {name}")
    config = validated(Config, settings | sections)
    config.data = validated(task_class(config.task).Options, config.data, "data.").model_dump(mode="json")
    return config


def variant(settings: Settings, section: str) -> str:
    """The family or the rule that `settings` choose."""
    own = settings.get(section) or {}
    if not isinstance(own, dict):
        raise RecipeError(f"{section}: Input should be a group of settings, got {reprlib.repr(own)}")
    return str(own.get(*VARIANTS[section]))


def applicable(settings: Settings, chosen_by: Settings) -> Settings:
    """`settings` without those that belong only to other families and rules than `chosen_by` has."""
    result = dict(settings)
    for section in VARIANTS.keys() & settings.keys():
        own = _keys(_schema(section, variant(chosen_by, section)), f"{section}.")
        result[section] = _without(settings[section], _variant_keys().keys() - set(own), f"{section}.")
    return result


def upgraded(settings: Settings, version: Any, source: object) -> Settings:
    """A run's settings of format `version`, as those of the present format."""
    if version not in range(1, FORMAT + 1):
        raise RecipeError(f"{source} has format {version}, and this release reads formats 1 to {FORMAT}")
    task = str(settings.get("task"))
    data = _IMPLIED_DATA.get(task, {}) | (_IMPLIED_BY_FORMAT_1.get(task, {}) if version == 1 else {})
    implied = applicable(_IMPLIED | {"data": data}, settings)
    settings = applicable(settings, settings) if version == 1 else settings
    return merged([implied, settings])


def merged(layers: Iterable[Settings]) -> Settings:
    """Nested settings, of which the later win."""
    result: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = result.get(key)
            result[key] = merged([earlier, value]) if isinstance(earlier, dict) and isinstance(value, dict) else value
    return result


def validated(schema: type[Schema], settings: Any, prefix: str = "", owner: str = "") -> Schema:
    """`settings` as `schema`, or an error that lists every fault. `owner` names the family or rule."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        raise RecipeError("\n".join(_problem(fault, schema, prefix, owner) for fault in error.errors())) from None


def leaves(settings: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Nested settings by their dotted keys."""
    result: Settings = {}
    for key, value in settings.items():
        result |= leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return result


def _problem(fault: Any, schema: type[BaseModel], prefix: str, owner: str) -> str:
    key = (prefix + ".".join(map(str, fault["loc"]))).rstrip(".")
    if fault["type"] in ("value_error", "missing"):
        return f"{key}: {fault['msg'].removeprefix('Value error, ')}"
    if fault["type"] != "extra_forbidden":
        return f"{key}: {fault['msg']}, got {reprlib.repr(fault['input'])}"
    if owner and key in _variant_keys():
        below = next(iter(fault["input"]), None) if isinstance(fault["input"], dict) else None
        named = key if below is None else f"{key}.{below}"
        return f"{named} would have no effect with {owner}; it is for {', '.join(_variant_keys()[key])}"
    known = _keys(schema, prefix) + ([] if prefix else list(_variant_keys()))
    if elsewhere := [name for name in known if name.endswith(f".{fault['loc'][-1]}")]:
        return f"unknown setting {key!r}; did you mean {elsewhere[0]!r}?"
    return unknown("setting", key, known) if known else f"unknown setting {key!r}; there are none under {prefix[:-1]}"


def _schema(section: str, name: str) -> type[BaseModel]:
    if section == "model":
        return FAMILIES[name]
    if name not in RULES:
        raise RecipeError(unknown("rhythm.rule", name, list(RULES)))
    return RULES[name]


def _variant_keys() -> dict[str, list[str]]:
    """For each setting of a family or rule, those that have it."""
    owners: dict[str, list[str]] = {}
    for section, schemas in (("model", BUNDLED), ("rhythm", RULES)):
        for name, schema in schemas.items():  # type: ignore[attr-defined]
            for key in _keys(schema, f"{section}."):
                owners.setdefault(key, []).append(name)
    return owners


def _keys(schema: type[BaseModel], prefix: str) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        section = field.annotation
        is_section = isinstance(section, type) and issubclass(section, BaseModel)
        keys += [prefix + name, *(_keys(section, f"{prefix}{name}.") if is_section else [])]  # type: ignore[arg-type]
    return keys


def _without(settings: Any, keys: Iterable[str], prefix: str) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = {key: value for key, value in settings.items() if f"{prefix}{key}" not in keys}
    return {key: _without(value, keys, f"{prefix}{key}.") for key, value in kept.items()}
