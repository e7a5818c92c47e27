"""Your own data and the paper's tasks on one trainer. `train` makes a run folder, and `load` gives back its network."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snn_rhythm_recipes.config import ModelConfig
    from snn_rhythm_recipes.models.families import register_family
    from snn_rhythm_recipes.task import Task, register_task
    from snn_rhythm_recipes.training.evaluation import evaluate, load
    from snn_rhythm_recipes.training.prediction import predict
    from snn_rhythm_recipes.training.trainer import resume, train

__all__ = ["ModelConfig", "Task", "evaluate", "load", "predict", "register_family", "register_task", "resume", "train"]

# Imported on demand, so that the command line can answer --help without loading PyTorch.
_MODULES = {
    "ModelConfig": "config",
    "register_family": "models.families",
    "Task": "task",
    "register_task": "task",
    "evaluate": "training.evaluation",
    "load": "training.evaluation",
    "predict": "training.prediction",
    "resume": "training.trainer",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with import_module(f"{__name__}.errors").naming_missing_extra():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
