"""Labelling each step of an electrocardiogram with its wave."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.io import loadmat
from torch import Tensor, nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Config, Section
from snn_rhythm_recipes.data.files import find, reading
from snn_rhythm_recipes.data.splits import Arrays, Batch, Split, hold_out
from snn_rhythm_recipes.task import Scores, Task

_CHANNELS, _WAVES, _SEGMENT = 4, 6, 1301
_UNLABELLED = -1


class Ecg(Task):
    """The six waves of a heartbeat, step by step, from the QT Database."""

    families = (*Task.families, "se-adlif")
    layout = (
        "The folder must hold QTDB_train.mat and QTDB_test.mat. They have no download of their own: "
        "copy them from the authors' repository, https://github.com/YinsongYan/Rhythm-SNN."
    )

    class Options(Section):
        unlabelled: Literal["ignore", "class-0"] = "ignore"
        """What training does with steps that have no label."""
        output: Literal["membrane", "integrator"] = "membrane"
        """The logits are the potentials of gated spiking neurons, as in the paper, or of an ungated integrator."""

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        config.refuse("model.pooling", "every step has a label of its own")
        if config.model.owns_weights and config.data["output"] == "membrane":
            config.refuse("data.output", f"{config.model.family} is always read by an integrator")
        if _has_spiking_output(config):
            config.refuse("rhythm.readout_gain", "data.output is membrane, so there is no readout")

    @classmethod
    def hidden_layers(cls, config: Config) -> Sequence[int]:
        return range(len(config.model.widths) + _has_spiking_output(config))

    def load(self, folder: Path) -> dict[str, Split]:
        (x, y), test = (_read_segments(find(folder, f"QTDB_{part}.mat")) for part in ("train", "test"))
        train, validation = hold_out(len(x), 0.1)
        return {
            "train": Arrays(x[train], y[train]),
            "validation": Arrays(x[validation], y[validation]),
            "test": Arrays(*test),
        }

    def input_encoding(self) -> dict[str, Any]:
        return {"shape": [_CHANNELS], "description": "rising and falling level crossings of two leads, as 0 or 1"}

    def build_model(self) -> nn.Module:
        """[T, B, 4] to logits [T, B, 6]."""
        config, depth, width = self.config, len(self.config.model.widths), self.config.model.widths[-1]
        layers = models.hidden_layers(config, _CHANNELS, _SEGMENT)
        if not _has_spiking_output(config):
            layers += [
                models.amplified(nn.Linear(width, _WAVES), config, "readout_gain"),
                sr.neurons.Integrator(_WAVES, beta=0.5),
            ]
        else:
            output = models.gated(config, depth, config.model.neuron(depth, width, _WAVES), _WAVES, _SEGMENT)
            layers += [*config.model.synapses(width, _WAVES), sr.StateOf(output, "mem")]
        return sr.Sequential(*layers, engine=config.engine)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        labels = batch[1].T.clamp(min=0) if self.options.unlabelled == "class-0" else batch[1].T
        smoothing = self.config.optim.label_smoothing
        return F.cross_entropy(model(batch[0]).mT, labels, ignore_index=_UNLABELLED, label_smoothing=smoothing)

    def score(self, model: nn.Module, batch: Batch) -> Scores:
        predictions, labels = model(batch[0]).argmax(dim=-1), batch[1].T
        return {
            "accuracy": ((predictions == labels).sum(), (labels != _UNLABELLED).sum()),
            "authors_accuracy": ((predictions == labels.clamp(min=0)).sum(), labels.numel()),
        }


def _has_spiking_output(config: Config) -> bool:
    return config.data["output"] == "membrane" and not config.model.owns_weights


def _read_segments(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Spikes [N, T, 4] and labels [N, T]."""
    with reading(path):
        content = loadmat(path, variable_names=["x", "y"])
        x, y = content["x"], content["y"]
        if x.shape[2:] != (_CHANNELS,) or y.shape != (*x.shape[:2], _WAVES):
            raise ValueError(f"expected x of [N, T, 4] and y of [N, T, 6], got {x.shape} and {y.shape}")
    # A -1 in x marks the end of a segment, and is no spike.
    return np.ascontiguousarray(x.clip(min=0)), np.where(y.any(axis=-1), y.argmax(axis=-1), _UNLABELLED)
