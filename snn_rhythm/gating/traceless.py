"""Trial calls of a model that leave no trace."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from snn_rhythm.gating.registry import adapters_in
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support.snapshot import Snapshot, refill

CONTAINERS = (list, dict, set, deque)


class Backup:
    """Shallow copies of containers, from which they can be put back as they were."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}

    def add(self, container: Any) -> bool:
        """Whether it was new."""
        is_new = id(container) not in self._copies
        if is_new:
            self._copies[id(container)] = container, copy.copy(container)
        return is_new

    def original(self, container: Any) -> Any:
        """Its contents when it was added; or itself."""
        return self._copies.get(id(container), (None, container))[1]

    def changed(self) -> list[tuple[Any, Any]]:
        """Each container that holds other objects now, with its copy."""
        return [pair for pair in self._copies.values() if _identities(pair[0]) != _identities(pair[1])]

    def restore(self) -> None:
        for container, contents in self.changed():
            refill(container, contents)


def _identities(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [(key, id(value)) for key, value in container.items()]
    return sorted(map(id, container)) if isinstance(container, set) else [*map(id, container)]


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
    """The hosts' process-wide resets reach no other modules."""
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
