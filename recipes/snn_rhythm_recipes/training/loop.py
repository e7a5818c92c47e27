"""The loop over epochs, on Lightning's Fabric."""

import logging
import math
import os
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from snn_rhythm.gating.gates import layer_seed
from snn_rhythm_recipes.config import Config
from snn_rhythm_recipes.data.splits import Split, batches_per_epoch, loader
from snn_rhythm_recipes.errors import DivergedError, RecipeError
from snn_rhythm_recipes.support.seeding import seed_all
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.evaluation import pick_device, score
from snn_rhythm_recipes.training.optimization import build_optimizer, build_schedule
from snn_rhythm_recipes.training.run_folder import RunFolder, load_weights, write_tensors

_SCALER = "MixedPrecision"


def build_fabric(config: Config) -> Fabric:
    """The devices and the precision of a run."""
    device, ranks = pick_device(config.device), config.devices * config.nodes
    if config.batch_size < ranks:
        raise RecipeError(f"batch_size is {config.batch_size}, which is less than one sample per device")
    if device.type == "cuda" and config.devices > torch.cuda.device_count():
        raise RecipeError(f"devices is {config.devices}, but PyTorch finds {torch.cuda.device_count()} GPUs")
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    # Given only its name, Fabric would turn float16 into bfloat16 on a CPU.
    scaler = torch.amp.GradScaler(device.type) if config.precision == "16-mixed" else None
    # Every rank builds the same buffers from the seed. A user's module may leave parameters unused.
    sharing: dict[str, Any] = {"broadcast_buffers": False, "find_unused_parameters": config.model.family == "module"}
    plugins: list[Any] = [LightningEnvironment()] if _starts_own_ranks(config) else []
    if config.precision != "32-true":
        plugins.append(MixedPrecision(config.precision, device.type, scaler))
    return Fabric(
        accelerator=device.type,
        devices=config.devices,
        num_nodes=config.nodes,
        strategy=DDPStrategy(**sharing) if ranks > 1 else "auto",
        plugins=plugins,
    )


def _starts_own_ranks(config: Config) -> bool:
    """Whether the tasks of a SLURM job around this process are none of its ranks, as Fabric would take them to be."""
    ranks = config.devices * config.nodes
    if TorchElasticEnvironment.detect():
        if (started := int(os.environ["WORLD_SIZE"])) != ranks:
            raise RecipeError(f"torchrun started {started} processes, but devices × nodes is {ranks}")
        return False
    is_one_task_each = os.environ.get("SLURM_STEP_NUM_TASKS") == str(ranks)  # Only srun sets it.
    return ranks == 1 or (config.nodes == 1 and "SLURM_NTASKS" in os.environ and not is_one_task_each)


class _Objective(nn.Module):
    """Brings a task's whole loss under DDP and autocast. Fabric would round a batch that was passed as tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[nn.Module], Tensor]) -> Tensor:
        return loss(self.model)


class Training:
    """Trains, validates after each epoch, and remembers the best weights.

    An epoch's randomness depends only on the seed and its number, the learning rate only on the step and the
    history, and the checkpoint holds all other state. So a resumed run repeats an unbroken one.
    """

    def __init__(self, task: Task, splits: dict[str, Split], fabric: Fabric) -> None:
        self.task, self.config, self.splits, self.fabric = task, task.config, splits, fabric
        torch.manual_seed(self.config.seed)
        self.model = task.build_model().to(fabric.device).train()
        self.objective, self.optimizer = _Objective(self.model), build_optimizer(self.model, self.config)
        self.history: list[dict[str, float]] = []
        self.best_weights: dict[str, Tensor] = {}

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
    def is_over(self) -> bool:
        return len(self.history) >= self.config.epochs or any(map(self.task.meets_target, self.validation_curve))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.history, self.best_weights = checkpoint["history"], checkpoint["best_weights"]
        load_weights(self.task, self.objective, checkpoint["state_dict"], "model.")
        # Only the moments: the rates follow from the schedule, which a longer run stretches.
        self.optimizer.load_state_dict(
            self.optimizer.state_dict() | {"state": checkpoint["optimizer_states"][0]["state"]}
        )
        self.fabric.strategy.precision.load_state_dict(checkpoint.get(_SCALER) or self._scaler_state())

    def run(self, folder: RunFolder | None, quiet: bool) -> None:
        """The remaining epochs. Only the first rank has a `folder`."""
        per_epoch = batches_per_epoch(self.splits["train"], self.config, self.fabric.world_size)
        if not per_epoch:
            raise RecipeError("the training set has fewer samples than there are devices")
        schedule = build_schedule(self.optimizer, self.config, per_epoch, self._plateaus)
        objective, optimizer = self.fabric.setup(self.objective, self.optimizer)
        done, total = per_epoch * len(self.history), per_epoch * self.config.epochs
        with (
            SummaryWriter(folder.path / "tensorboard") if folder else nullcontext() as board,
            tqdm(total=total, initial=done, unit="batch", mininterval=0.5, disable=quiet or folder is None) as bar,
        ):
            while not self.is_over:
                began, losses, epoch = time.perf_counter(), [], len(self.history)
                bar.set_description(f"epoch {epoch + 1}/{self.config.epochs}", refresh=False)
                seed_all(layer_seed(self.config.seed, epoch) + self.fabric.global_rank)
                batches = loader(
                    self.splits["train"], self.config, epoch, self.fabric.global_rank, self.fabric.world_size
                )
                for step, batch in enumerate(batches, epoch * per_epoch):
                    _advance(schedule, step)
                    losses.append(self._update(objective, optimizer, self.fabric.to_device(batch)))
                    self._require_finite(math.isfinite(losses[-1]), f"the loss became {losses[-1]}", folder)
                    bar.update()
                # A NaN weight only silences a spiking neuron, so the loss need not show it.
                is_finite = all(bool(weight.isfinite().all()) for weight in self.model.parameters())
                self._require_finite(is_finite, "a weight became NaN or infinite", folder)
                self._validate(sum(losses) / len(losses), began)
                if folder:
                    self._save(folder, board)
                shown = {
                    "loss": self.history[-1]["train_loss"],
                    f"validation {self.task.metric}": self.validation_curve[-1],
                }
                bar.set_postfix(shown, refresh=False)

    def _update(self, objective: Any, optimizer: Any, batch: Any) -> float:
        loss = objective(lambda model: self.task.loss(model, batch))
        if self.fabric.world_size > 1:  # DDP takes a plain mean over the ranks, whose shares of a batch can differ.
            samples = torch.tensor(float(batch[0].shape[1]), device=loss.device)
            loss = loss * samples / self.fabric.all_reduce(samples.clone())
        optimizer.zero_grad()
        self.fabric.backward(loss)
        if (norm := self.config.optim.clip_norm) is not None:
            self.fabric.clip_gradients(objective, optimizer, max_norm=norm, error_if_nonfinite=False)
        optimizer.step()
        # Over all ranks, so that they stop together.
        return float(self.fabric.all_reduce(loss.detach()))  # type: ignore[arg-type]

    def _validate(self, train_loss: float, began: float) -> None:
        measures = self.fabric.broadcast(score(self.task, self.model, self.splits["validation"]))
        row = {"epoch": len(self.history) + 1, "train_loss": train_loss}
        row |= {f"validation_{name}": value for name, value in measures.items()}
        self.history.append(row | {"seconds": time.perf_counter() - began})
        if self.best_epoch == len(self.history) - 1:
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}

    def _save(self, folder: RunFolder, board: Any) -> None:
        checkpoint = {
            "state_dict": self.objective.state_dict(),
            "optimizer_states": [self.optimizer.state_dict()],
            "history": self.history,
            "best_weights": self.best_weights,
            _SCALER: self._scaler_state(),
        }
        write_tensors(folder.last_checkpoint, checkpoint)
        folder.write_history(self.history)
        for name, value in self.history[-1].items():
            board.add_scalar(name, value, len(self.history))

    def _scaler_state(self) -> dict[str, Any]:
        return self.fabric.strategy.precision.state_dict()

    def _plateaus(self) -> int:
        best, stalled, count = None, 0, 0
        for value in self.validation_curve:
            best, stalled = (value, 0) if best is None or self.task.is_better(value, best) else (best, stalled + 1)
            count += stalled > 0 and stalled % self.config.optim.every == 0
        return count

    def _require_finite(self, is_finite: bool, problem: str, folder: RunFolder | None) -> None:
        if not is_finite:
            kept = f" The last good checkpoint is {folder.last_checkpoint}." if folder and self.history else ""
            raise DivergedError(
                f"{problem} in epoch {len(self.history) + 1}.{kept} Try a lower optim.lr, or optim.clip_norm."
            )


def _advance(schedule: torch.optim.lr_scheduler.LRScheduler, step: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*`lr_scheduler.step\(\)`")  # A resumed run catches up before it updates.
        while schedule.last_epoch < step:
            schedule.step()
