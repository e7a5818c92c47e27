"""The optimizer and the schedule of its learning rate."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from snn_rhythm_recipes.config import Config


def build_optimizer(model: nn.Module, config: Config) -> Optimizer:
    optim, kinds = config.optim, {name: _kind(name, weight) for name, weight in model.named_parameters()}
    for key, kind in (("optim.time_constant_lr", "time constant"), ("optim.weight_decay", "matrix")):
        if kind not in kinds.values():
            config.refuse(key, f"this network learns no {kind}")
    groups = [
        {
            "params": [weight for name, weight in model.named_parameters() if kinds[name] == kind],
            "lr": optim.lr * (optim.time_constant_lr if kind == "time constant" else 1),
            "weight_decay": optim.weight_decay if kind == "matrix" else 0.0,
        }
        for kind in sorted(set(kinds.values()))
    ]
    if optim.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    adam = torch.optim.Adam if optim.optimizer == "adam" else torch.optim.AdamW
    return adam(groups, fused=config.precision == "32-true")


def build_schedule(
    optimizer: Optimizer, config: Config, per_epoch: int, plateaus: Callable[[], int]
) -> lr_scheduler.LRScheduler:
    """To be stepped before every update but the first. `plateaus` counts those of the validation metric so far."""
    optim, steps = config.optim, per_epoch * config.epochs
    if optim.schedule == "one-cycle":
        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=max(steps, 20), pct_start=0.15)
    if optim.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, steps)
    if optim.schedule == "plateau":
        return lr_scheduler.LambdaLR(optimizer, lambda _: optim.factor ** plateaus())
    return lr_scheduler.StepLR(optimizer, per_epoch * optim.every, optim.factor if optim.schedule == "step" else 1)


def _kind(name: str, weight: Tensor) -> str:
    leaf = name.rpartition(".")[2]
    if leaf.startswith("tau_") or leaf.endswith("_logit"):
        return "time constant"
    return "matrix" if weight.ndim > 1 and leaf.endswith("weight") else "other"
