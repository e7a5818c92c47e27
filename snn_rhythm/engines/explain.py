"""Which engine runs each layer, and why."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.engines.fused import FusedRun
from snn_rhythm.engines.stage import Stage
from snn_rhythm.text import table


class LayerPlan(NamedTuple):
    name: str
    layer: str
    engine: str
    """"fused" or "reference"."""
    reason: str


class Explanation(list[LayerPlan]):
    """One entry per layer. Prints as a table."""

    def __str__(self) -> str:
        return table([("layer", "type", "engine", "why"), *self])

    __repr__ = __str__


def explain(model: nn.Module, stages: list[Stage], x: Tensor, engine: str) -> Explanation:
    """Run [T, B, ...] without gradients and report what ran. Running statistics and random state are put back."""
    plan = {stage.name: ("reference", 'engine="reference"') for stage in stages}
    if engine != "reference":
        norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase)]
        statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        run = FusedRun(x, {}, 0, strict=False, keep_state=False, unverified_devices=engine == "fused")
        with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            run.through(stages)
        for buffer, saved in statistics:
            buffer.data.copy_(saved)
        plan = run.plan
    return Explanation(LayerPlan(stage.name, type(stage.layer).__name__, *plan[stage.name]) for stage in stages)
