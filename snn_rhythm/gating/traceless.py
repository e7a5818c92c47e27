"""Trial calls of a model that leave no trace."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from snn_rhythm.gating.registry import adapters_in
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support.snapshot import Snapshot


@contextmanager
def keeping_randomness(*devices: torch.device) -> Iterator[None]:
    """Puts back the generators of PyTorch, NumPy and Python."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list({device for device in devices if device.type == "cuda"})):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def isolating(modules: list[nn.Module]) -> Iterator[None]:
    """Keeps the hosts' process-wide resets from reaching other modules."""
    adapters = {type(adapter).isolating: adapter for module in modules for adapter in adapters_in(module)}
    with ExitStack() as stack:
        for adapter in adapters.values():
            stack.enter_context(adapter.isolating(modules))
        yield


@contextmanager
def leaving_no_trace(model: nn.Module, *devices: torch.device, keep_rhythms: bool = False) -> Iterator[None]:
    """Puts back the random generators, and all that `model` holds as far as a `Snapshot` reaches.

    With `keep_rhythms`, a rhythm that gets its size meanwhile keeps it.
    """
    # A lazy layer's first call gives it its weights, which cannot be undone.
    lazy = {part for part in model.modules() if any(map(nn.parameter.is_lazy, part.parameters(recurse=False)))}
    spared = lazy | {part for part in model.modules() if keep_rhythms and isinstance(part, Rhythm)}
    modules = [(name, part) for name, part in model.named_modules() if part not in spared]
    snapshot = Snapshot(modules, is_thorough=True, sparing=spared)
    try:
        with (
            keeping_randomness(*devices, *(tensor.device for _, tensor in snapshot.tensors)),
            isolating(list(model.modules())),
        ):
            yield
    finally:
        snapshot.restore()
        for part in lazy:
            if hasattr(part, "reset_running_stats") and not any(map(nn.parameter.is_lazy, part.buffers())):
                part.reset_running_stats()  # type: ignore[operator]
