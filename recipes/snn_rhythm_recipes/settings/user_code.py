"""Code that the user names, as `FILE.py` or `FILE.py:CLASS`. A name found in a run or a config is never imported."""

import functools
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.task import TASKS, Supplied, Task


def names_code(word: str) -> bool:
    return word.lower().endswith(".py") or ".py:" in word.lower()


def adopt(code: Any, task: str, datasets: Any = None) -> Supplied:
    """Run the named file, if `code` names one. A task's class is registered as `task`; any other is the model."""
    file = None
    if isinstance(code, str | Path):
        file, code = _named(str(code))
    if isinstance(code, type) and issubclass(code, Task):
        if task in TASKS.names() and task not in TASKS.registered and TASKS[task] is not code:
            raise RecipeError(f"{task} is an installed task; give yours another name")
        TASKS.registered[task] = code
        return Supplied(datasets=datasets)
    return Supplied(code, None if code is None else file, datasets)


def module_settings(supplied: Supplied) -> dict[str, Any]:
    """The settings that record a user's module."""
    if supplied.module is None:
        return {}
    return {
        "model.family": "module",
        "model.name": getattr(supplied.module, "__name__", type(supplied.module).__name__),
    }


def failure(error: Exception) -> str:
    """An error from the user's code in one line, with the deepest place that is not in a library."""
    libraries = (
        sys.prefix,
        sys.base_prefix,
        str(Path(__file__).parents[1]),
        str(Path(sys.modules["snn_rhythm"].__path__[0])),
    )
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return f"{type(error).__name__}: {error}" + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")


def _named(text: str) -> tuple[Path, Any]:
    if not names_code(text):
        raise RecipeError(f"expected FILE.py or FILE.py:CLASS, got {text!r}")
    place, name = (text, "") if text.lower().endswith(".py") else text.rsplit(":", 1)
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise RecipeError(f"there is no file {place}")
    module = _executed(path, path.read_bytes())
    if name and not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise RecipeError(f"in {place}: {unknown('class', name, own)}")
    return path, getattr(module, name) if name else None


@functools.cache
def _executed(path: Path, source: bytes) -> ModuleType:
    module = ModuleType(f"snn_rhythm_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # It may import its neighbours.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise RecipeError(f"{path} failed with {failure(error)}") from error
    return module
