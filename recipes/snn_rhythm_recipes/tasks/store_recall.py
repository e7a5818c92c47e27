"""Holding one bit until it is asked for. The data is synthetic, and made on the spot."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Config, Section
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.task import Scores, Task

SLOTS, SLOT_STEPS, GROUP_SIZE = 12, 100, 25
GROUPS = ("0", "1", "STORE", "RECALL")
_STORE, _RECALL = 2, 3
_FIRING_PROBABILITY = 0.05
_NO_TARGET = -1


class StoreRecall(Task):
    """Recall the bit that was shown at the last STORE command. Synthetic: it needs no files."""

    metric = "recall_error"
    higher_is_better = False
    is_share = True
    families = ("alif", "dexat", "ffsnn", "srnn", "lsnn", "asrnn")

    class Options(Section):
        command_probability: Annotated[float, Field(ge=0.02, le=0.6)] = 1 / 7
        sequences: PositiveInt = 1280
        """Fresh ones per epoch."""

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        config.refuse("data_dir", "store-recall reads no files")
        config.refuse("rhythm.readout_gain", "the readout takes potentials, and no spikes")
        for key in ("model.pooling", "optim.label_smoothing"):
            config.refuse(key, "store-recall has a loss of its own")

    def load(self, folder: Path) -> dict[str, Split]:
        sizes = {"train": self.options.sequences, "validation": 256, "test": 1024}
        chance = self.options.command_probability
        return {name: _Sequences(size, chance, stream) for stream, (name, size) in enumerate(sizes.items())}

    def input_encoding(self) -> dict[str, Any]:
        return {"shape": [len(GROUPS) * GROUP_SIZE], "description": f"the spikes of the groups {GROUPS}"}

    def build_model(self) -> nn.Module:
        """[T, B, 100] to logits [T, B, 2], which are read from the last layer's potentials."""
        layers = models.hidden_layers(self.config, len(GROUPS) * GROUP_SIZE)
        last = max(index for index, layer in enumerate(layers) if isinstance(layer, sr.Gated))
        layers[last] = sr.StateOf(layers[last], "mem")
        return sr.Sequential(*layers, nn.Linear(self.config.model.widths[-1], 2), engine=self.config.engine)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = _per_slot(model(batch[0])), batch[1]
        idle = (logits - 0.5).square().mean(dim=-1) * (targets == _NO_TARGET)
        return F.cross_entropy(logits.mT, targets, ignore_index=_NO_TARGET) + 0.01 * idle.mean()

    def score(self, model: nn.Module, batch: Batch) -> Scores:
        asked = batch[1] != _NO_TARGET
        return {"recall_error": ((asked & (_per_slot(model(batch[0])).argmax(dim=-1) != batch[1])).sum(), asked.sum())}

    @torch.no_grad()
    def save_figures(self, model: nn.Module, splits: dict[str, Split], folder: Path) -> None:
        assert isinstance(model, sr.Sequential)
        x, targets = splits["validation"].batch(np.arange(128), np.random.default_rng(0))
        sample = int(((targets == 0).any(dim=1) & (targets == 1).any(dim=1)).int().argmax())  # One with both bits.
        x, first = x[:, sample : sample + 1], next(stage for stage in model.stages() if stage.adapter)
        spikes = sr.Sequential(model[0], first.layer)(x)[:, 0]
        on = first.layer.rhythm.mask(len(x)).view(len(x), -1).expand_as(spikes)  # type: ignore[union-attr,operator]
        _draw(_Trial(x[:, 0], on, spikes, model(x)[:, 0], targets[sample])).savefig(
            folder / "store_recall.png", dpi=120
        )


def _per_slot(logits: Tensor) -> Tensor:
    """[T, B, 2] to [B, slots, 2]."""
    return logits.unflatten(0, (-1, SLOT_STEPS)).mean(dim=1).transpose(0, 1)


class _Sequences(Split):
    """Inputs [1200, B, 100] and, for each slot, the bit to recall or -1: [B, 12]."""

    def __init__(self, count: int, command_probability: float, stream: int) -> None:
        self.count, self.command_probability, self.stream = count, command_probability, stream

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        rng = np.random.default_rng([self.stream, int(rng.integers(2**63))])  # Keeps validation and test apart.
        active, targets = map(np.stack, zip(*(self._script(rng) for _ in indices), strict=True))
        x = np.zeros((SLOTS, SLOT_STEPS, len(indices), len(GROUPS), GROUP_SIZE), dtype=np.float32)
        sample, slot, group = active.nonzero()
        x[slot, :, sample, group] = rng.random((len(slot), SLOT_STEPS, GROUP_SIZE), np.float32) < _FIRING_PROBABILITY
        return torch.from_numpy(x).view(SLOTS * SLOT_STEPS, len(indices), -1), torch.from_numpy(targets)

    def _script(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Which groups are active in each slot, and the targets. Commands alternate, with a distractor after STORE."""
        while True:
            commands = np.flatnonzero(rng.random(SLOTS) < self.command_probability)
            stores, recalls = commands[::2], commands[1::2]
            if len(stores) == len(recalls) > 0 and (recalls - stores > 1).all():
                break
        bits, active, targets = (
            rng.integers(2, size=SLOTS),
            np.zeros((SLOTS, len(GROUPS)), bool),
            np.full(SLOTS, _NO_TARGET),
        )
        active[np.arange(SLOTS), bits] = True
        active[recalls] = False
        active[stores, _STORE] = active[recalls, _RECALL] = True
        targets[recalls] = bits[stores]
        return active, targets


class _Trial(NamedTuple):
    x: Tensor
    on: Tensor
    spikes: Tensor
    logits: Tensor
    targets: Tensor


def _draw(trial: _Trial) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    inputs, rhythm, spikes, recall = figure.subplots(4, 1, sharex=True)
    for ax, events, label in ((inputs, trial.x, "input"), (spikes, trial.spikes, "spikes, layer 1")):
        ax.scatter(*events.nonzero().numpy().T, s=3, marker="|", color="black", linewidths=0.6)
        ax.set(ylabel=label, ylim=(-0.5, events.shape[1] - 0.5))
    inputs.set_yticks((np.arange(len(GROUPS)) + 0.5) * GROUP_SIZE, GROUPS)
    rhythm.imshow(
        trial.on.numpy().T, aspect="auto", origin="lower", cmap="Blues", vmin=0, vmax=1.5, interpolation="nearest"
    )
    rhythm.set_ylabel("rhythm (blue: on)")
    recall.plot(trial.logits.softmax(dim=-1)[:, 1].numpy(), label="P(bit is 1)", linewidth=1)
    asked = np.flatnonzero(trial.targets.numpy() != _NO_TARGET)
    recall.hlines(
        trial.targets.numpy()[asked],
        asked * SLOT_STEPS,
        (asked + 1) * SLOT_STEPS,
        "C1",
        linewidth=5,
        label="stored bit",
    )
    recall.set(xlabel="step (ms)", ylabel="recall", ylim=(-0.1, 1.1), xlim=(0, len(trial.x)))
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return figure
