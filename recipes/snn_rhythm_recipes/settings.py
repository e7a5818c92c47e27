"""Builds a `Config` from a task's preset, a user's file and overrides, in that order."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.task import task_class

Settings = dict[str, Any]
Schema = TypeVar("Schema", bound=BaseModel)

DEFAULT_PRESET = "tuned"
_LARGEST_FILE = 1 << 20


def resolve(task: str, overrides: Mapping[str, Any], file: Path | None = None) -> Config:
    """The full, checked config. Keys of `overrides` may be dotted, as in `optim.lr`."""
    cls = task_class(task)
    given = [*(read_yaml(file) if file else {}).items(), *overrides.items()]
    user = _merged(_nested(str(key), value) for key, value in given)
    user.pop("format", None)  # So that a run's own config.yaml serves as a config file.
    if user.setdefault("task", task) != task:
        raise RecipeError(f"the settings are for the task {user['task']!r}, not {task!r}")
    presets = read_yaml(cls.presets_file(task))
    preset = str(user.setdefault("preset", DEFAULT_PRESET if DEFAULT_PRESET in presets else next(iter(presets))))
    if preset not in presets:
        raise RecipeError(unknown("preset", preset, list(presets)))

    # The first preset is the base of the others, and each may adjust itself for a model family.
    stack = [presets[name] or {} for name in dict.fromkeys([next(iter(presets)), preset])]
    model = _merged([*stack, user]).get("model")
    family = str(model.get("family") if isinstance(model, dict) else None)
    layers = [part for layer in stack for part in (layer, layer.get("families", {}).get(family, {}))]
    settings = _merged([{key: value for key, value in _merged(layers).items() if key != "families"}, user])

    config = validated(Config, settings)
    config.data = validated(cls.Options, config.data, "data.").model_dump(mode="json")
    if config.model.family not in cls.families:
        raise RecipeError(f"model.family: {unknown(f'family for {task}', config.model.family, list(cls.families))}")
    if config.data_dir is not None:
        config.data_dir = config.data_dir.expanduser().resolve()
    return config


def parse_overrides(assignments: Iterable[str]) -> Settings:
    """From `key=value` words, each value being YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RecipeError(f"expected a setting as key=value, got {assignment!r}")
        overrides[key.strip()] = _parse(value, assignment)
    return overrides


def read_yaml(path: Path) -> Settings:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise RecipeError(f"{path} is larger than a config file can be (1 MiB)")
        settings = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise RecipeError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(settings, dict | None):
        raise RecipeError(f"{path} must hold lines of `key: value`")
    return settings or {}


def validated(schema: type[Schema], settings: Any, prefix: str = "") -> Schema:
    """`settings` as `schema`, or an error that lists every fault."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        problems = []
        for fault in error.errors():
            key = prefix + ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                known = _keys(schema, prefix)
                elsewhere = [name for name in known if name.endswith(f".{fault['loc'][-1]}")]
                problems.append(
                    f"unknown setting {key!r}; did you mean {elsewhere[0]!r}?"
                    if elsewhere
                    else unknown("setting", key, known)
                )
            elif fault["type"] in ("value_error", "missing"):
                problems.append(f"{key}: {fault['msg'].removeprefix('Value error, ')}")
            else:
                problems.append(f"{key}: {fault['msg']}, got {fault['input']!r}")
        raise RecipeError("\n".join(problems)) from None


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key silently replace the first, which would drop a whole section of settings."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        raise RecipeError(f"{source} is not valid YAML: {error}") from None


def _keys(schema: type[BaseModel], prefix: str) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        section = field.annotation
        is_section = isinstance(section, type) and issubclass(section, BaseModel)
        keys += [prefix + name, *(_keys(section, f"{prefix}{name}.") if is_section else [])]  # type: ignore[arg-type]
    return keys


def _nested(key: str, value: Any) -> Settings:
    first, dot, rest = key.partition(".")
    return {first: _nested(rest, value) if dot else value}


def _merged(layers: Iterable[Settings]) -> Settings:
    result: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = result.get(key)
            result[key] = _merged([earlier, value]) if isinstance(earlier, dict) and isinstance(value, dict) else value
    return result
