"""The paper's tasks on one trainer. `train` makes a run folder, and `load` gives back its network."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snn_rhythm_recipes.task import Task, register_task
    from snn_rhythm_recipes.training.evaluation import evaluate, load
    from snn_rhythm_recipes.training.trainer import train

__all__ = ["Task", "evaluate", "load", "register_task", "train"]

# Imported on demand, so that the command line can answer --help without loading PyTorch.
_MODULES = {
    "Task": "task",
    "register_task": "task",
    "evaluate": "training.evaluation",
    "load": "training.evaluation",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with import_module(f"{__name__}.errors").naming_missing_extra():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
