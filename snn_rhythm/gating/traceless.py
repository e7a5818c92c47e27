"""Trial calls of a model that leave no trace."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn_rhythm.gating.registry import adapters_in
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support import private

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


def refill(container: Any, contents: Any) -> None:
    """Give a list, dict, set or deque other contents, in place."""
    if isinstance(container, dict):  # Never empty on the way, since other threads may be reading a module's.
        container.update(contents)
        for key in container.keys() - contents.keys():
            del container[key]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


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
    """Puts back the attributes, tensors and classes of `model`'s modules, and the random generators.

    With `keep_rhythms`, a rhythm that gets its size meanwhile keeps it.
    """
    backup, tensors, generators = Backup(), {}, []

    def keep(value: Any) -> None:
        if isinstance(value, Tensor):
            tensors[id(value)] = value
        elif isinstance(value, torch.Generator):
            generators.append((value, value.get_state()))
        elif isinstance(value, tuple) or (isinstance(value, CONTAINERS) and backup.add(value)):
            for item in value.values() if isinstance(value, dict) else value:
                keep(item)

    # A lazy layer's first call gives it its weights, which cannot be undone.
    modules = [part for part in model.modules() if not any(map(nn.parameter.is_lazy, part.parameters(recurse=False)))]
    modules = [part for part in modules if not (keep_rhythms and isinstance(part, Rhythm))]
    classes = [type(module) for module in modules]
    for module in modules:
        keep(vars(module))
    with private.ignoring_subclasses():
        dense = [tensor for tensor in tensors.values() if private.is_ordinary(tensor)]
        contents = [(tensor, tensor.detach().clone()) for tensor in dense]
    try:
        with keeping_randomness(*devices, *(saved.device for _, saved in contents)), isolating(list(model.modules())):
            yield
    finally:
        backup.restore()
        for module, cls in zip(modules, classes, strict=True):
            module.__class__ = cls
        for generator, state in generators:
            generator.set_state(state)
        with private.ignoring_subclasses():
            for tensor, saved in contents:
                if not torch.equal(tensor, saved):
                    tensor.data = saved
