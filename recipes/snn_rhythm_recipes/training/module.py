"""A task as a Lightning module."""

import math
import time
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from snn_rhythm.gating import layer_seed
from snn_rhythm_recipes.data.splits import Batch, Split, batches_per_epoch, loader
from snn_rhythm_recipes.errors import DivergedError
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.evaluation import score
from snn_rhythm_recipes.training.run_folder import RunFolder


class TaskModule(LightningModule):
    """Trains, validates after each epoch, and remembers the best weights.

    An epoch's randomness depends only on the seed and its number, and the checkpoint holds all other state, so a
    resumed run repeats an unbroken one.
    """

    def __init__(self, task: Task, splits: dict[str, Split], folder: RunFolder) -> None:
        super().__init__()
        self.task, self.config, self.splits, self.folder = task, task.config, splits, folder
        torch.manual_seed(self.config.seed)
        self.model = task.build_model()
        self.history: list[dict[str, float]] = []
        self.best_weights: dict[str, Tensor] = {}
        self._losses: list[float] = []
        self._began = 0.0

    @property
    def validation_curve(self) -> list[float]:
        return [row[f"validation_{self.task.metric}"] for row in self.history]

    @property
    def best_epoch(self) -> int:
        """Counted from 0; the last of equals."""
        curve = self.validation_curve
        best = max(curve) if self.task.higher_is_better else min(curve)
        return len(curve) - 1 - curve[::-1].index(best)

    @property
    def has_met_target(self) -> bool:
        target = self.config.stop_at
        return target is not None and any(not self.task.is_better(target, value) for value in self.validation_curve)

    def train_dataloader(self) -> DataLoader:
        return loader(self.splits["train"], self.config, len(self.history), self.global_rank, self.trainer.world_size)

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(layer_seed(self.config.seed, len(self.history)) + self.global_rank)
        self._losses, self._began = [], time.perf_counter()

    def training_step(self, batch: Batch, _: int) -> Tensor:
        loss = self.task.loss(self.model, batch)
        self._losses.append(loss.item())
        self._require_finite(math.isfinite(self._losses[-1]), f"the loss became {self._losses[-1]}")
        return loss

    def on_train_epoch_end(self) -> None:
        # A NaN weight only silences a spiking neuron, so the loss need not show it.
        self._require_finite(
            all(bool(weight.isfinite().all()) for weight in self.parameters()), "a weight became NaN or infinite"
        )
        measures = self.trainer.strategy.broadcast(score(self.task, self.model, self.splits["validation"]))
        row = {"train_loss": sum(self._losses) / len(self._losses)} | {
            f"validation_{k}": v for k, v in measures.items()
        }
        self.history.append({"epoch": len(self.history) + 1, **row, "seconds": time.perf_counter() - self._began})
        for name, value in row.items():
            self.log(name, value, prog_bar=name in ("train_loss", f"validation_{self.task.metric}"), sync_dist=True)
        if self.best_epoch == len(self.history) - 1:
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
        if self.trainer.is_global_zero:
            self.folder.write_history(self.history)
        self.trainer.should_stop = self.has_met_target

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(history=self.history, best_weights=self.best_weights)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history, self.best_weights = checkpoint["history"], checkpoint["best_weights"]

    def configure_optimizers(self) -> Any:
        optim, groups = self.config.optim, []
        kinds = {name: _kind(name, weight) for name, weight in self.model.named_parameters()}
        for kind in sorted(set(kinds.values())):
            groups.append(
                {
                    "params": [weight for name, weight in self.model.named_parameters() if kinds[name] == kind],
                    "lr": optim.lr * (optim.time_constant_lr if kind == "time constant" else 1),
                    "weight_decay": optim.weight_decay if kind == "matrix" else 0.0,
                }
            )
        if optim.optimizer == "sgd":
            optimizer: torch.optim.Optimizer = torch.optim.SGD(groups, momentum=0.9)
        else:
            optimizer = (torch.optim.Adam if optim.optimizer == "adam" else torch.optim.AdamW)(
                groups, fused=self.config.precision == "32-true"
            )
        return [optimizer], [{"scheduler": self._scheduler(optimizer), "interval": "step"}]

    def _scheduler(self, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
        optim = self.config.optim
        per_epoch = batches_per_epoch(self.splits["train"], self.config, self.trainer.world_size)
        steps = per_epoch * self.config.epochs
        if optim.schedule == "one-cycle":
            peaks = [group["lr"] for group in optimizer.param_groups]
            return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=max(steps, 20), pct_start=0.15)
        if optim.schedule == "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, steps)
        if optim.schedule == "plateau":
            # Lightning steps ReduceLROnPlateau after it has saved the checkpoint, which a resumed run would miss.
            return lr_scheduler.LambdaLR(optimizer, lambda _: optim.factor ** self._plateaus())
        return lr_scheduler.StepLR(optimizer, per_epoch * optim.every, optim.factor if optim.schedule == "step" else 1)

    def _plateaus(self) -> int:
        best, stalled, count = None, 0, 0
        for value in self.validation_curve:
            best, stalled = (value, 0) if best is None or self.task.is_better(value, best) else (best, stalled + 1)
            count += stalled > 0 and stalled % self.config.optim.every == 0
        return count

    def _require_finite(self, is_finite: bool, problem: str) -> None:
        if not is_finite:
            kept = (
                f"The last good checkpoint is {self.folder.last_checkpoint}." if self.history else "No epoch was whole."
            )
            raise DivergedError(
                f"{problem} in epoch {len(self.history) + 1}. {kept} Try a lower optim.lr, or optim.clip_norm."
            )


def _kind(name: str, weight: Tensor) -> str:
    leaf = name.rpartition(".")[2]
    if leaf.startswith("tau_") or leaf.endswith("_logit"):
        return "time constant"
    return "matrix" if weight.ndim > 1 and leaf.endswith("weight") else "other"
