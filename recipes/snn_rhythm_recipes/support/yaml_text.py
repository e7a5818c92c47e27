"""Settings as YAML 1.2, in which `5e-2` is a number and `10:50` is not."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from snn_rhythm_recipes.errors import RecipeError

Settings = dict[str, Any]

_LARGEST_FILE = 1 << 20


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


def parse_overrides(assignments: Iterable[str]) -> Settings:
    """From `key=value` words, each value being YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RecipeError(f"expected a setting as key=value, got {assignment!r}")
        overrides[key.strip()] = _parse(value, assignment)
    return overrides


def as_yaml(settings: Settings) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(settings, text)
    return text.getvalue()


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except DuplicateKeyError as error:
        raise RecipeError(f"in {source} a key is given twice: {error.problem}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise RecipeError(f"{source} is not valid YAML: {error}") from None
