"""Knows which value of the graph each real tensor holds now, and which tensors share their memory."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir.values import Value


@dataclass(eq=False, slots=True)
class Memory:
    """The storage of a tensor and its views."""

    storage: weakref.ref[Any]
    source: Value | None = None
    newest: "Binding | None" = None
    edits: int = 0
    was_read: bool = False


@dataclass(eq=False, slots=True)
class Binding:
    """A tensor's value, which is stale once its memory has been edited through another tensor."""

    tensor: weakref.ref[Tensor]
    value: Value
    memory: Memory
    edits: int

    def current(self) -> Value:
        """Return the value, or refuse a stale one."""
        if self.edits != self.memory.edits:
            raise Refusal("it edits a tensor in place and then uses a view of it", "Assign the result instead.")
        return self.value


class Bindings:
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self._bindings: dict[int, Binding] = {}
        self._memories: dict[int, Memory] = {}

    def find(self, tensor: Tensor) -> Binding | None:
        """Return the tensor's binding, if it has one."""
        binding = self._bindings.get(id(tensor))
        return binding if binding is not None and binding.tensor() is tensor else None

    def memory_of(self, tensor: Tensor) -> Memory:
        """Return the tensor's memory, which is new unless another bound tensor shares it."""
        storage = tensor.untyped_storage()
        memory = self._memories.get(id(storage))
        if memory is None or memory.storage() is not storage:
            memory = self._memories[id(storage)] = Memory(weakref.ref(storage))
        return memory

    def bind(self, tensor: Tensor, value: Value) -> Binding:
        """Note that `tensor` holds `value`."""
        memory = self.memory_of(tensor)
        memory.newest = self._bindings[id(tensor)] = Binding(weakref.ref(tensor), value, memory, memory.edits)
        return memory.newest
