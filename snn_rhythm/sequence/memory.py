"""Finds out whether a layer that nobody has described remembers earlier steps, as a delay line or a filter does."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from snn_rhythm.gating.registry import named_neurons, reset_state, stateful_layers
from snn_rhythm.gating.traceless import keeping_randomness, leaving_no_trace
from snn_rhythm.support import private
from snn_rhythm.support.snapshot import Snapshot

_FEWEST_STEPS = 32
_POISONS = (1e4, -1e4)

_HARMLESS: "WeakKeyDictionary[nn.Module, set[Any]]" = WeakKeyDictionary()
"""These changes of each layer have been tried, and are only records, caches or running statistics."""


class MemoryCheck:
    """It is made before a layer runs a sequence, and asked afterwards."""

    def __init__(self, layer: nn.Module) -> None:
        known = {part for _, neuron in named_neurons(layer) for part in neuron.modules()}
        known |= {part for _, part, _ in stateful_layers(layer)}
        self._layer, self._parts = layer, [pair for pair in layer.named_modules() if _is_unknown(pair[1], known)]
        self._before = Snapshot([] if private.is_transforming() else self._parts)

    def found(self, x: Tensor) -> list[str]:
        """Returns the attributes in which the layer kept something of `x`, [T, B, ...], and puts those back."""
        changed = self._before.changed()
        key = tuple(changed), self._layer.training
        if not changed or key in _HARMLESS.get(self._layer, ()):
            return []
        steps = [x[t % len(x)].detach() for t in range(max(len(x), _FEWEST_STEPS))]
        if not self._keeps_statistics(changed, steps[0]) and self._reads_its_past(steps):
            self._before.restore()
            return changed
        _HARMLESS.setdefault(self._layer, set()).add(key)
        return []

    def _keeps_statistics(self, changed: list[str], step: Tensor) -> bool:
        """Returns whether all that changed are buffers that serve a batch of any size."""
        shapes = {name: buffer.shape for name, buffer in self._layer.named_buffers() if name in changed}
        if len(shapes) < len(changed):
            return False
        with leaving_no_trace(self._layer, step.device):
            try:
                self._run([torch.cat([step, step, step[:1]])])
            except (RuntimeError, IndexError, ValueError):
                return False
            return all(self._layer.get_buffer(name).shape == shape for name, shape in shapes.items())

    def _reads_its_past(self, steps: list[Tensor]) -> bool:
        """Returns whether the same steps give other results after others, or when what it stores is spoiled."""
        with leaving_no_trace(self._layer, steps[0].device):
            before, first = Snapshot(self._parts), self._run(steps)
            moving = set(before.changed())  # A cache has been filled by now, and stays as it is.
            for poison in _POISONS:
                self._run([step + math.copysign(2, poison) if step.is_floating_point() else step for step in steps])
                for name, tensor in Snapshot(self._parts).tensors:
                    if name in moving and not isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                        tensor.data = torch.full_like(tensor, poison)
                if not _agree(self._run(steps), first):
                    return True
        return False

    def _run(self, steps: list[Tensor]) -> list[Tensor]:
        reset_state(self._layer)
        with keeping_randomness(steps[0].device), torch.no_grad():
            return [self._layer.forward(step.clone()).clone() for step in steps]


def _is_unknown(part: nn.Module, known: set[nn.Module]) -> bool:
    """A class that this library has generated around one of PyTorch's is as well known as that."""
    packages = {cls.__module__.partition(".")[0] for cls in type(part).__mro__}
    return part not in known and not packages <= {"torch", "snn_rhythm", "builtins", "abc", "typing"}


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    pairs = zip(these, those, strict=True)
    return all(a.shape == b.shape and a.isclose(b, 1e-4, 1e-6, equal_nan=True).all() for a, b in pairs)
